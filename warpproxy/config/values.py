"""Values that are written as text: addresses, networks, rates and ratios."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

_HOST_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?", re.ASCII)
_RATE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*([kmg]?)(bit|bit/s|bps|b/s)", re.ASCII | re.IGNORECASE)
_RATE_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


def _text(value: object, example: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f'{value!r} is not text: write it like "{example}"')
    return value.strip()


@dataclass(frozen=True, slots=True)
class Address:
    """HOST:PORT, where the host is a name, an IPv4 address or an IPv6 address in brackets."""

    host: str
    port: int

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, cls):
            return value
        text = _text(value, "127.0.0.1:8080")
        host, colon, port = text.rpartition(":")
        if not colon or not host or port.endswith("]"):
            raise ValueError(f"{text!r} is not HOST:PORT, such as 0.0.0.0:8080 or [::1]:8080")
        if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
            raise ValueError(f"the port in {text!r} must be a number up to 65535")
        try:
            if host.startswith("[") and host.endswith("]"):
                return cls(str(ipaddress.IPv6Address(host[1:-1])), int(port))
            if re.fullmatch(r"[0-9.]+", host):
                return cls(str(ipaddress.IPv4Address(host)), int(port))
        except ValueError:
            raise ValueError(f"{host!r} is not a valid IP address") from None
        if not _HOST_NAME.fullmatch(host.lower()):
            raise ValueError(
                f"{host!r} is not a host: use a name, an IPv4 address or an [IPv6] one in brackets"
            )
        return cls(host.lower(), int(port))

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an address, or None if it is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Forward:
    """LISTEN_HOST:PORT=TARGET_HOST:PORT"""

    listen: Address
    target: Address

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, cls):
            return value
        text = _text(value, "0.0.0.0:8080=example.com:80")
        listen, equals, target = text.partition("=")
        if not equals:
            raise ValueError(f"{text!r} is not LISTEN_HOST:PORT=TARGET_HOST:PORT")
        forward = cls(Address.parse(listen), Address.parse(target))
        if not forward.listen.port or not forward.target.port:
            raise ValueError(f"the ports in {text!r} must be from 1 to 65535")
        return forward

    def __str__(self) -> str:
        return f"{self.listen}={self.target}"


def parse_network(value: object) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    """A CIDR, or one address. Host bits are refused: 10.1.2.3/8 is more likely a slip."""
    if isinstance(value, ipaddress.IPv4Network | ipaddress.IPv6Network):
        return value
    text = _text(value, "10.0.0.0/8")
    try:
        interface = ipaddress.ip_interface(text)
    except ValueError:
        interface = None
    if interface is None or "%" in text:
        raise ValueError(f"{text!r} is not a CIDR, such as 10.0.0.0/8 or 2001:db8::/32")
    if int(interface.ip) != int(interface.network.network_address):
        raise ValueError(f"{text!r} has host bits set: write {interface.network} or {interface.ip}")
    return interface.network


def parse_ports(value: object) -> tuple[int, int]:
    """A port or a range, as the first and the last."""
    if match := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", str(value).strip()):
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last <= 65535:
            return first, last
    raise ValueError(f"{value!r} is not a port from 1 to 65535, or a rising range like 8000-8100")


def parse_rate_bps(value: object) -> float:
    """A rate with its unit, in bits per second."""
    text = _text(value, "100 Mbit/s")
    match = _RATE.fullmatch(text)
    # A capital B means bytes to most people.
    if not match or match[3] in ("Bps", "B/s", "BPS", "B/S"):
        raise ValueError(f'{text!r} is not a rate in bits: write it like "100 Mbit/s"')
    rate_bps = float(match[1]) * _RATE_PREFIXES[match[2].lower()]
    if rate_bps < 64e3:
        raise ValueError(f"{text!r} is below the least rate, 64 kbit/s")
    return rate_bps


def parse_percentage(value: object) -> float:
    """A percentage with its sign, as a ratio. A bare 0.5 could mean either, and is refused."""
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]+)?)\s*%", _text(value, "2%"))
    if not match or float(match[1]) > 100:
        raise ValueError(f'{value!r} is not a percentage from "0%" to "100%"')
    return float(match[1]) / 100


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


#: Annotates a Literal of words, so that they may be written in any case.
AnyCase = BeforeValidator(_lower)
_AsText = PlainSerializer(str, when_used="json")
AddressValue = Annotated[Address, PlainValidator(Address.parse), _AsText]
ForwardValue = Annotated[Forward, PlainValidator(Forward.parse), _AsText]
Network = Annotated[
    ipaddress.IPv4Network | ipaddress.IPv6Network, PlainValidator(parse_network), _AsText
]
RateBps = Annotated[float, PlainValidator(parse_rate_bps)]
Ratio = Annotated[float, PlainValidator(parse_percentage)]
