"""[packets]: downloads, tunnels in transit, and the pair."""

from typing import Annotated, Literal

from pydantic import Field

from warpproxy.config.section import Section
from warpproxy.config.values import AnyCase


class PacketsConfig(Section):
    restart_only = ("downloads", "transit", "max_hold_ms")

    downloads: bool = True
    transit: tuple[Annotated[Literal["esp", "wireguard"], AnyCase], ...] = ()
    #: The longest that a packet waits for one that it has overtaken.
    max_hold_ms: float = Field(default=60, ge=1, le=500)

    @property
    def needs_gateway(self) -> bool:
        return bool(self.transit)

    @property
    def is_on(self) -> bool:
        return self.downloads or self.needs_gateway
