"""Finds the bottlenecks by experiment.

Senders that are full at the same time, on one interface, are tried as one. That moves rate from
the faster flows to the slower. If they do share a bottleneck, no queue changes. If not, a path
gets a queue or losses of its own, and is split off again.
"""

from collections.abc import Mapping

from warpproxy.congestion.params import Params
from warpproxy.congestion.reasons import Reason
from warpproxy.congestion.sharing.bottleneck import Bottleneck
from warpproxy.congestion.sharing.path import Path
from warpproxy.congestion.slots import Slots
from warpproxy.congestion.status import Verdict


class Grouping:
    def __init__(self, params: Params, forced: Verdict | None, *, steers: bool) -> None:
        self.bottlenecks: Slots[Bottleneck] = Slots()
        self._params, self._forced, self._steers = params, forced, steers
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
        if not (newest and newest.path_ids and now_s - newest.began_s < self._params.swing_s):
            newest = self._newest[interface] = self._create(interface, now_s, Reason.NEW)
        return newest

    def split(self, path: Path, now_s: float) -> None:
        """Paths that leave a bottleneck at about one time may well share another."""
        parent = path.bottleneck
        child = self.bottlenecks.get(parent.offshoot)
        rate = max(path.rate, path.sample.segment_bytes)
        if child is None or now_s - child.began_s > self._params.swing_s:
            child = self._create(parent.interface, now_s, Reason.SPLIT)
            child.model.delay.rebase(parent.model.delay.base_s, rerouted=True)
            parent.offshoot = child.id
        child.model.capacity.restore(child.model.capacity.rate + rate)
        capacity = parent.model.capacity
        capacity.restore(max(capacity.rate - rate, capacity.rate / 2))
        child.rejoin_at_s = now_s + self._params.rejoin_after_s * 4**path.times_split
        parent.rejoin_at_s = max(parent.rejoin_at_s, child.rejoin_at_s)
        path.times_split = min(path.times_split + 1, 4)
        self._move(path, child)

    def review(self, paths: Mapping[int, Path], now_s: float) -> list[Path]:
        """Try the full bottlenecks of each interface as one. Gives the paths that moved."""
        full: dict[int, list[Bottleneck]] = {}
        for bottleneck in self.bottlenecks.values():
            if now_s - bottleneck.full_at_s < bottleneck.model.delay.lag_s:
                full.setdefault(bottleneck.interface, []).append(bottleneck)
        moved = []
        for interface, candidates in full.items() if self._steers else ():
            main = max(candidates, key=lambda one: (one.allocator.hungry_flows, one.rate))
            for other in candidates:
                if other is not main and now_s >= other.rejoin_at_s:
                    moved += self._merge([paths[path_id] for path_id in other.path_ids], main)
            if sum(paths[path_id].hungry_flows > 0 for path_id in main.path_ids) > 1:
                self._uplinks[interface] = main
        return moved

    def remove(self, path: Path) -> None:
        path.bottleneck.path_ids.discard(path.id)
        self._drop_if_empty(path.bottleneck)

    def _merge(self, paths: list[Path], main: Bottleneck) -> list[Path]:
        other = paths[0].bottleneck.model
        main.model.capacity.restore(main.model.capacity.rate + other.capacity.rate)
        for path in paths:
            shift_s = other.delay.level_s - main.model.delay.level_s
            path.sample.offset_s += shift_s
            path.sample.delay_s -= shift_s
            self._move(path, main)
        return paths

    def _move(self, path: Path, bottleneck: Bottleneck) -> None:
        left = path.bottleneck
        path.move_to(bottleneck)
        self._drop_if_empty(left)

    def _drop_if_empty(self, bottleneck: Bottleneck) -> None:
        if not bottleneck.path_ids:
            del self.bottlenecks[bottleneck.id]

    def _create(self, interface: int, now_s: float, reason: Reason) -> Bottleneck:
        new_id = self.bottlenecks.free_id()
        bottleneck = Bottleneck(new_id, interface, now_s, self._params, reason, self._forced)
        self.bottlenecks[new_id] = bottleneck
        return bottleneck
