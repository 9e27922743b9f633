"""The config's keys, from its sections, their comments and their flags."""

import inspect
import json
import re
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from scripts.reference.text import bullets, first_paragraph
from warpproxy.config import Config
from warpproxy.config.section import Section
from warpproxy.config.sources import variable_keys
from warpproxy.flags import FLAGS

_FLAGS = {flag.key: flag for flag in FLAGS}


def section() -> Iterator[str]:
    yield "## Settings"
    yield (
        "Each entry gives the key and its default, then its flag, variable and limits. A reload "
        "cannot change a key marked *restart*. [Configuration](configuration.md) has the syntax."
    )
    tables = {name: _table(field) for name, field in Config.model_fields.items()}
    yield bullets(_entry(Config, "", name) for name, table in tables.items() if not table)
    for name, table in tables.items():
        if table:
            yield f"### `[[{name}]]`" if Config.takes_list(name) else f"### `[{name}]`"
            yield bullets(_entry(table, f"{name}.", key) for key in table.model_fields)


def _table(field: FieldInfo) -> type[Section] | None:
    for kind in (field.annotation, *get_args(field.annotation)):
        if isinstance(kind, type) and issubclass(kind, Section):
            return kind
    return None


def _entry(table: type[Section], prefix: str, name: str) -> str:
    field, flag = table.model_fields[name], _FLAGS.get(prefix + name)
    meaning = " ".join(filter(None, [flag and flag.help, _comment(table, name)]))
    if not meaning:
        raise ValueError(f"{prefix}{name} is not described: write a `#:` comment above it")
    default = _default(field)
    if default and flag:
        meaning = re.sub(r"Default: \S+\.( |$)", "", meaning).strip()
    elif "Default:" in meaning:
        default = ""
    facts = [
        *([f"`{' '.join(filter(None, [flag.name, flag.metavar]))}`"] if flag else []),
        *(f"`{variable}`" for variable, key in variable_keys().items() if key == prefix + name),
        *([] if flag else _choices(field)),
        *_limits(field),
        *(["required"] if field.is_required() else []),
        *(["*restart*"] if name in table.restart_only else []),
    ]
    head = f"`{name}={default}`" if default else f"`{name}`"
    return head + (f" ({', '.join(facts)})" if facts else "") + (meaning and f": {meaning}")


def _comment(table: type[Section], name: str) -> str:
    above = re.search(rf"((?:^    #:.*\n)*)^    {name}:", inspect.getsource(table), re.M)
    return first_paragraph(re.sub(r"^    #: ?", "", above[1] if above else "", flags=re.M))


def _default(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, ()):
        return ""
    return json.dumps(field.default, default=str)


def _choices(field: FieldInfo) -> list[str]:
    is_choice = get_origin(field.annotation) is Literal
    return [" or ".join(f"`{word}`" for word in get_args(field.annotation))] if is_choice else []


def _limits(field: FieldInfo) -> Iterator[str]:
    limits = {
        name: getattr(rule, name)
        for rule in field.metadata
        for name in ("ge", "le", "max_length")
        if hasattr(rule, name)
    }
    if "ge" in limits and "le" in limits:
        yield f"{limits['ge']:,}\N{EN DASH}{limits['le']:,}"
    if "max_length" in limits:
        yield f"up to {limits['max_length']:,}"
