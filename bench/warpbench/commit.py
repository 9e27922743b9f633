"""Which commit is being measured."""

import subprocess
from functools import cache
from pathlib import Path

_CHECKOUT = Path(__file__).parents[2]
_MEASURED = ("warpproxy", "ext", "bench", ":!bench/warpbench/report")


@cache
def measured_commit() -> str | None:
    """The last that changed the proxy or the bench, so a commit to the docs outdates no result.

    None outside a checkout.
    """
    if not (_CHECKOUT / ".git").exists():
        return None
    try:
        commit = _git("log", "-1", "--format=%H")[:7]
        is_changed = _git("status", "--porcelain")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit}-changed" if is_changed else commit


def _git(*arguments: str) -> str:
    # Under sudo the checkout is another user's, and its index must stay theirs.
    git = ["git", "--no-optional-locks", "-c", f"safe.directory={_CHECKOUT}"]
    words = [*git, *arguments, "--", *_MEASURED]
    return subprocess.run(words, cwd=_CHECKOUT, capture_output=True, text=True, check=True).stdout
