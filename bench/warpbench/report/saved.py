"""The results file of a command whose only results are its tables."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from warpbench.links.link import Record
from warpbench.report.summary import Summary
from warpbench.results import Machine, check_writable, write_whole

FORMAT_VERSION = 1


class SavedTables(Record):
    version: int = FORMAT_VERSION
    command: list[str]
    machine: Machine
    tables: list[Summary]


def _writable(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    if path:
        check_writable(path)
    return path


output_option = click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_writable,
    help="Save the results, for `warpbench figures`.",
)


def save_tables(output: Path | None, tables: Sequence[Summary]) -> None:
    if output:
        saved = SavedTables(command=sys.argv[1:], machine=Machine.this(), tables=list(tables))
        write_whole(output, saved.model_dump_json(indent=1))
