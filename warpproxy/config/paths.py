"""[[path]]: settings for the peers in one network."""

from typing import Annotated, Literal

from warpproxy.config.section import Section
from warpproxy.config.values import AnyCase, Network, RateBps, Ratio

Timestamps = Annotated[Literal["auto", "keep", "strip"], AnyCase]


class PathConfig(Section):
    """For each key, the longest prefix that holds a peer and sets the key applies to it."""

    network: Network
    max_rate: RateBps | None = None
    max_loss: Ratio | None = None
    #: Where no entry sets it, the top-level `timestamps` applies.
    timestamps: Timestamps | None = None
