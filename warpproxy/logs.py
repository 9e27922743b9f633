"""Where log lines go, and how they look."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warpproxy.config import Config
from warpproxy.json_log import JsonFormatter


def configure(config: Config) -> None:
    """Log to standard error. Safe to call again on a reload."""
    handler = logging.StreamHandler(sys.stderr)
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonFormatter() if config.log_format == "json" else text)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("warpproxy").setLevel(config.log_level.upper())


@contextmanager
def held_until_ready() -> Iterator[Callable[[], None]]:
    """Holds lines back until the yielded function is called: a failed start is one line long."""
    (handler,) = logging.getLogger().handlers
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    def release() -> None:
        handler.removeFilter(hold)
        for record in held:
            handler.handle(record)

    if not logging.getLogger("warpproxy").isEnabledFor(logging.DEBUG):
        handler.addFilter(hold)
    try:
        yield release
    finally:
        handler.removeFilter(hold)
