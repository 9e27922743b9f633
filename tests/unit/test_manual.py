"""The manual agrees with the code."""

import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def test_the_reference_is_current():
    program = "from scripts.reference import render; print(render(), end='')"
    made = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", program], cwd=CHECKOUT, capture_output=True
    )
    assert made.returncode == 0, made.stderr.decode()
    is_current = made.stdout == (CHECKOUT / "docs/reference.md").read_bytes()
    assert is_current, "docs/reference.md is stale: run `python -m scripts.reference`"
