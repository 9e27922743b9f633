"""Blocks drawn from the files of `warpbench run` and `simulate`. Each is empty without its runs."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import median

from warpbench.contenders import JUDGED
from warpbench.links.random_links import is_drawn
from warpbench.manual import sources
from warpbench.report import summary
from warpbench.report.markdown import comparison_table, render_markdown, targets_cell
from warpbench.report.summary import Summary
from warpbench.report.targets import check_targets
from warpbench.results import Results, Run, median_figure
from warpbench.scenario import load_scenarios

_COMPARED = (JUDGED, "bbr", "cubic")
HEADLINES = {
    "reorder-loss": "5 ms of reordering jitter, 0.5% loss",
    "wander": "wandering delay",
    "long-haul": "150 ms with jitter and loss",
    "peers-jitter": "8 peers on one uplink with jitter and loss",
    "sixty-four-peers": "64 peers on one clean uplink",
    "down-reorder-cubic": "a download from a CUBIC server, with reordering",
    "clean": "clean",
}
_MISSES_LISTED = 10


def block(
    draw: Callable[[Results], Sequence[Summary]],
    paths: Sequence[Path],
    *,
    bundled: str | None = None,
    contenders: Collection[str] = _COMPARED,
    link_kind: str | None = None,
) -> str:
    """Of the rows that the first contender ran. It names the `bundled` set's other rows."""
    files = [file for file in sources.load_runs(paths) if link_kind in (None, file.link_kind)]
    if not files:
        return ""
    results = sources.merged(files)
    ran = {run.scenario for run in results.runs if run.contender == next(iter(contenders))}
    expected = list(load_scenarios(bundled)) if bundled else []
    rows = [name for name in dict.fromkeys([*expected, *results.scenarios]) if name in ran]
    results.scenarios = {name: results.scenarios[name] for name in rows}
    results.runs = [r for r in results.runs if r.scenario in ran and r.contender in contenders]
    if not rows:
        return ""
    caption = sources.runs_caption(files, results.runs)
    if absent := [name for name in expected if name not in ran]:
        caption += f" Not measured: {', '.join(absent)}."
    tables = (render_markdown(table) or f"{table.title}\n" for table in draw(results))
    return "\n".join([*tables, f"{caption}\n"])


def comparison(results: Results) -> list[Summary]:
    return [comparison_table(results)]


def headline(results: Results) -> list[Summary]:
    """Fixed rows, and the row on which we do worst beside direct TCP."""
    table = Summary("", ["Mbit/s, on a 100 Mbit/s link", "CUBIC", "BBR", "warpproxy"], 1)
    labels = {name: label for name, label in HEADLINES.items() if name in results.scenarios}
    ratios = _of_best_direct(results)
    if ratios and ratios[worst := min(ratios, key=ratios.__getitem__)] < 1:
        scenario = results.scenarios[worst]
        labels[worst] = f"our worst row, `{worst}`, at {scenario.link.rate_mbps:g} Mbit/s"
    for name, label in labels.items():
        runs = _comparable(results, name)
        cells = [_cell(runs.get(each, []), "goodput_mbps", ".1f") for each in _COMPARED[::-1]]
        table.rows.append(([label, *cells], "plain"))
    return [table]


def misses(results: Results) -> list[Summary]:
    rows = [
        [name if not is_drawn(name) else f"{name}: {scenario}", ", ".join(missed)]
        for name, scenario in results.scenarios.items()
        if (missed := [str(c) for c in check_targets(scenario, results.runs_of(name)) if not c.met])
    ]
    total = len(results.scenarios)
    title = f"{total - len(rows)} of {total} rows meet every target."
    return [Summary(title, ["row", "missed"], 2, [(cells, "bad") for cells in rows])]


def drawn(results: Results) -> list[Summary]:
    """Random links or crowds, which are too many to list."""
    (table,) = misses(results)
    if ratios := _of_best_direct(results).values():
        table.title += (
            f" Goodput is {median(ratios):.2f} times the best direct sender's at the median,"
            f" and {min(ratios):.2f} at worst."
        )
    if len(table.rows) > _MISSES_LISTED:
        table.title += f" These are the first {_MISSES_LISTED} that miss."
        del table.rows[_MISSES_LISTED:]
    return [table]


def transfers(results: Results) -> list[Summary]:
    headings = ["row", "targets", "warp", "p95", "BBR", "p95", "CUBIC", "p95"]
    table = Summary("Milliseconds from `connect()` to the last byte: median and p95", headings, 2)
    for name in results.scenarios:
        runs = results.runs_of(name)
        outcome = targets_cell(results, name)
        cells = [name, "met" if outcome.startswith("met") else outcome]
        for contender in _COMPARED:
            group = runs.get(contender, [])
            cells += [_cell(group, key, ".0f") for key in ("transfer_ms", "transfer_p95_ms")]
        table.rows.append((cells, "plain"))
    return [table]


def ablation(paths: Sequence[Path]) -> str:
    files = sources.load_runs(paths)
    table = Summary("", ["verdict", "rows that meet every target", "median Mbit/s"], 1)
    for results in files:
        forced = [word for word in results.command if word.endswith(("jitter", "congestion"))]
        tones = [tone for _, tone in summary.targets_table(results).rows]
        cells = [f"always {forced[0].split('=')[-1]}" if forced else "the classifier's"]
        cells.append(f"{tones.count('good')} of {len(tones)}")
        ours = [run for run in results.runs if run.contender == JUDGED]
        table.rows.append(([*cells, _cell(ours, "goodput_mbps", ".1f")], "plain"))
    return f"{render_markdown(table)}\n{sources.caption(files)}\n"


def _comparable(results: Results, name: str) -> dict[str, list[Run]]:
    """A download's server keeps its algorithm, so only that one is its baseline."""
    download = results.scenarios[name].download
    runs = results.runs_of(name)
    return {key: runs[key] for key in runs if not download or key in (JUDGED, download)}


def _of_best_direct(results: Results) -> dict[str, float]:
    """Not beside a rival, where goodput includes the rival's."""
    ratios = {}
    for name, scenario in results.scenarios.items():
        rates = {
            contender: median_figure(runs, "goodput_mbps") or 0
            for contender, runs in _comparable(results, name).items()
        }
        ours = rates.pop(JUDGED)
        if any(rates.values()) and not scenario.rival:
            ratios[name] = ours / max(rates.values())
    return ratios


def _cell(runs: Sequence[Run], figure: str, style: str) -> str:
    value = median_figure(runs, figure)
    return ("" if value is None else format(value, style)) + " !" * any(
        map(summary.is_doubtful, runs)
    )
