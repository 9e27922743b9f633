"""Sites on the kernel whose diagnosis is known: python -m warpbench.diagnosis.sites NAME"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import click

from warpbench.links import Branches
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import isolate_process
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import Testbed, peer_address
from warpbench.workloads.traffic import Route, Traffic

_PORT, _RIVAL_PORT, _LANE_PORT = 80, 81, 82
_LOOK_EVERY_S = 0.5
_SETTLING_S = 6


@dataclass(frozen=True)
class Site:
    link: Mapping[str, float]
    start: Callable[[Testbed, Traffic], None]
    #: The uplink's state, the trouble's scope, and the worst diagnosis.
    answer: tuple[str, str, str | None]
    #: What lies beyond the link for one peer alone.
    lane: Mapping[str, float] | None = None


def _route(testbed: Testbed, peer: int, port: int = _PORT) -> Route:
    return Route(testbed.client, peer_address(peer), port, "cubic")


def _office(testbed: Testbed, traffic: Traffic) -> None:
    """One bulk peer, three light ones, and short uploads to a fifth."""
    traffic.upload(_route(testbed, 0))
    for peer in (1, 2, 3):
        traffic.burst(_route(testbed, peer), 12_500, peer / 7, 0.5)

    def upload_now_and_then() -> None:
        while not traffic.closed.wait(1.3):
            traffic.upload(_route(testbed, 4), 100_000)

    threading.Thread(target=upload_now_and_then, daemon=True).start()


def _tokens(testbed: Testbed, traffic: Traffic) -> None:
    for stream in range(20):
        traffic.burst(_route(testbed, 0), 100, stream / 500, 0.03)


def _bystander(testbed: Testbed, traffic: Traffic) -> None:
    """A light flow, on a link that bypassed uploads fill."""
    traffic.burst(_route(testbed, 0), 850, 0, 0.1)
    time.sleep(1)
    traffic.receive(testbed.server, _RIVAL_PORT)
    for _ in range(2):
        traffic.upload(_route(testbed, 0, _RIVAL_PORT))


def _two_bulk_peers(testbed: Testbed, traffic: Traffic) -> None:
    """The first takes the lane, and a third peer is light."""
    traffic.receive(testbed.server, _LANE_PORT)
    traffic.upload(_route(testbed, 0, _LANE_PORT))
    traffic.upload(_route(testbed, 1))
    traffic.burst(_route(testbed, 2), 12_500, 0, 0.5)


SITES = {
    "clean": Site({"rate": 8}, _office, ("full", "none", None)),
    "jitter": Site(
        {"rate": 8, "jitter": 8, "reorder": 1, "loss": 0.3}, _office, ("full", "uplink", "jitter")
    ),
    "tokens": Site({"rate": 50, "loss": 2}, _tokens, ("not_full", "peer", "loss")),
    "rivals": Site({"rate": 20, "buf": 100}, _bystander, ("full", "peer", "congestion")),
    "straggler": Site(
        {"rate": 10},
        _two_bulk_peers,
        ("full", "peer", "jitter"),
        {"rtt": 60, "jitter": 8, "reorder": 1},
    ),
}


@contextmanager
def running(site: Site) -> Iterator[ProxyProcess]:
    arguments = ["--gateway", "lan0", "--bypass", f":{_RIVAL_PORT}", "--drain-timeout", "0"]
    lanes = [LinkSpec.parse(site.lane)] if site.lane else []
    branches = Branches(lanes=lanes, routes={_LANE_PORT: (0, len(lanes))})
    with (
        Testbed(LinkSpec.parse(site.link), branches=branches) as testbed,
        ProxyProcess(testbed.site, arguments) as proxy,
        Traffic(testbed.link, 1) as traffic,
    ):
        proxy.wait_ready()
        testbed.link.start()
        traffic.receive(testbed.server, _PORT)
        site.start(testbed, traffic)
        yield proxy


def answer_of(status: dict[str, Any]) -> tuple[str, str, str | None]:
    worst = status["trouble"]["worst"]
    return status["uplink"]["state"], status["trouble"]["scope"], worst and worst["diagnosis"]


def watch(proxy: ProxyProcess, seconds: float) -> list[dict[str, Any]]:
    """The status, twice a second."""
    looks = []
    for _ in range(round(seconds / _LOOK_EVERY_S)):
        time.sleep(_LOOK_EVERY_S)
        looks.append(proxy.get_json("/api/v1/status"))
    return looks


@click.command()
@click.argument("name", type=click.Choice(list(SITES)))
@click.option("--seconds", default=60.0, show_default=True)
def main(name: str, seconds: float) -> None:
    """Fails unless 95% of the looks give the right answer, with at most two changes."""
    isolate_process()
    site = SITES[name]
    with running(site) as proxy:
        time.sleep(_SETTLING_S)
        looks = watch(proxy, seconds)
    answers = [answer_of(status) for status in looks]
    changes = sum(before != after for before, after in pairwise(answers))
    for answer, count in Counter(answers).most_common():
        click.echo(f"{count / len(answers):4.0%}: uplink {answer[0]}, trouble {answer[1:]}")
    click.echo(f"{changes} changes. {looks[-1]['uplink']['summary']}")
    if answers.count(site.answer) < 0.95 * len(answers) or changes > 2:
        raise click.ClickException(f"the answer should have stayed {site.answer}")


if __name__ == "__main__":
    main()
