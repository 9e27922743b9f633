"""`warpbench figures`."""

from collections.abc import Sequence
from pathlib import Path

import click

from warpbench.errors import BenchError, unknown
from warpbench.manual import pages, sources
from warpbench.manual.measure import measure_missing
from warpbench.manual.sections import SECTIONS


@click.command("figures", epilog=f"Sections: {', '.join(SECTIONS)}.")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, metavar="[SECTION]...")
@click.option("--measure", is_flag=True, help="First measure what DIRECTORY lacks.")
@click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where the scorecard's trace files are.",
)
def command(directory: Path, names: Sequence[str], measure: bool, traces: Path | None) -> None:
    """Rewrite the measured tables of README.md and docs/ from the files in DIRECTORY/SECTION/.

    Run it at the top of a checkout. A table without results stays as it is.
    """
    for name in names:
        if name not in SECTIONS:
            raise BenchError(unknown("section", name, SECTIONS))
    pages.read_pages(Path())  # fails before hours of measuring, not after
    blocks: dict[str, str] = {}
    failures = []
    for name in names or SECTIONS:
        try:
            if measure:
                measure_missing(SECTIONS[name], directory / name, traces)
            files = sources.files_in(directory / name)
            drawn = {key: draw(files) for key, draw in SECTIONS[name].blocks.items() if files}
        except BenchError as error:
            failures.append(f"{name} is left as it was: {error}")
        else:
            blocks |= {key: text for key, text in drawn.items() if text}
    for path, text in pages.rewritten(pages.read_pages(Path()), blocks).items():
        try:
            path.write_text(text, "utf-8")  # in place: under sudo the page keeps its owner
        except OSError as error:
            raise BenchError(f"cannot write {path}: {error.strerror}") from None
    if blocks:
        click.echo(f"Written: {', '.join(blocks)}")
    if failures:
        raise BenchError("; ".join(failures))
    if not blocks:
        raise BenchError(f"{directory} holds no results for a table: add --measure")
