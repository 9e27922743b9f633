"""[[path]]: settings for the peers in one network."""

from typing import Annotated, Literal

from warpproxy.config.section import Section
from warpproxy.config.values import AnyCase, Network, RateBps, Ratio

Timestamps = Annotated[Literal["auto", "keep", "strip"], AnyCase]


class PathConfig(Section):
    """For each key, the longest prefix that holds a peer and sets the key applies to it."""

    #: A CIDR, or one address.
    network: Network
    #: The most that is sent to each peer, such as `"200 Mbit/s"`.
    #:
    #: On a gateway's own clients it limits only their downloads, and `run` and `check` warn of
    #: that.
    max_rate: RateBps | None = None
    #: The most random loss that is not taken for congestion. Default: `"10%"`.
    max_loss: Ratio | None = None
    #: Overrides the top-level key.
    timestamps: Timestamps | None = None
