"""Settings: flags override WARPPROXY_* variables, which override the TOML file."""

from warpproxy.config.root import Config
from warpproxy.config.sources import ConfigSources
from warpproxy.config.values import Address

__all__ = ["Address", "Config", "ConfigSources"]
