"""Blocks that show what a command printed, for the checks that write no results file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from warpbench.links.link import Record
from warpbench.manual import sources
from warpbench.results import Machine


class Transcript(Record):
    version: Literal[1] = 1
    #: With the program's name.
    command: list[str]
    machine: Machine
    printed: str


def block(paths: Sequence[Path]) -> str:
    files = sources.load(Transcript, paths)
    runs = "\n".join(f"$ {' '.join(file.command)}\n{file.printed.rstrip()}\n" for file in files)
    return f"```console\n{runs}```\n\n{sources.short_caption(files)}\n"
