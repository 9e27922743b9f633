"""Builds links from their specs. One seed gives the kernel and the simulator the same."""

from collections.abc import Mapping, Sequence

from warpbench._link import Direction
from warpbench._queue_log import QueueLog
from warpbench.linkspec import LinkSpec

LinkPair = tuple[Direction, Direction]


def link_pairs(
    links: Sequence[LinkSpec],
    seed: int,
    *,
    other_lanes: Sequence[LinkSpec],
    far_links: Mapping[int, LinkSpec] | None,
    warmup_s: float,
    interval_s: float,
    loses_both_ways: bool = False,
) -> list[LinkPair]:
    """Each link's data direction and return path. The lanes belong to the first link."""

    def direction(index: int, *, is_forward: bool) -> Direction:
        return Direction(
            links[index],
            f"{seed}/{index}" + ("/back" if loses_both_ways and not is_forward else ""),
            carries_data=is_forward or loses_both_ways,
            other_lanes=() if index else other_lanes,
            far_links=None if index else far_links,
            warmup_ms=warmup_s * 1000,
            interval_ms=interval_s * 1000,
        )

    return [
        (direction(index, is_forward=True), direction(index, is_forward=False))
        for index in range(len(links))
    ]


def data_logs(pairs: Sequence[LinkPair]) -> list[QueueLog]:
    """The links', and then the far links'."""
    return [*(data.log for data, _ in pairs), *pairs[0][0].far_logs]
