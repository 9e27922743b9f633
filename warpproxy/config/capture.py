"""[capture]: which connections the transparent modes take."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from warpproxy.config.section import Section
from warpproxy.config.values import parse_network, parse_ports

MAX_SELECTORS = 1024
#: Leaves the bits that kube-proxy, Cilium, mwan3 and the AWS CNI use.
DEFAULT_MARK_MASK = 0xFFFF_007F
_FEWEST_MARK_BITS = 11
_MARK_PATTERN = 0x7740_1C03
MAX_GATEWAYS = 16

_FORMS = "10.0.0.0/8, 10.0.0.0/8:443, [2001:db8::/32]:8000-8100 or :443"
# IPv6 needs brackets before a port, and has at least two colons without them.
_WITH_PORTS = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<bare>[^:\[]*)):(?P<ports>[^:]*)")


@dataclass(frozen=True, slots=True)
class Selector:
    """Connections with an end in `network`, to a server port in `ports`. None matches any."""

    network: IPv4Network | IPv6Network | None = None
    #: The first and the last.
    ports: tuple[int, int] | None = None

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, cls):
            return value
        if not isinstance(value, str):
            raise ValueError(f"{value!r} is not text: write it in quotes, like {_FORMS}")
        text = value.strip()
        match = _WITH_PORTS.fullmatch(text)
        if match is None:
            if text.isdecimal():
                raise ValueError(f"{text!r} is not a CIDR: for a port, write :{text}")
            return cls(parse_network(text))
        network = match["bracketed"] or match["bare"]
        return cls(parse_network(network) if network else None, parse_ports(match["ports"]))

    @property
    def port_range(self) -> str:
        """443 or 8000-8100, and empty for any port."""
        return "-".join(map(str, dict.fromkeys(self.ports or ())))

    def __str__(self) -> str:
        if self.ports is None:
            return str(self.network)
        if isinstance(self.network, IPv6Network):
            return f"[{self.network}]:{self.port_range}"
        return f"{self.network or ''}:{self.port_range}"


def _check_interface(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,14}", name):
        raise ValueError(f"{name!r} is not an interface name, such as eth1: see `ip link`")
    return name


def _parse_mark_mask(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"0x[0-9a-f]{1,8}|[1-9][0-9]{0,9}", value.lower()):
        value = int(value, 0)
    if type(value) is not int or not 0 < value < 1 << 32:
        raise ValueError(f"{value!r} is not a mask of 32 bits, such as 0x3fff")
    if value.bit_count() < _FEWEST_MARK_BITS:
        raise ValueError(
            f"{value:#x} has {value.bit_count()} bits: give {_FEWEST_MARK_BITS} or more"
        )
    return value


_Interface = Annotated[str, AfterValidator(_check_interface)]
_Selector = Annotated[
    Selector, PlainValidator(Selector.parse), PlainSerializer(str, when_used="json")
]


class CaptureConfig(Section):
    """`bypass` wins over `accelerate`. An empty `accelerate` takes everything else."""

    restart_only = ("gateway", "sidecar", "mark_mask")

    gateway: tuple[_Interface, ...] = Field(default=(), max_length=MAX_GATEWAYS)
    sidecar: bool = False
    accelerate: tuple[_Selector, ...] = Field(default=(), max_length=MAX_SELECTORS)
    bypass: tuple[_Selector, ...] = Field(default=(), max_length=MAX_SELECTORS)
    #: Bypass BGP, link-local addresses, the instance services of AWS and Azure, and port 22 into a
    #: sidecar.
    default_bypass: bool = True
    #: New connections go direct while the proxy is this far behind.
    max_delay_ms: int = Field(default=25, ge=1, le=500)
    #: The bits, 11 or more, that may hold the packet mark of `--forward`. Default: `0xffff007f`.
    #:
    #: The mark is then 0x77400003. Beside Calico set 0x3fff, which makes it 0x1c03. Further
    #: processes in the namespace, as after an upgrade, vary the mask's lowest six bits.
    mark_mask: Annotated[int, BeforeValidator(_parse_mark_mask)] = DEFAULT_MARK_MASK

    @property
    def is_on(self) -> bool:
        return self.sidecar or bool(self.gateway)

    def dial_mark(self, slot: int = 0) -> int:
        """Of the sockets that dial for --forward. Our rules and the splice know them by it."""
        bits = [1 << place for place in range(32) if self.mark_mask >> place & 1]
        of_slot = sum(bit for place, bit in enumerate(bits) if slot >> place & 1)
        return (_MARK_PATTERN & self.mark_mask | bits[-2]) ^ of_slot

    @model_validator(mode="after")
    def _refuse_two_modes(self) -> Self:
        if self.sidecar and self.gateway:
            raise ValueError("both --gateway and --sidecar are set: keep one")
        return self
