"""[[group]], [uplink] and [downlink]: how what the site sends and receives is divided."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from warpproxy.config.section import Section
from warpproxy.config.values import AnyCase, Network, RateBps, parse_ports

#: The group of the flows that no entry matches.
REST = "other"
MAX_MATCHES = 256
MAX_NAME_CHARACTERS = 64


def _check_name(name: str) -> str:
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise ValueError(f"must be 1 to {MAX_NAME_CHARACTERS} printable characters")
    return name


def _listed(value: object) -> object:
    """An empty list would match every flow, which is the opposite of what it says."""
    if value == []:
        raise ValueError("is empty: name something, or leave the key out to match any")
    return [value] if isinstance(value, int) else value


def _mbit_s(rate_bps: float) -> str:
    return f"{rate_bps / 1e6:g} Mbit/s"


#: Ranges of numbers, each as its first and last, in order and with gaps between them.
_Spans = list[tuple[int, int]]


def _merged(spans: Iterable[tuple[int, int]]) -> _Spans:
    merged: _Spans = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return merged


def _number(address: IPv4Address | IPv6Address) -> int:
    """IPv4 is numbered after IPv6."""
    return int(address) + ((address.version == 4) << 128)


def _addresses(networks: Sequence[IPv4Network | IPv6Network]) -> _Spans:
    return _merged(
        (_number(network[0]), _number(network[-1]))
        for network in networks or (IPv4Network("0.0.0.0/0"), IPv6Network("::/0"))
    )


def _within(inner: _Spans, outer: _Spans) -> bool:
    for first, last in inner:
        index = bisect_right(outer, first, key=lambda span: span[0]) - 1
        if index < 0 or outer[index][1] < last:
            return False
    return True


_Networks = Annotated[tuple[Network, ...], Field(max_length=MAX_MATCHES), BeforeValidator(_listed)]
_Range = Annotated[tuple[int, int], PlainValidator(parse_ports)]
_Ports = Annotated[tuple[_Range, ...], Field(max_length=MAX_MATCHES), BeforeValidator(_listed)]


class GroupConfig(Section):
    """The flows that match all of `lan`, `far` and `ports` that it sets."""

    #: Labels the metrics.
    name: Annotated[str, AfterValidator(_check_name)]
    #: The LAN hosts' networks. Needs `--gateway`.
    lan: _Networks = ()
    #: The peers' networks.
    far: _Networks = ()
    #: Ports or ranges, at either end.
    ports: _Ports = ()
    #: The most that the group sends in all.
    cap: RateBps | None = None
    #: The least that it may send when busy.
    guarantee: RateBps | None = None
    #: Busy groups share the uplink in this proportion.
    weight: float = Field(default=1, ge=0.01, le=100)
    #: The most that the group downloads in all. Needs `--gateway` or `--sidecar`.
    download_cap: RateBps | None = None
    #: Busy groups share a full downlink in this proportion. Those with neither this nor
    #: `download_cap` count as one group, of weight 1.
    download_weight: float | None = Field(default=None, ge=0.01, le=100)

    @property
    def matches_all(self) -> bool:
        return not (self.lan or self.far or self.ports)

    @property
    def has_download_terms(self) -> bool:
        return bool(self.download_cap or self.download_weight)

    def spans(self) -> tuple[_Spans, ...]:
        """What it matches of each key."""
        return _addresses(self.lan), _addresses(self.far), _merged(self.ports or [(1, 65535)])

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        if self.cap and self.guarantee and self.cap < self.guarantee:
            raise ValueError(
                f"the cap of {self.name!r}, {_mbit_s(self.cap)}, is under its guarantee, "
                f"{_mbit_s(self.guarantee)}: raise the one or lower the other"
            )
        if self.name == REST and not self.matches_all:
            raise ValueError(f"{REST!r} names the flows that no group matches: choose another name")
        return self


class UplinkConfig(Section):
    #: The most that is sent to all far peers together.
    rate: RateBps | None = None
    #: Who gets even parts of a group's rate. `host` needs `--gateway`.
    fairness: Annotated[Literal["flow", "host"], AnyCase] = "flow"


class DownlinkConfig(Section):
    #: Keep the queue of downloads short, and share them among hosts and groups.
    control: bool = True


class GroupFinder:
    def __init__(self, groups: Sequence[GroupConfig]) -> None:
        self._spans = {group.name: group.spans() for group in groups}

    def find(
        self, lan: IPv4Address | IPv6Address, far: IPv4Address | IPv6Address, ports: Iterable[int]
    ) -> str:
        """The name of the first group that matches."""
        own_lan, own_far = ([(_number(end), _number(end))] for end in (lan, far))
        for name, (lans, fars, ranges) in self._spans.items():
            has_port = any(_within([(port, port)], ranges) for port in ports)
            if has_port and _within(own_lan, lans) and _within(own_far, fars):
                return name
        return REST


def check_groups(groups: Sequence[GroupConfig], uplink: UplinkConfig) -> None:
    """Raises ValueError for entries that contradict each other."""
    earlier: dict[str, tuple[_Spans, ...]] = {}
    for group in groups:
        if group.name in earlier:
            raise ValueError(f"more than one [[group]] is named {group.name!r}: rename one")
        spans = group.spans()
        for name, theirs in earlier.items():
            if all(map(_within, spans, theirs)):
                raise ValueError(
                    f"group {group.name!r} would get no flow, since {name!r} comes first "
                    "and matches them all: put the narrower group first, or keep one"
                )
        earlier[group.name] = spans
    guaranteed_bps = sum(group.guarantee or 0 for group in groups)
    if uplink.rate and round(guaranteed_bps) > round(uplink.rate):
        raise ValueError(
            f"the groups' guarantees add up to {_mbit_s(guaranteed_bps)}, which is above "
            f"uplink.rate, {_mbit_s(uplink.rate)}: lower them"
        )
