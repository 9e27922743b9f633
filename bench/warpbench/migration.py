"""Opens the results files of version 1, in which each command had a format of its own.

The cases that such a file names become the bundled scenarios of those names.
"""

from collections.abc import Iterator
from typing import Any

from warpbench.contenders import BY_CONGESTION, JUDGED
from warpbench.scenario import Scenario, load_scenarios
from warpbench.stats import message_figures

Json = dict[str, Any]
#: A scenario's name, the scenario, and the run without that name.
Found = Iterator[tuple[str, Scenario, Json]]

#: For each value of `relay --relay`: the kind of scenario, and the contender.
RELAYS = {
    "warpproxy": ("forward", JUDGED),
    "haproxy": ("forward", "haproxy"),
    "nginx": ("forward", "nginx"),
    "gateway": ("gateway", JUDGED),
    "tproxy": ("gateway", "haproxy"),
    "direct": ("any", "cubic"),
    "bypass": ("bypassed", JUDGED),
}


def from_version_1(old: Json) -> Json:
    if "scenarios" in old:
        return old | {"version": 2}
    found = list(_runs(old))
    return {
        "command": old["command"],
        "machine": old["machine"],
        "link_kind": "emulator",
        "complete": True,
        "notes": list(_notes(old)),
        "scenarios": {name: scenario for name, scenario, _ in found},
        "runs": [run | {"scenario": name} for name, _, run in found],
    }


def _notes(old: Json) -> Iterator[str]:
    """Some commands stored only the tables or the text that they had printed."""
    yield from old.get("versions", {}).values()
    yield from [f"PyTorch {old['torch']}"] if "torch" in old else ()
    yield from old.get("printed", "").splitlines()
    for table in old.get("tables", ()):
        yield table["title"]
        for cells, _ in table["rows"]:
            pairs = zip(table["headings"], cells, strict=True)
            yield "; ".join(f"{heading}: {cell}" for heading, cell in pairs if cell)


def _run(contender: str, seed: int | str, figures: Json) -> Json:
    figures = dict(figures)
    problems = ["the emulator fell behind"] if figures.pop("fell_behind", False) else []
    for number, flows in enumerate(figures.pop("flows_by_gateway", ()), 1):
        figures[f"flows_of_gateway_{number}"] = flows
    return {"contender": contender, "seed": seed, "figures": figures, "problems": problems}


def _runs(old: Json) -> Found:
    on_wire = Scenario(topology="sites", workload="throughput", wire=True)
    words = " ".join(old["command"]).lower().replace("=", " ")
    ours = next((to for name, to in BY_CONGESTION.items() if f"congestion {name}" in words), JUDGED)
    if "torch" in old:
        yield from map(_training, old["runs"])
    elif "samples" in old:
        for relay, samples in old["samples"].items():
            kind, contender = RELAYS[relay]
            name = "gateway" if kind == "any" else kind
            for turn in range(max(map(len, samples.values()), default=0)):
                figures = {key: each[turn] for key, each in samples.items() if turn < len(each)}
                yield (
                    name,
                    on_wire,
                    _run(ours if contender == JUDGED else contender, turn + 1, figures),
                )
    elif "rounds" in old:
        yield from (("sizing", on_wire, _run(ours, *each)) for each in enumerate(old["rounds"], 1))
    elif "tables" not in old and "printed" not in old:
        yield from _cases(old["runs"], ours)


def _cases(runs: Json, ours: str) -> Found:
    rows = load_scenarios("deployments") | load_scenarios("packets") | load_scenarios("scale-out")
    by_case = {"scale-out": runs} if all(key.lstrip("-").isdigit() for key in runs) else runs
    for case, by_seed in by_case.items():
        name = case.removesuffix("-direct")
        for seed, run in by_seed.items():
            if "proxied" in run:
                yield name, rows[name], _run(ours, seed, run["proxied"])
                yield name, rows[name], _run("cubic", seed, run["direct"])
            else:
                yield name, rows[name], _run(ours if name == case else "cubic", seed, run)


def _training(run: Json) -> tuple[str, Scenario, Json]:
    job = dict(run["workload"])
    workload, size_mb, seconds = job.pop("job"), job.pop("size_bytes") / 1e6, job.pop("seconds")
    keys = {"workload": workload, "step_mb": size_mb, "seconds": max(seconds, 0.05), **job}
    scenario = Scenario.model_validate({"topology": "cluster", "link": run["link"], **keys})
    figures = message_figures([1000 * step_s for step_s in run["steps_s"]])
    figures |= {key: run[key] for key in ("drop_pct", "machine_cpu_pct", "emulator_late_pct")}
    new = _run(
        run["contender"], run["seed"], figures | {"fell_behind": run["emulator_fell_behind"]}
    )
    return str(scenario), scenario, new | {"steps_s": run["steps_s"], "digest": run["result"]}
