"""The man pages and completions that the .deb ships, read by man and by each real shell."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import require_programs, run_script
from warpproxy.cli import COMMANDS
from warpproxy.flags import FLAGS

# Each prints what it offers for the line $LINE, from the script under $SHARE.
SHELLS = {
    "bash": """
        . "$SHARE/bash-completion/completions/${LINE%% *}"
        read -ra COMP_WORDS <<<"$LINE"
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        compopt() { compgen -f "${COMP_WORDS[-1]}"; }
        $(complete -p "$COMP_WORDS" | sed 's/.*-F //')
        printf '%s\\n' "${COMPREPLY[@]}"
    """,
    "fish": """
        set fish_complete_path $SHARE/fish/vendor_completions.d
        complete --do-complete $LINE
    """,
    # zsh completes only at a terminal.
    "zsh": """
        zmodload zsh/zpty
        zpty shell zsh -f
        zpty -w shell 'fpath+=$SHARE/zsh/vendor-completions; autoload compinit; compinit -Du'
        zpty -w shell "$LINE"$'\\t\\C-aprint -l \\C-e; exit'
        zpty -r shell
    """,
}


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    directory = tmp_path_factory.mktemp("share")
    command = [sys.executable, "-m", "scripts.release.help_files", directory]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return directory


def rendered(share, name):
    require_programs("mandoc")
    text = gzip.decompress((share / f"man/man1/{name}.1.gz").read_bytes())
    page = subprocess.check_output(["mandoc", "-Tutf8"], input=text).decode()
    return " ".join(re.sub(".\b", "", page).split())


def test_every_command_has_a_page_that_the_first_page_names(share):
    first = rendered(share, "warpproxy")
    for command in COMMANDS:
        assert f"warpproxy-{command}(1)" in first
        assert f"SYNOPSIS warpproxy {command} [OPTIONS]" in rendered(share, f"warpproxy-{command}")
    assert "warpbench-demo(1)" in rendered(share, "warpbench")


def test_a_page_says_all_that_help_says(share):
    page = rendered(share, "warpproxy-run")
    assert set(run_script("warpproxy", "run", "--help").stdout.split()) - set(page.split()) == {
        "Usage:",
        "Options:",
    }
    for flag in FLAGS:
        assert flag.help in page


def test_the_pages_are_sound_roff(share):
    require_programs("mandoc")
    for page in share.glob("man/man1/*.1.gz"):
        text = gzip.decompress(page.read_bytes())
        lint = subprocess.run(["mandoc", "-Tlint", "-Wwarning"], input=text, capture_output=True)
        assert lint.stdout + lint.stderr == b"", page.name


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("warpproxy doc", "doctor"),
        ("warpproxy run --gate", "--gateway"),
        ("warpproxy run --pair-key-file sit", "site.key"),
        ("warpbench dem", "demo"),
    ],
)
def test_a_shell_completes(share, tmp_path, shell, line, offered):
    require_programs(shell)
    (tmp_path / "site.key").touch()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {"PATH": path, "HOME": tmp_path, "SHARE": share, "LINE": line, "TERM": "dumb"}
    command = [shell, "-c", SHELLS[shell]]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=60)
    assert offered in output.split()
