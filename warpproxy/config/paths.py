"""[[path]]: settings for the peers in one network."""

from typing import Annotated, Literal

from warpproxy.config.section import Section
from warpproxy.config.values import AnyCase, Network, RateBps, Ratio

Timestamps = Annotated[Literal["auto", "keep", "strip"], AnyCase]


class PathConfig(Section):
    """The entry with the longest prefix that holds a peer applies to it, whole."""

    network: Network
    max_rate: RateBps | None = None
    max_loss: Ratio | None = None
    #: None takes the top-level `timestamps`.
    timestamps: Timestamps | None = None
