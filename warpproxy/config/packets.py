"""[packets]: downloads, tunnels in transit, and the pair."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from warpproxy.config.pair_keys import PairKey, read_keys
from warpproxy.config.section import Section
from warpproxy.config.values import Address, AnyCase

#: In place of a partner's name: this gateway is a hub.
ANY_PARTNER = "any"


def _parse_partner(value: object) -> str:
    text = str(value).strip().removeprefix("[").removesuffix("]")
    try:
        address = ip_address(text)
    except ValueError:
        try:
            return Address.parse(f"{text}:1").host
        except ValueError:
            raise ValueError(
                f"{text!r} is not a name or an IP address: give one with no port, or `any`"
            ) from None
    if address.is_unspecified or address.is_multicast or address.is_loopback or "%" in text:
        raise ValueError(f"{text} cannot be another gateway: give the address that reaches it")
    return str(getattr(address, "ipv4_mapped", None) or address)


class PacketsConfig(Section):
    restart_only = (
        *("downloads", "transit", "max_hold_ms"),
        *("pair", "pair_port", "max_repair_ms"),
    )

    #: Put the reordered packets of downloads back in order.
    downloads: bool = True
    transit: tuple[Annotated[Literal["gtp", "esp", "wireguard"], AnyCase], ...] = ()
    #: The longest that a packet waits for one that it has overtaken.
    max_hold_ms: float = Field(default=60, ge=1, le=500)
    pair: Annotated[str, PlainValidator(_parse_partner)] | None = None
    pair_key_file: Path | None = None
    #: The pair's UDP port, the same on both gateways.
    pair_port: int = Field(default=9471, ge=1, le=65535)
    #: The longest that a pair holds a packet, for order and repair together.
    max_repair_ms: float = Field(default=200, ge=1, le=2000)

    @property
    def needs_gateway(self) -> bool:
        return bool(self.transit or self.pair)

    @property
    def is_on(self) -> bool:
        return self.downloads or self.needs_gateway

    def read_pair_keys(self) -> list[PairKey]:
        """Raises ValueError."""
        if self.pair_key_file is None:
            raise ValueError("--pair needs --pair-key-file: make one with `warpproxy keygen FILE`")
        return read_keys(self.pair_key_file)

    @model_validator(mode="after")
    def _require_partner_and_key(self) -> Self:
        if self.pair:
            self.read_pair_keys()
        elif self.pair_key_file:
            raise ValueError("--pair-key-file needs --pair: name the other gateway, or give `any`")
        return self
