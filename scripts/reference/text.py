"""From the source's text to Markdown."""

import inspect
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "warpproxy"


def first_paragraph(text: str | None) -> str:
    return " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split())


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
