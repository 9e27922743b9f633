"""For each section of the manual's figures: what measures it, and which blocks it fills."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from warpbench.manual import other_tables, run_tables, transcripts
from warpbench.manual.run_tables import block
from warpbench.report.summary import verdict_tables

Draw = Callable[[Sequence[Path]], str]

#: Before a command: it runs under Debian 12's kernel, which has netem and ESP.
GUEST = "guest"
#: Before a command and its program's name: what it prints is its result.
PRINTED = "printed"
#: In a command, before a section's name: its files.
FILES_OF = "@"


@dataclass(frozen=True)
class Section:
    #: Arguments of `warpbench`.
    commands: Sequence[str]
    #: By the name in the block's marker.
    blocks: Mapping[str, Draw]


def _drawn(name: str, command: str) -> dict[str, Section]:
    return {name: Section([command], {name: partial(block, run_tables.drawn)})}


def _plain(name: str, draw: Draw, *commands: str) -> dict[str, Section]:
    return {name: Section(commands or [name], {name: draw})}


def _printed(name: str, program: str, *arguments: str) -> dict[str, Section]:
    return _plain(name, transcripts.block, *(f"{PRINTED} {program} {words}" for words in arguments))


_SPLIT = ("proxy-bbr", "proxy-cubic", "warp")
_KCPTUN_ROWS = "clean,reorder-loss,in-order-loss,policer,beside-cubic,long-haul"
_TRAINING = "training run -c bbr,warp"
_SWEEP = "training sweep --steps 3 --seconds 2 --jitter 0.02,0.5,2,5 --network"
_GAIN_LINK = "rate=50 jitter=5 reorder=1 loss=0.5"
# Never used in tuning.
_FRESH = "--random-seed 53 -s 1"

SECTIONS = {
    "scorecard": Section(
        [
            "run scorecard --minimal -s 1",
            f"run scorecard -r {','.join(run_tables.HEADLINES)} -c bbr,cubic -s 1",
            "run scorecard -r reorder-loss -c proxy-cubic,proxy-bbr -s 1",
        ],
        {
            "scorecard": partial(block, run_tables.comparison, bundled="scorecard"),
            "headline": partial(block, run_tables.headline),
            "misses": partial(block, run_tables.misses, bundled="scorecard"),
            "classifier": partial(block, verdict_tables, contenders=["warp"]),
            "splitting": partial(block, run_tables.comparison, contenders=_SPLIT),
        },
    ),
    "kcptun": Section(
        [f"run scorecard -r {_KCPTUN_ROWS} -c warp,kcptun -s 1 -d 15"],
        {"kcptun": partial(block, run_tables.comparison, contenders=("warp", "kcptun"))},
    ),
    "workloads": Section(
        ["run workloads --minimal -s 1"],
        {"workloads": partial(block, run_tables.comparison, bundled="workloads")},
    ),
    "transfers": Section(
        ["run transfers --minimal -s 1"],
        {"transfers": partial(block, run_tables.transfers, bundled="transfers")},
    ),
    **_drawn("random", f"run --random 30 {_FRESH} --minimal -d 10"),
    **_drawn("crowds", f"run --crowds 20 {_FRESH} --minimal -d 12"),
    **_drawn("random-simulated", f"simulate --random 500 {_FRESH}"),
    **_drawn("crowds-simulated", f"simulate --crowds 200 {_FRESH}"),
    **_plain(
        "ablation",
        run_tables.ablation,
        "simulate -s 1",
        "simulate -s 1 --force-verdict jitter",
        "simulate -s 1 --force-verdict congestion",
    ),
    **_plain("fidelity", other_tables.saved, f"fidelity {FILES_OF}scorecard"),
    **_plain("fidelity-random", other_tables.saved, f"fidelity {FILES_OF}random"),
    **_plain("control-cost", other_tables.saved),
    **_plain("groups", other_tables.saved),
    **_plain("relay", other_tables.relay, "relay -d 1 --rounds 11"),
    **_plain("packets", other_tables.packets, "packets --seed 1"),
    **_plain("packet-cost", other_tables.saved),
    **_plain("deployments", other_tables.deployments, "deployments --seed 1"),
    **_plain(
        "ipsec", other_tables.deployments, f"{GUEST} deployments ipsec-direct ipsec -d 15 --seed 1"
    ),
    **_plain(
        "training",
        other_tables.training,
        f"{_TRAINING} --ranks 2",
        f"{_TRAINING} --ranks 4 --job ddp --size-mb 2 --steps 10",
    ),
    **_plain(
        "training-sweep", other_tables.training, f"{_SWEEP} cross-cloud", f"{_SWEEP} data-centre"
    ),
    **_printed(
        "training-straggler",
        "warpbench training straggler",
        "jitter",
        "congestion",
        "slow-receiver",
    ),
    **_printed(
        "gain",
        "python -m warpbench.gain_check",
        "rate=50",
        _GAIN_LINK,
        f"{_GAIN_LINK} --download --bytes 1000000",
    ),
    **_plain("esp", other_tables.packets, f"{GUEST} packets esp pair-esp --seed 1"),
    **_plain("soak", other_tables.saved, "soak --rate 50"),
    "netem": Section(
        [
            f"{GUEST} run netem --link {kind} -c warp,bbr,cubic -s 1 -d 12"
            for kind in ("netem", "emulator")
        ],
        {
            f"guest-{kind}": partial(block, run_tables.comparison, bundled="netem", link_kind=kind)
            for kind in ("netem", "emulator")
        },
    ),
    **_plain("scale-out", other_tables.scale_out),
    **_plain("sizing", other_tables.sizing),
}
