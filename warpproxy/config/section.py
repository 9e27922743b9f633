"""What every table of the config has in common."""

import difflib
from collections.abc import Iterator
from typing import Any, ClassVar, Self, get_origin

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    """A frozen table. Keys ignore letter case, and `-` may stand for `_`.

    docs/reference.md is generated from the fields. It describes a key by the help of its flag,
    if it has one, and the first paragraph of the `#:` comment above it.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True
    )

    #: Keys that a reload cannot change.
    restart_only: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        checked = {}
        for key, value in table.items():
            field = cls.model_fields.get(key)
            if field is None:
                nearest = difflib.get_close_matches(key, cls.model_fields, n=1)
                fix = f"did you mean {nearest[0]}?" if nearest else None
                raise ValueError(
                    f"unknown key {key!r}: {fix or 'use one of ' + ', '.join(cls.model_fields)}"
                )
            if isinstance(value, bool) and field.annotation in (
                int,
                float,
                int | None,
                float | None,
            ):
                raise ValueError(f"{key} takes a number, not {str(value).lower()}")
            if isinstance(value, str) and cls.takes_list(key):
                value = value.replace(",", " ").split()
            checked[key] = value
        return checked

    @classmethod
    def takes_list(cls, key: str) -> bool:
        """Whether the key holds a list, which a variable spells with commas or spaces."""
        return get_origin(cls.model_fields[key].annotation) in (tuple, list, frozenset)

    def changes_needing_restart(self, new: Self) -> Iterator[str]:
        """The dotted keys in which `new` differs and that a reload cannot change."""
        for key in type(self).model_fields:
            before, after = getattr(self, key), getattr(new, key)
            if key in self.restart_only and before != after:
                yield key
            elif isinstance(before, Section):
                yield from (f"{key}.{inner}" for inner in before.changes_needing_restart(after))
