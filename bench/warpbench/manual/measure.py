"""Runs those of a section's commands whose results are missing."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

import click

from warpbench.errors import BenchError
from warpbench.manual import sources
from warpbench.manual.sections import FILES_OF, GUEST, PRINTED, Section
from warpbench.manual.transcripts import Transcript
from warpbench.results import Machine, check_writable, write_whole

# The guest's default processor has no AES instructions, which IPsec needs to keep up.
_IN_GUEST = ["env", "GUEST_QEMU_ARGS=-cpu Westmere", "scripts/guest.sh", "--virtual-time"]
_CLEAN_UP_S = 5


def measure_missing(section: Section, directory: Path, traces: Path | None) -> None:
    for command in section.commands:
        words = command.split()
        program = [str(Path(sys.executable).with_name("warpbench"))]
        if is_in_guest := words[0] == GUEST:
            if not directory.resolve().is_relative_to(Path.cwd()):
                raise BenchError(f"the guest writes only inside the checkout, and not {directory}")
            program, words = [*_IN_GUEST, *program], words[1:]
        done = directory / f"{'-'.join(re.findall(r'[a-z0-9]+', ' '.join(words)))}.json"
        if traces and words[:2] in (["run", "scorecard"], ["simulate", "-s"]):
            words += ["--traces", str(traces)]
        if words[-1].startswith(FILES_OF):
            words[-1:] = map(str, sources.files_in(directory.with_name(words[-1][1:])))
        if words[0] == PRINTED:
            if not done.exists():
                _transcribe(words[1:], done)
        elif words[0] == "run":
            if not is_in_guest and (earlier := sources.load_runs(sources.files_in(directory))):
                sources.merged(earlier).save(done)  # so that no file's runs are made again
            _call([*program, *words, "--resume", "-o", str(done)])
        elif not done.exists():
            # These commands cannot resume, and save what they have when they are cut short.
            _call([*program, *words, "-o", str(partial := done.with_suffix(".partial"))])
            partial.rename(done)


def _transcribe(words: list[str], output: Path) -> None:
    check_writable(output)
    with tempfile.TemporaryFile("w+") as stdout:
        status = _status_of([str(Path(sys.executable).with_name(words[0])), *words[1:]], stdout)
        stdout.seek(0)
        printed = stdout.read()
    if not printed:
        raise BenchError(f"its command printed nothing, and ended with status {status}")
    if status:
        # A check that ran and failed is a result, and the manual shows it.
        printed += f"(failed, with status {status})\n"
    transcript = Transcript(command=words, machine=Machine.this(), printed=printed)
    write_whole(output, transcript.model_dump_json(indent=1))


def _call(words: list[str]) -> None:
    if status := _status_of(words):
        raise BenchError(f"its command ended with status {status}")


def _status_of(words: list[str], stdout: IO[str] | None = None) -> int:
    click.echo(f"+ {shlex.join(words)}", err=True)
    # On Ctrl-C subprocess.run would kill the child before it has cleaned up.
    with subprocess.Popen(words, stdout=stdout) as child:
        try:
            return child.wait()
        except KeyboardInterrupt:
            _let_finish(child)
            raise


def _let_finish(child: "subprocess.Popen[bytes]") -> None:
    """Ctrl-C has reached the child too, but a signal to this process alone has not."""
    try:
        child.wait(_CLEAN_UP_S)
    except subprocess.TimeoutExpired:
        child.terminate()
        child.wait()
