"""Options that take a list: repeated, separated by commas, or both."""

from collections.abc import Iterable, Sequence

import click

from warpbench.contenders import CONTENDERS, DEFAULT_CONTENDERS
from warpbench.errors import BenchError, unknown


def split_words(options: Iterable[str]) -> list[str]:
    return [word.strip() for option in options for word in option.split(",") if word.strip()]


def parse_pairs(flag: str, words: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not key or not equals:
            raise click.UsageError(f"{flag} takes KEY=VALUE, not {word!r}.")
        pairs[key.strip()] = value
    return pairs


def parse_contenders(options: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(word.lower() for word in split_words(options)))
    for name in names:
        if name not in CONTENDERS:
            raise BenchError(unknown("contender", name, CONTENDERS))
    return names or list(DEFAULT_CONTENDERS)


def parse_seeds(options: Sequence[str]) -> list[int]:
    try:
        return list(dict.fromkeys(map(int, split_words(options)))) or [1, 2, 3]
    except ValueError:
        raise click.UsageError("--seed takes whole numbers, such as 1,2,3.") from None
