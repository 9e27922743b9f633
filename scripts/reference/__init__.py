"""Makes docs/reference.md from the code. Run `python -m scripts.reference` in the checkout."""

from pathlib import Path

from scripts.reference import bench, commands, fields, keys, metrics, routes

PAGE = Path(__file__).parents[2] / "docs/reference.md"


def render() -> str:
    sections = [part.section() for part in (commands, keys, routes, fields, metrics, bench)]
    head = "# Reference\n\n<!-- Generated: run `python -m scripts.reference`. -->"
    return "\n\n".join([head, *(block for section in sections for block in section)]) + "\n"
