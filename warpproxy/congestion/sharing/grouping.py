"""Finds the bottlenecks by experiment.

Senders on one interface that see the same queue, both lose packets or compete are tried as one.
That moves rate from the faster flows to the slower. If they do share a bottleneck, no queue
changes. If not, a path gets a queue or losses of its own, and is split off again.
"""

from collections.abc import Mapping

from warpproxy.congestion.model.base import Base
from warpproxy.congestion.params import DRAIN_EVERY_S
from warpproxy.congestion.reasons import Reason
from warpproxy.congestion.sharing.bottleneck import Bottleneck
from warpproxy.congestion.sharing.path import Path
from warpproxy.congestion.slots import Slots
from warpproxy.congestion.status import Verdict

#: A new path joins another's startup that has lasted no longer than this.
TOGETHER_S = 2
#: A path that is split off starts with at least so many packets a second.
LEAST_SPLIT_PACKETS = 10


def _usual_queue_s(bottleneck: Bottleneck) -> float:
    return bottleneck.model.delay.usual_level_s - bottleneck.model.delay.base.level_s


def _look_alike(lower: Bottleneck, higher: Bottleneck) -> bool:
    if Reason.RIVAL in (lower.reason, higher.reason):
        return True  # The one's rival may be the other.
    one, other = lower.model, higher.model
    allowed_s = min(one.verdict.target_queue_s, other.verdict.target_queue_s) / 2
    allowed_s += one.delay.error_s + other.delay.error_s + _usual_queue_s(lower) / 2
    is_near = _usual_queue_s(higher) - _usual_queue_s(lower) < allowed_s
    return is_near and one.verdict.is_shallow == other.verdict.is_shallow


class Grouping:
    def __init__(self, forced: Verdict | None, *, steers: bool) -> None:
        self.bottlenecks: Slots[Bottleneck] = Slots()
        self._forced, self._steers = forced, steers
        #: For each interface: its busiest shared bottleneck, and its newest.
        self._uplinks: dict[int, Bottleneck] = {}
        self._newest: dict[int, Bottleneck] = {}

    def place(self, interface: int, now_s: float, *, is_near: bool) -> Bottleneck:
        """Where a new path starts: on the uplink, with those that start with it, or alone."""
        if not self._steers:
            return self._create(interface, now_s, Reason.OBSERVED_CLEAR)
        if is_near:
            return self._create(interface, now_s, Reason.NEAR)
        if (uplink := self._uplinks.get(interface)) and uplink.path_ids:
            return uplink
        newest = self._newest.get(interface)
        is_open = newest and newest.path_ids and not newest.is_settled()
        if not (newest and is_open and now_s - newest.began_s < TOGETHER_S):
            newest = self._newest[interface] = self._create(interface, now_s, Reason.NEW)
        return newest

    def split(self, path: Path, now_s: float) -> None:
        parent, base_s = path.bottleneck, path.bottleneck.model.delay.base.level_s
        child = self._create(parent.interface, now_s, Reason.SPLIT, Base(base_s, base_s))
        rate = max(path.rate, path.sample.segment_bytes * LEAST_SPLIT_PACKETS)
        child.model.capacity.transfer(rate)
        parent.model.capacity.transfer(-rate)
        # A drain must set the bases right first. Then each failed trial makes the next one rarer.
        child.rejoin_at_s = now_s + DRAIN_EVERY_S * 4**path.times_split
        parent.rejoin_at_s = max(parent.rejoin_at_s, child.rejoin_at_s)
        path.times_split = min(path.times_split + 1, 4)
        self._move(path, child)

    def review(self, paths: Mapping[int, Path], now_s: float) -> list[Path]:
        """Try the full bottlenecks of each interface as one. Gives the paths that moved."""
        full: dict[int, list[Bottleneck]] = {}
        for bottleneck in self.bottlenecks.values():
            model = bottleneck.model
            # A radio's queue comes and goes, so two of them would often look alike.
            if now_s - bottleneck.full_at_s < model.delay.lag_s and not model.cushion.is_deep:
                full.setdefault(bottleneck.interface, []).append(bottleneck)
        moved = []
        for interface, candidates in full.items() if self._steers else ():
            candidates.sort(key=_usual_queue_s)
            main = candidates[0]
            for other in candidates[1:]:
                if not _look_alike(main, other):
                    main = other
                elif now_s >= max(main.rejoin_at_s, other.rejoin_at_s):
                    if len(other.path_ids) > len(main.path_ids):
                        main, other = other, main
                    moved += self._merge([paths[path_id] for path_id in other.path_ids], main)
            busiest = max(candidates, key=lambda one: one.allocator.hungry_flows)
            if sum(paths[path_id].hungry_flows > 0 for path_id in busiest.path_ids) > 1:
                self._uplinks[interface] = busiest
        return moved

    def remove(self, path: Path) -> None:
        path.bottleneck.path_ids.discard(path.id)
        self._drop_if_empty(path.bottleneck)

    def _merge(self, paths: list[Path], main: Bottleneck) -> list[Path]:
        other = paths[0].bottleneck.model
        main.model.capacity.transfer(other.capacity.rate)
        for path in paths:
            shift_s = other.delay.base.level_s - main.model.delay.base.level_s
            path.route_s += shift_s
            path.sample.offset_s += shift_s
            path.sample.delay_s -= shift_s
            self._move(path, main)
        if main.reason is Reason.RIVAL:
            main.enter(Reason.SCHEDULED)  # To see whether it still has one.
        return paths

    def _move(self, path: Path, bottleneck: Bottleneck) -> None:
        left = path.bottleneck
        path.move_to(bottleneck)
        self._drop_if_empty(left)

    def _drop_if_empty(self, bottleneck: Bottleneck) -> None:
        if not bottleneck.path_ids:
            del self.bottlenecks[bottleneck.id]

    def _create(
        self, interface: int, now_s: float, reason: Reason, base: Base | None = None
    ) -> Bottleneck:
        new_id = self.bottlenecks.free_id()
        bottleneck = Bottleneck(new_id, interface, now_s, reason, self._forced, base or Base())
        self.bottlenecks[new_id] = bottleneck
        return bottleneck
