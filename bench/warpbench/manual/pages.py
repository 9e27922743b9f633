"""The blocks between markers in README.md and docs/."""

import re
from collections.abc import Mapping
from pathlib import Path

from warpbench.errors import BenchError

_BLOCK = re.compile(
    r"(<!-- figures: (\S+) -->\n)(?:(?!<!-- figures: ).)*?(<!-- end -->)", re.DOTALL
)


def read_pages(checkout: Path) -> dict[Path, str]:
    paths = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    try:
        return {path: path.read_text("utf-8") for path in paths}
    except OSError as error:
        raise BenchError(
            f"cannot read {error.filename}: {error.strerror}. Run this at the top of a checkout"
        ) from None


def block_names(pages: Mapping[Path, str]) -> list[str]:
    return [found[2] for text in pages.values() for found in _BLOCK.finditer(text)]


def rewritten(pages: Mapping[Path, str], blocks: Mapping[str, str]) -> dict[Path, str]:
    """The pages that these blocks change."""
    if homeless := sorted(blocks.keys() - set(block_names(pages))):
        raise BenchError(
            f"no page has a place for {homeless[0]}: add the lines "
            f"`<!-- figures: {homeless[0]} -->` and `<!-- end -->`"
        )

    def fill(found: re.Match[str]) -> str:
        return f"{found[1]}\n{blocks[found[2]]}\n{found[3]}" if found[2] in blocks else found[0]

    filled = {path: _BLOCK.sub(fill, text) for path, text in pages.items()}
    return {path: text for path, text in filled.items() if text != pages[path]}
