"""The paths' running totals, as increases from one look to the next."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warpproxy.congestion import PathStatus

# A path has no status while it moves to another bottleneck. Were it forgotten at once, all that it
# has ever sent would count again on its return.
_REMEMBERED_LOOKS = 50


class Increase(NamedTuple):
    path: PathStatus
    delivered_bytes: int
    retransmitted_packets: int


class Increases:
    def __init__(self) -> None:
        self._looks = 0
        #: By path: the two totals, and the look at which they were read.
        self._counted: dict[int, tuple[int, int, int]] = {}

    def look(self, paths: Iterable[PathStatus]) -> Iterator[Increase]:
        self._looks += 1
        oldest = self._looks - _REMEMBERED_LOOKS
        self._counted = {key: last for key, last in self._counted.items() if last[2] >= oldest}
        for path in paths:
            counted_bytes, counted_packets, _ = self._counted.get(path.id, (0, 0, 0))
            self._counted[path.id] = path.delivered_bytes, path.retransmitted_packets, self._looks
            yield Increase(
                path,
                max(path.delivered_bytes - counted_bytes, 0),
                max(path.retransmitted_packets - counted_packets, 0),
            )
