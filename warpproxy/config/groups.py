"""[[group]] and [uplink]: how what the site sends is divided."""

from collections.abc import Sequence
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


_Networks = Annotated[tuple[Network, ...], Field(max_length=MAX_MATCHES), BeforeValidator(_listed)]
_Range = Annotated[tuple[int, int], PlainValidator(parse_ports)]
_Ports = Annotated[tuple[_Range, ...], Field(max_length=MAX_MATCHES), BeforeValidator(_listed)]


class GroupConfig(Section):
    """The flows that match all of `lan`, `far` and `ports` that it sets."""

    name: Annotated[str, AfterValidator(_check_name)]
    lan: _Networks = ()
    far: _Networks = ()
    ports: _Ports = ()
    cap: RateBps | None = None
    guarantee: RateBps | None = None
    weight: float = Field(default=1, ge=0.01, le=100)

    @property
    def matches_all(self) -> bool:
        return not (self.lan or self.far or self.ports)

    def covers(self, other: Self) -> bool:
        """Whether it names, or leaves open, all that `other` names."""
        return all(
            not own or (theirs and {*theirs} <= {*own})
            for own, theirs in (
                (self.lan, other.lan),
                (self.far, other.far),
                (self.ports, other.ports),
            )
        )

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
    #: Who gets even parts of a group's rate.
    fairness: Annotated[Literal["flow", "host"], AnyCase] = "flow"


def check_groups(groups: Sequence[GroupConfig], uplink: UplinkConfig) -> None:
    """Raises ValueError for entries that contradict each other."""
    for index, group in enumerate(groups):
        for earlier in groups[:index]:
            if earlier.name == group.name:
                raise ValueError(f"more than one [[group]] is named {group.name!r}: rename one")
            if earlier.covers(group):
                raise ValueError(
                    f"group {group.name!r} would get no flow, since {earlier.name!r} comes first "
                    "and matches them all: put the narrower group first, or keep one"
                )
    guaranteed_bps = sum(group.guarantee or 0 for group in groups)
    if uplink.rate and round(guaranteed_bps) > round(uplink.rate):
        raise ValueError(
            f"the groups' guarantees add up to {_mbit_s(guaranteed_bps)}, which is above "
            f"uplink.rate, {_mbit_s(uplink.rate)}: lower them"
        )
