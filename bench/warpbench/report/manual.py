"""The measured blocks of README.md and docs/benchmarks.md, and the README's plot."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

from warpbench.contenders import DIRECT, JUDGED
from warpbench.errors import BenchError
from warpbench.links.random_links import is_drawn
from warpbench.report import summary
from warpbench.report.markdown import comparison_table, render_markdown, with_range
from warpbench.report.plot import render_plot
from warpbench.report.summary import Summary, number
from warpbench.report.targets import main_figure, of_better_baseline
from warpbench.results import Results, median_figure

Sections = Mapping[str, Results]

PLOT = "docs/images/headline.svg"
TABLES = ("recorded", "workloads", "scorecard", "training", "downloads", "packets", "relay")
_DRAWN = ("random", "crowds")
_HEADLINES = {
    "starlink": "Starlink, recorded",
    "private-5g": "Private 5G, recorded",
    "wifi-office": "Office Wi-Fi, recorded",
    "lte-verizon-short": "LTE, recorded",
    "bursts-clean": "1 MB bursts on a clean link, mean time",
    "mix-jitter": "A site's uploads with jitter and loss, mean time",
    "calls-loss": "Small calls at 1% loss, p99 time",
    "allreduce-clean": "PyTorch all-reduce on a clean link, mean step",
    "reorder-loss": "Stress test: reordering and 0.5% loss",
}
_BLOCK = re.compile(
    r"(<!-- figures: (\S+) -->\n)(?:(?!<!-- figures: ).)*?(<!-- end -->)", re.DOTALL
)


def read_pages(checkout: Path) -> dict[Path, str]:
    paths = [checkout / "README.md", checkout / "docs/benchmarks.md"]
    try:
        return {path: path.read_text("utf-8") for path in paths}
    except OSError as error:
        raise BenchError(
            f"cannot read {error.filename}: {error.strerror}. Run this at the top of a checkout"
        ) from None


def block_names(pages: Mapping[Path, str]) -> list[str]:
    return [found[2] for text in pages.values() for found in _BLOCK.finditer(text)]


def rewrite(checkout: Path, sections: Sections) -> list[str]:
    """Returns the names of the blocks that these results fill."""
    pages, blocks = read_pages(checkout), dict(_blocks(sections))
    if homeless := sorted(blocks.keys() - set(block_names(pages))):
        raise BenchError(
            f"no page has a place for {homeless[0]}: add the lines "
            f"`<!-- figures: {homeless[0]} -->` and `<!-- end -->`"
        )

    def fill(found: re.Match[str]) -> str:
        return f"{found[1]}\n{blocks[found[2]]}\n{found[3]}" if found[2] in blocks else found[0]

    files = {path: _BLOCK.sub(fill, text) for path, text in pages.items()}
    if plotted := _plotted(sections):
        files[checkout / PLOT] = render_plot(plotted)
    for path, text in files.items():
        try:
            path.write_text(text, "utf-8")  # in place: under sudo a page keeps its owner
        except OSError as error:
            raise BenchError(f"cannot write {path}: {error.strerror}") from None
    return list(blocks)


def _blocks(sections: Sections) -> Iterator[tuple[str, str]]:
    yield "build", _build(sections)
    for name in TABLES:
        if results := sections.get(name):
            table = render_markdown(comparison_table(results, title=""))
            yield name, table + "".join(f"\n{line}\n" for line in _remarks(name, results))
    if drawn := _together(sections, *_DRAWN):
        yield "random", _drawn(drawn)
    compared = _together(sections, "recorded", "workloads", "scorecard", "training", *_DRAWN)
    if compared and (table := render_markdown(_headline(compared))):
        plot = f"\n![Speed and queue beside CUBIC and BBR]({PLOT})\n" if _plotted(sections) else ""
        note = "Each cell gives the median, and then the p95 of the queue at the bottleneck."
        yield "headline", f"{table}\n{note} [Ranges, drops and method](docs/benchmarks.md).\n{plot}"


def _together(sections: Sections, *names: str) -> Results | None:
    found = [sections[name] for name in names if name in sections]
    scenarios = {name: row for results in found for name, row in results.scenarios.items()}
    runs = [run for results in found for run in results.runs]
    return found[0].model_copy(update={"scenarios": scenarios, "runs": runs}) if found else None


def _plotted(sections: Sections) -> Results | None:
    results = _together(sections, "recorded", "workloads")
    return results if results and _ratios(results) else None


def _build(sections: Sections) -> str:
    """Names every build that has runs here, so that a mixture cannot pass for one."""
    builds: dict[str, dict[str, None]] = {}
    for name, results in sections.items():
        machine = results.machine
        where = (
            f"{machine.cpus} {machine.architecture} cores with Linux {machine.kernel.split('-')[0]}"
        )
        for run in results.runs:
            commit = run.commit or machine.commit or "unknown"
            builds.setdefault(f"commit {commit}, on {where}", {})[name] = None
    parts = [
        f"{build} ({', '.join(of)})" if len(builds) > 1 else build for build, of in builds.items()
    ]
    unfinished = ", ".join(name for name, results in sections.items() if not results.complete)
    return f"Measured at {'; '.join(parts)}.{f' Unfinished: {unfinished}.' if unfinished else ''}\n"


def _ratios(results: Results) -> dict[str, float]:
    ratios = {name: of_better_baseline(results, name) for name in results.scenarios}
    return {name: ratio for name, ratio in ratios.items() if ratio is not None}


def _remarks(section: str, results: Results) -> Iterator[str]:
    rate, queue = (summary.mean_of_bbr(results, key) for key in ("goodput_mbps", "queue_p95_ms"))
    if section == "recorded" and rate and queue:
        yield f"Geometric means: warp has {rate:.2f} of BBR's rate and {queue:.2f} of its queue."
    costs = ("connections-captured", "connection_cpu_us"), ("bulk-1-captured", "cpu_s_per_gb")
    us, s = (with_range(results.runs_of(row).get(JUDGED, []), figure) for row, figure in costs)
    if us and s:
        yield f"A gateway spends {us} µs of CPU on a connection, and {s} s on a gigabyte."


def _drawn(results: Results) -> str:
    table = Summary("", ["draw", "count", "median", "worst", "its scenario"], text_columns=5)
    for kind in ("random", "crowd"):
        if ranked := sorted((r, n) for n, r in _ratios(results).items() if n.startswith(kind)):
            (least, name), middle = ranked[0], median(ratio for ratio, _ in ranked)
            cells = [kind, str(len(ranked)), f"{middle:.2f}", f"{least:.2f}"]
            table.rows.append(([*cells, f"`{results.scenarios[name]}`"], "plain"))
    return render_markdown(table)


def _headline(results: Results) -> Summary:
    rows = [(name, label) for name, label in _HEADLINES.items() if name in results.scenarios]
    if ratios := _ratios(results):
        worst = min(ratios, key=ratios.__getitem__)
        which = "a random draw" if is_drawn(worst) else f"`{worst}`"
        label = f"Our worst of {len(ratios)} scenarios, at {ratios[worst]:.2f}x the better speed"
        rows.append((worst, f"{label}: {which}"))
    table = Summary("", ["", "CUBIC", "BBR", "warpproxy"], text_columns=1)
    for name, label in rows:
        runs, (figure, is_rate) = results.runs_of(name), main_figure(results.scenarios[name])
        cells = [label]
        for group in (runs.get(contender, []) for contender in (*DIRECT, JUDGED)):
            value, queue_ms = (median_figure(group, key) for key in (figure, "queue_p95_ms"))
            queue = "" if queue_ms is None else f", queue {queue_ms:.0f} ms"
            cells.append(
                "" if value is None else f"{number(value)} {'Mbit/s' if is_rate else 'ms'}{queue}"
            )
        table.rows.append((cells, "plain"))
    return table
