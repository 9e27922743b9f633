"""Where log lines go, and how they look."""

import logging
import sys

from warpproxy.config import Config
from warpproxy.json_log import JsonFormatter


def configure(config: Config) -> None:
    """Log to standard error. Safe to call again on a reload."""
    handler = logging.StreamHandler(sys.stderr)
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonFormatter() if config.log_format == "json" else text)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("warpproxy").setLevel(config.log_level.upper())
