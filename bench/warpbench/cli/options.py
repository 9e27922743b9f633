"""The options that commands share. A list may be repeated, separated by commas, or both."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import click

from warpbench.contenders import CONTENDERS
from warpbench.errors import BenchError, unknown

Decorator = Callable[[Any], Any]
FILE = click.Path(dir_okay=False, path_type=Path)


def combined(*decorators: Decorator) -> Decorator:
    return lambda function: reduce(lambda inner, outer: outer(inner), decorators[::-1], function)


def repeatable(flags: str, name: str, metavar: str, text: str) -> Decorator:
    return click.option(*flags.split(), name, multiple=True, metavar=metavar, help=text)


def number(names: str, least: float, most: float, default: float | None, text: str) -> Decorator:
    """It takes fractions if `least` is a float."""
    kind = (
        click.FloatRange(least, most) if isinstance(least, float) else click.IntRange(least, most)
    )
    return click.option(*names.split(), type=kind, default=default, show_default=True, help=text)


seeds = repeatable("-s --seed", "seeds", "N,...", "One repeat for each.")
settings = repeatable("--set", "settings", "KEY=VALUE,...", "Change a link or scenario key.")
contenders = repeatable("-c --contender", "contenders", "NAME,...", f"Of {', '.join(CONTENDERS)}.")
proxy_arguments = repeatable(
    "--proxy-arg", "proxy_arguments", "ARGUMENT", "One more argument for `warpproxy run`."
)
duration = number("-d --duration duration_s", 0.05, 7 * 86400, None, "Seconds of each run.")
output = click.option("-o", "--output", type=FILE, help="The results file.")
check = click.option("--check", is_flag=True, help="Exit with 1 unless every target is met.")
markdown = click.option("--markdown", is_flag=True, help="Print the tables in Markdown.")
traces = click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where the recordings of links are.",
)
link_kind = click.option(
    "--link",
    "link_kind",
    type=click.Choice(["emulator", "netem"]),
    default="emulator",
    show_default=True,
    help="What degrades the link. netem needs that kernel module, and has fewer options.",
)
of_scenarios = combined(
    click.argument("source", required=False),
    repeatable("-r --row", "rows", "NAME,...", "Only these scenarios. Wildcards work."),
    *(seeds, duration, settings),
    number("--random random_count", 1, 10_000, None, "Draw so many links in place of SOURCE."),
    number("--crowds crowd_count", 1, 10_000, None, "Draw so many crowds in place of SOURCE."),
    click.option("--random-seed", default=1, show_default=True, help="Which links or crowds."),
    traces,
    number("-j --jobs", 1, 64, 1, "Runs at once."),
)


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
    return names


def parse_seeds(options: Sequence[str]) -> list[int]:
    try:
        return list(dict.fromkeys(map(int, split_words(options)))) or [1, 2, 3]
    except ValueError:
        raise click.UsageError("--seed takes whole numbers, such as 1,2,3.") from None
