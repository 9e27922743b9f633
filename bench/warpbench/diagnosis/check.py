"""Checks the diagnosis on random links and workloads: python -m warpbench.diagnosis.check"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import click

from warpbench.diagnosis.cases import POLL_S, Case, draw_case, play
from warpbench.sim.simulation import Simulation
from warpproxy.diagnosis.observer import Observer, Survey
from warpproxy.diagnosis.paths import Diagnosis
from warpproxy.diagnosis.site import Scope, UplinkState

_LOOK_EVERY_S = 0.5
#: Between these a link may be called full or not.
_SURELY_FULL, _SURELY_NOT_FULL = 0.85, 0.5


def surveys(case: Case, simulation: Simulation) -> Iterator[Survey]:
    proxy, observer = simulation.add_proxy(), Observer()
    for _ in islice(play(case, simulation, proxy), 0, None, round(_LOOK_EVERY_S / POLL_S)):
        engine, now_us = proxy.engine, simulation.clock_us
        bottlenecks = (engine.bottleneck_status(key, now_us) for key in engine.bottleneck_ids())
        yield observer.look(simulation.paths(proxy), list(filter(None, bottlenecks)), now_us / 1e6)


def grade(case: Case, survey: Survey, utilisation: float) -> str:
    """Wrong is a false statement. Unsure is a fault that was missed for want of traffic."""
    worst, state = survey.trouble.worst, survey.uplink.state
    stated = worst.diagnosis.value if worst else "none"
    if (
        survey.trouble.is_straggler
        or (state is UplinkState.FULL and utilisation < _SURELY_NOT_FULL)
        or (state is UplinkState.NOT_FULL and utilisation > _SURELY_FULL)
    ):
        return "wrong"
    if stated == case.fault:
        return "unsure" if state is UplinkState.UNKNOWN else "right"
    is_unsure = survey.trouble.scope is Scope.NONE and any(
        entry.diagnosis is Diagnosis.UNKNOWN for entry in survey.paths
    )
    return "unsure" if is_unsure else "wrong"


def check(case: Case, seconds: float) -> tuple[str, Survey]:
    """The answer after so long, and its grade."""
    simulation = Simulation(case.link, warmup_s=0)
    *_, survey = islice(surveys(case, simulation), round(seconds / _LOOK_EVERY_S))
    last_10_s = simulation.queue_log().series()[-101:-1]
    utilisation = sum(each.passed_bytes for each in last_10_s) * 8 / (case.link.rate_mbps * 1e7)
    return grade(case, survey, utilisation), survey


@click.command()
@click.option("--count", default=100, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--seconds", default=30.0, show_default=True)
def main(count: int, seed: int, seconds: float) -> None:
    """Simulates each case, asks once at its end, and prints the answers that are not right."""
    grades: Counter[str] = Counter()
    for number in range(count):
        case = draw_case(f"{seed}-{number}")
        verdict, survey = check(case, seconds)
        grades[verdict] += 1
        if verdict != "right":
            click.echo(
                f"{verdict}: {case.fault}, {case.workload}, {case.link}: "
                f"{survey.paths[0].diagnosis}, uplink {survey.uplink.state}"
            )
    click.echo(", ".join(f"{grades[name]} {name}" for name in ("right", "unsure", "wrong")))


if __name__ == "__main__":
    main()
