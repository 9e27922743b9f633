"""Blocks drawn from the files of the other commands, mostly with those commands' own tables."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from warpbench.deployments import cli as deployments_cli
from warpbench.fleet import sizing as fleet_sizing
from warpbench.fleet.scale_out import ScaleOutResults
from warpbench.manual.sources import Source, caption, load
from warpbench.packets import cli as packets_cli
from warpbench.relaybench import results as relay_results
from warpbench.report.markdown import render_markdown
from warpbench.report.saved import SavedTables
from warpbench.report.summary import Summary
from warpbench.training import results as training_results
from warpbench.training import summary as training_summary


def _block(files: Sequence[Source], tables: Iterable[Summary], more: str = "") -> str:
    return "\n".join([*map(render_markdown, tables), f"{caption(files)}{more}\n"])


def saved(paths: Sequence[Path]) -> str:
    files = load(SavedTables, paths)
    return _block(files, [table for file in files for table in file.tables])


def relay(paths: Sequence[Path]) -> str:
    first, *others = files = load(relay_results.RelayResults, paths)
    for other in others:
        first.versions |= other.versions
        for name, figures in other.samples.items():
            for key, values in figures.items():
                first.samples.setdefault(name, {}).setdefault(key, []).extend(values)
    versions = "".join(f" {version}." for version in first.versions.values())
    return _block(files, [relay_results.summarise(first)], versions)


def packets(paths: Sequence[Path]) -> str:
    first, *others = files = load(packets_cli.PacketResults, paths)
    for other in others:
        for name, runs in other.runs.items():
            first.runs.setdefault(name, {}).update(runs)
    return _block(files, [_with_outcomes(packets_cli.summarise(first))])


def deployments(paths: Sequence[Path]) -> str:
    first, *others = files = load(deployments_cli.DeploymentResults, paths)
    for other in others:
        for name, runs in other.runs.items():
            first.runs.setdefault(name, {}).update(runs)
    return _block(files, [_with_outcomes(deployments_cli.summarise(first))])


def training(paths: Sequence[Path]) -> str:
    files = load(training_results.Results, paths)
    runs = [run for file in files for run in file.runs]
    more = f" PyTorch {files[0].torch}."
    for job, digests in training_summary.final_parameters(runs).items():
        outcome = "different" if len(digests) > 1 else "the same"
        more += f" {job}: the runs ended with {outcome} parameters."
    return _block(files, [training_summary.table(runs)], more)


def scale_out(paths: Sequence[Path]) -> str:
    files = load(ScaleOutResults, paths)
    headings = ["seed", "flows on each gateway", "Mbit/s", "Jain's index", "drops %"]
    table = Summary("", [*headings, "queue p95 ms"], 2)
    for seed, run in (pair for file in files for pair in file.runs.items()):
        cells = [f"{seed}{' (the emulator fell behind)' * run.fell_behind}"]
        cells += [", ".join(map(str, run.flows_by_gateway)), f"{run.goodput_mbps:.1f}"]
        cells += [f"{run.jain:.2f}", f"{run.drop_pct:.2f}", f"{run.queue_p95_ms:.0f}"]
        table.rows.append((cells, "plain"))
    return _block(files, [table])


def sizing(paths: Sequence[Path]) -> str:
    first, *others = files = load(fleet_sizing.SizingResults, paths)
    first.rounds += [costs for other in others for costs in other.rounds]
    costs = first.medians()
    rows = {
        "memory of an idle flow, with the kernel's, KB": f"{costs.idle_flow_bytes / 1000:.0f}",
        "CPU to open and close a connection, us": f"{costs.connection_cpu_us:.0f}",
        "of that, on one thread": f"{costs.connection_loop_us:.0f}",
        "cores for 1 Gbit/s, the proxy's threads": f"{costs.proxy_cores_per_gbps:.2f}",
        "with the kernel's work for both hosts and both routers": f"{costs.all_cores_per_gbps:.2f}",
    }
    table = Summary("", ["measured", "median"], 1, [([*row], "plain") for row in rows.items()])
    return f"{_block(files, [table])}\n**Computed, not run:**\n\n{fleet_sizing.table(costs)}\n"


def _with_outcomes(table: Summary) -> Summary:
    """A terminal tells a miss by its colour, which a page lacks."""
    table.headings.append("met")
    for cells, tone in table.rows:
        cells.append({"good": "yes", "bad": "NO"}.get(tone, ""))
    return table
