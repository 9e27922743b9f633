"""The fields of the API's answers, from the functions that build them."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator

from scripts.reference.text import bullets
from warpproxy.admin import api
from warpproxy.gain import report
from warpproxy.gain.ledger import Ledger
from warpproxy.gain.peers import PeerTotals

_BUILDERS: dict[str, list[Callable[..., object]]] = {
    "Status": [api.Api.status],
    "A page of a list": [api._page],
    "A path": [api.Api._path],
    "A bottleneck": [api._bottleneck],
    "Flows": [api.Api.flows],
    "Groups": [api.Api.groups],
    "The gain": [report.describe, report._added, Ledger._compare, Ledger.report],
    "A peer": [Ledger.peers, PeerTotals.summary],
}


def section() -> Iterator[str]:
    yield "### Fields"
    yield "Nested fields are listed too. `_bps` is bits per second, and `_us` is microseconds."
    yield bullets(
        f"**{subject}:** {', '.join(dict.fromkeys(f'`{name}`' for name in _fields(builders)))}"
        for subject, builders in _BUILDERS.items()
    )


def _fields(builders: list[Callable[..., object]]) -> Iterator[str]:
    for builder in builders:
        yield from _keys(ast.parse(textwrap.dedent(inspect.getsource(builder))))


def _keys(node: ast.AST) -> Iterator[str]:
    """Those of each dict, and of each of the API's lists of fields, in the source's order."""
    if isinstance(node, ast.Name) and node.id.endswith("_FIELDS"):
        yield from getattr(api, node.id)
    elif isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant):
                yield str(key.value)
            yield from _keys(value)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _keys(child)
