"""Writes the man pages and the shell completions: python -m scripts.release.help_files SHARE"""

import gzip
import sys
from datetime import date
from importlib.metadata import version
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from warpbench.cli import warpbench
from warpproxy.cli import warpproxy

from . import man_pages

#: Where Debian's shells look, under /usr/share.
_COMPLETIONS = {
    BashComplete: "bash-completion/completions/{}",
    ZshComplete: "zsh/vendor-completions/_{}",
    FishComplete: "fish/vendor_completions.d/{}.fish",
}


def write(share: Path) -> None:
    for program in (warpproxy, warpbench):
        name = str(program.name)
        context = click.Context(program, info_name=name, **program.context_settings)
        for page, text in man_pages.pages(context, version("warpproxy"), str(date.today())):
            _write(share / f"man/man1/{page}.1.gz", gzip.compress(text.encode(), mtime=0))
        for shell, path in _COMPLETIONS.items():
            script = shell(program, {}, name, f"_{name.upper()}_COMPLETE").source()
            _write(share / path.format(name), script.encode())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("give the directory to write to, such as /usr/local/share")
    write(Path(sys.argv[1]))
