"""[packets]: downloads, tunnels in transit, and the pair."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from warpproxy.config.section import Section
from warpproxy.config.values import AnyCase

_MAX_KEY_FILE_BYTES = 4096


def _parse_partner(value: object) -> IPv4Address | IPv6Address:
    text = str(value).strip().removeprefix("[").removesuffix("]")
    try:
        address = ip_address(text)
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address: give it with no port") from None
    if address.is_unspecified or address.is_multicast or address.is_loopback or "%" in text:
        raise ValueError(f"{text} cannot be another gateway: give the address that reaches it")
    return address


_Partner = Annotated[
    IPv4Address | IPv6Address,
    PlainValidator(_parse_partner),
    PlainSerializer(str, when_used="json"),
]


class PacketsConfig(Section):
    restart_only = (
        *("downloads", "transit", "max_hold_ms"),
        *("pair", "pair_key_file", "pair_port", "max_repair_ms"),
    )

    downloads: bool = True
    transit: tuple[Annotated[Literal["gtp", "esp", "wireguard"], AnyCase], ...] = ()
    #: The longest that a packet waits for one that it has overtaken.
    max_hold_ms: float = Field(default=60, ge=1, le=500)
    #: The other gateway.
    pair: _Partner | None = None
    pair_key_file: Path | None = None
    pair_port: int = Field(default=9471, ge=1, le=65535)
    #: The longest that a pair holds a packet, for order and repair together.
    max_repair_ms: float = Field(default=200, ge=1, le=2000)

    @property
    def needs_gateway(self) -> bool:
        return bool(self.transit or self.pair)

    @property
    def is_on(self) -> bool:
        return self.downloads or self.needs_gateway

    def read_pair_key(self) -> bytes:
        """Raises ValueError, in words that never show the key."""
        path = self.pair_key_file
        if path is None:
            raise ValueError("--pair needs --pair-key-file: make one with `warpproxy keygen FILE`")
        try:
            with path.open("rb") as file:
                text = file.read(_MAX_KEY_FILE_BYTES).decode("utf-8-sig", "replace").strip()
        except OSError as error:
            raise ValueError(f"cannot read the key file {path}: {error.strerror}") from None
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
            raise ValueError(f"{path} must hold 64 hex digits: make it with `warpproxy keygen`")
        return bytes.fromhex(text)

    @model_validator(mode="after")
    def _require_partner_and_key(self) -> Self:
        if self.pair:
            self.read_pair_key()
        elif self.pair_key_file:
            raise ValueError("--pair-key-file needs --pair: give the other gateway's address")
        return self
