"""The admin server's routes, from its router and its handlers' docstrings."""

import re
from collections.abc import Iterator
from unittest.mock import MagicMock

from scripts.reference.text import PACKAGE, bullets, first_paragraph
from warpproxy.admin.api import DEFAULT_PAGE, MAX_PAGE
from warpproxy.admin.recorder import Recordings
from warpproxy.admin.server import application


def section() -> Iterator[str]:
    yield "## API"
    yield (
        'Routes take GET, and those under `/api` answer in JSON: `{"error": "..."}` on failure. '
        "Releases add fields and do not remove them. Paths and bottlenecks are paged by `offset` "
        f"and `limit` ({DEFAULT_PAGE} by default, at most {MAX_PAGE:,})."
    )
    yield bullets(_entries())


def _entries() -> Iterator[str]:
    proxy = MagicMock()
    for route in application(proxy, Recordings(proxy)).router.routes():
        path = route.resource.canonical if route.resource else ""
        if route.method == "HEAD" or path.startswith("/static/"):
            continue
        if not (meaning := first_paragraph(route.handler.__doc__)):
            raise ValueError(f"{path} is not described: give its handler a docstring")
        if route.method == "*":
            yield from _components_routes(route.handler.__doc__ or "")
        else:
            yield f"`{path}`: {meaning}"


def _components_routes(docstring: str) -> list[str]:
    """Components add their own routes behind one handler, whose docstring has a line for each."""
    source = "".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    for name in re.findall(r'admin_(?:views|actions)\["(\w+)"\] =', source):
        if f"/api/v1/{name}`" not in docstring:
            raise ValueError(f"/api/v1/{name} is not described: add a line to Api.act's docstring")
    return re.findall(r"^ *(`.*)", docstring, re.M)
