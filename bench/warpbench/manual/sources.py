"""Reads a section's results files, and says which commit, command and machine they come from."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from warpbench.contenders import CONTENDERS
from warpbench.errors import BenchError, first_problem
from warpbench.report.summary import is_doubtful
from warpbench.results import Machine, Results, Run

Model = TypeVar("Model", bound=BaseModel)

_COMMIT_FILE = "COMMIT"
_DIRECT = ("cubic", "bbr")
_WHERE_SAVED = "-o|--output"
# A table of runs shows its rows and contenders, and its caption counts the seeds.
_WHICH_RUNS = "-r|--row|-c|--contender|-s|--seed"


class Source(Protocol):
    command: list[str]
    machine: Machine


def files_in(directory: Path) -> list[Path]:
    return sorted(directory.rglob("*.json"))


def _commit_of(path: Path, recorded: str | None) -> str:
    stated = path.with_name(_COMMIT_FILE)
    if commit := recorded or (stated.is_file() and stated.read_text(errors="replace").strip()):
        return commit
    raise BenchError(f"{path} names no commit: write the one that measured it to {stated}")


def load(model: type[Model], paths: Iterable[Path]) -> list[Model]:
    loaded = []
    for path in paths:
        try:
            content = model.model_validate_json(path.read_bytes())
        except OSError as error:
            raise BenchError(f"cannot read {path}: {error.strerror}") from None
        except ValidationError as error:
            raise BenchError(f"{path} does not belong here: {first_problem(error)}") from None
        machine = dict(content)["machine"]
        machine.commit = _commit_of(path, machine.commit)
        loaded.append(content)
    return loaded


def load_runs(paths: Iterable[Path]) -> list[Results]:
    """Oldest first, and each run with its commit."""
    loaded = []
    for path in paths:
        loaded.append(results := Results.load(path))
        for run in results.runs:
            run.commit = _commit_of(path, run.commit)
    return sorted(loaded, key=lambda results: results.started)


def merged(files: Sequence[Results]) -> Results:
    """A later run replaces an earlier one of the same scenario, contender and seed."""
    results = files[0].model_copy(update={"scenarios": dict(files[0].scenarios)})
    for later in files[1:]:
        results.absorb(later)
    return results


def caption(files: Sequence[Source]) -> str:
    commit = _one_commit({str(file.machine.commit) for file in files})
    return f"Commit {commit}, {_how(files, _WHERE_SAVED)}."


def short_caption(files: Sequence[Source]) -> str:
    """For a block that shows its commands."""
    commit = _one_commit({str(file.machine.commit) for file in files})
    return f"Commit {commit}, on {_machines(files)}."


def runs_caption(files: Sequence[Results], runs: Sequence[Run]) -> str:
    """Direct runs pass through no proxy, so they may be older than the rest."""
    commit = _one_commit({str(run.commit) for run in runs if run.contender not in _DIRECT})
    shown = {id(run) for run in runs}
    used = [file for file in files if any(id(run) in shown for run in file.runs)]
    text = f"Commit {commit}, {_how(used, f'{_WHERE_SAVED}|{_WHICH_RUNS}')}. {_seeds(runs)}."
    if others := sorted({str(run.commit) for run in runs} - {commit}):
        text += f" Direct runs, which use no proxy, include some from {', '.join(others)}."
    if any(map(is_doubtful, runs)):
        text += " `!` marks a run that failed, or in which the emulator fell behind."
    return text


def _one_commit(commits: Collection[str]) -> str:
    if len(commits) != 1:
        raise BenchError(
            f"its runs come from the commits {' and '.join(sorted(commits))}: "
            "move the outdated files away, and measure those runs again"
        )
    return next(iter(commits))


def _how(files: Sequence[Source], hidden_flags: str) -> str:
    commands = set()
    for file in files:
        words = " ".join(["warpbench", *file.command])
        words = re.sub(rf" (({hidden_flags})[ =]\S+|--resume|--minimal|--check)", "", words)
        words = re.sub(r"--traces[ =]\S+", "--traces TRACES", words)
        words = re.sub(r"( \S+\.json)+", " FILES", words)
        commands.add(f"`{words}`")
    return f"{', '.join(sorted(commands))}, on {_machines(files)}"


def _machines(files: Sequence[Source]) -> str:
    names = set()
    for machine in (file.machine for file in files):
        kernel = ".".join(machine.kernel.split(".")[:2])
        names.add(f"{machine.cpus}-core {machine.architecture} with Linux {kernel}")
    return " and ".join(sorted(names))


def _seeds(runs: Sequence[Run]) -> str:
    parts = []
    for name, contender in CONTENDERS.items():
        rows = [run.scenario for run in runs if run.contender == name]
        if counts := sorted({rows.count(row) for row in rows}):
            label = contender.label.replace("proxy, warp", "warp").replace("proxy,", "proxied")
            parts.append(f"{' or '.join(map(str, counts))} of {label}")
    return f"Seeds for each row: {', '.join(parts)}"
