"""The site as a whole: is its uplink full, and who is in trouble?"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from warpproxy.congestion import BottleneckStatus
from warpproxy.diagnosis.paths import LINK_FAULTS, QUEUED, Diagnosis, fills_link
from warpproxy.diagnosis.ranking import RankedPath, shares_fault, slowest_link, stands_out
from warpproxy.diagnosis.units import duration, percent, rate

#: When this share of the peers suffer, the cause is what they have in common.
_NEARLY_ALL = 0.75
#: Transfers to many peers fill a link if one or another waits for this share of the time.
_FILLING_SHARE = 0.8
#: With more loss or more jitter than this, a sender may fall short of the link's rate.
_HINDERING_LOSS_RATIO, _HINDERING_SCATTER_RTTS = 0.08, 40
#: An RTT that rises by less has never met a full link.
_LEAST_TRACE_US = 500.0
_LEAST_SHARED_QUEUE_US = 2000.0


class UplinkState(StrEnum):
    IDLE = "idle"
    UNKNOWN = "unknown"
    FULL = "full"
    NOT_FULL = "not_full"


@dataclass(frozen=True, slots=True)
class Uplink:
    state: UplinkState
    summary: str
    bottleneck: BottleneckStatus | None = None


class Scope(StrEnum):
    NONE = "none"
    PEER = "peer"
    UPLINK = "uplink"


@dataclass(frozen=True, slots=True)
class Trouble:
    scope: Scope
    summary: str
    peers: int = 0
    worst: RankedPath | None = None
    #: The worst path is much worse off than every other peer's.
    is_straggler: bool = False

    @property
    def gist(self) -> tuple[Scope, Diagnosis | None, str | None, bool]:
        """What must differ for it to be another answer."""
        worst = self.worst
        peer = worst.status.peer if worst and self.scope is Scope.PEER else None
        return self.scope, worst.diagnosis if worst else None, peer, self.is_straggler


@dataclass(frozen=True, slots=True)
class Link:
    """The paths behind one bottleneck, taken together."""

    paths: Sequence[RankedPath]

    @property
    def peers(self) -> int:
        return len({entry.status.peer for entry in self.paths})

    @property
    def delivery_rate_bps(self) -> float:
        return sum(entry.recent.delivery_rate_bps for entry in self.paths)

    @property
    def is_filled_by_others(self) -> bool:
        """A queue stands in it that is not of our making."""
        queued = [entry for entry in self.paths if entry.diagnosis in QUEUED]
        return 2 * len(queued) >= len(self.paths) > 0 and (
            not self._is_filled_by_us or any(each.recent.rivals_share > 0.3 for each in queued)
        )

    @property
    def is_full(self) -> bool:
        return self._is_filled_by_us or self.is_filled_by_others

    @property
    def is_in_doubt(self) -> bool:
        """Data waits for it, but loss or jitter may be what holds the sender back."""
        least_bps = max(each.recent.delivery_rate_bps for each in self.paths) / 3
        carrying = (each for each in self.paths if each.recent.delivery_rate_bps >= least_bps)
        waiting = [each for each in carrying if each.recent.backlogged_share > 0.5]
        # Jitter hides whether there is a queue.
        is_hidden = any(
            each.diagnosis is Diagnosis.JITTER
            and (
                each.recent.link_loss_ratio > _HINDERING_LOSS_RATIO
                or each.recent.scatter_us > _HINDERING_SCATTER_RTTS * each.recent.lowest_rtt_us
            )
            for each in waiting
        )
        is_hindered = any(
            each.diagnosis in LINK_FAULTS and each.recent.excess_rtt_us > _LEAST_TRACE_US
            for each in waiting
        )
        return is_hidden or (is_hindered and not self.is_full)

    @property
    def _is_filled_by_us(self) -> bool:
        recents = [entry.recent for entry in self.paths]
        pressing = (each for each in recents if fills_link(each, least_backlog=0))
        return any(map(fills_link, recents)) or (
            sum(each.backlogged_share for each in pressing) > _FILLING_SHARE
        )

    def delays(self, other: "Link") -> bool:
        queue_us = max(self.mean("excess_rtt_us") / 2, _LEAST_SHARED_QUEUE_US)
        # Light senders that wait in its queue can seem to fill a small link of their own.
        is_lesser = not other.is_full or other.delivery_rate_bps < self.delivery_rate_bps / 3
        return self.is_full and is_lesser and other.mean("excess_rtt_us") > queue_us

    def mean(self, figure: str) -> float:
        """Of a field of the evidence, with each path weighted by its rate."""
        recents = (entry.recent for entry in self.paths)
        total: float = sum(getattr(each, figure) * each.delivery_rate_bps for each in recents)
        return total / (self.delivery_rate_bps or 1)

    def steadied(self, bottleneck: BottleneckStatus) -> BottleneckStatus:
        """With the figures of the last seconds in place of those of this instant."""
        return replace(
            bottleneck,
            delivery_rate_bps=self.delivery_rate_bps,
            queue_us=self.mean("queue_us"),
            loss_ratio=self.mean("loss_ratio"),
            is_full=self.is_full,
            has_rivals=self.is_filled_by_others,
        )

    def finding(self) -> str:
        count = len(self.paths)
        carried = f"{rate(self.delivery_rate_bps)} on {count} path{'' if count == 1 else 's'}"
        queue = duration(self.mean("queue_us"))
        if self.is_filled_by_others:
            words = [f"Other traffic keeps a queue of {queue} in it. Our part is {carried}."]
        elif self.is_in_doubt:
            words = [f"It carries {carried}, and more data waits, for room or for repairs."]
        elif not self.is_full:
            words = [f"It carries {carried}, and nothing shows it to be full."]
        else:
            words = [f"It carries {carried}, and more data waits."]
            if any(entry.diagnosis in QUEUED for entry in self.paths):
                words.append(f"A queue of {queue} stands in it.")
        lossy = Link([entry for entry in self.paths if entry.diagnosis is Diagnosis.LOSS])
        if 2 * lossy.delivery_rate_bps > self.delivery_rate_bps:
            words.append(f"It loses {percent(self.mean('link_loss_ratio'))} with no queue.")
        return " ".join(words)


def links_of(ranked: Sequence[RankedPath]) -> dict[int, Link]:
    """By the bottleneck's id, with the paths that are in use."""
    behind = defaultdict(list)
    for entry in ranked:
        if entry.diagnosis is not Diagnosis.IDLE:
            behind[entry.status.bottleneck_id].append(entry)
    return {key: Link(paths) for key, paths in behind.items()}


def find_uplink(
    ranked: Sequence[RankedPath], bottlenecks: Mapping[int, BottleneckStatus]
) -> Uplink:
    """The uplink is the bottleneck that has the most busy peers behind it."""
    far = [entry for entry in ranked if entry.is_busy_outside]
    if not far:
        return Uplink(UplinkState.IDLE, "Nothing is being sent to far peers.")
    links = {key: link for key, link in links_of(far).items() if key in bottlenecks}
    if not links:
        return Uplink(UplinkState.UNKNOWN, "No bottleneck has been found yet.")
    if far[0].diagnosis is Diagnosis.UNREACHABLE and all(
        shares_fault(entry, far[0]) is not False for entry in far
    ):
        return Uplink(UplinkState.UNKNOWN, "Nothing comes back through it.")
    if all(entry.diagnosis is Diagnosis.UNKNOWN and not entry.recent.is_enough for entry in far):
        return Uplink(UplinkState.UNKNOWN, "There is not enough traffic to tell.")
    key = max(links, key=lambda key: (links[key].peers, links[key].is_full, -key))
    # Light paths that meet a full link's queue are behind it, although that is not proven yet.
    ahead = (other for other, link in links.items() if link.delays(links[key]))
    key = max(ahead, key=lambda other: links[other].delivery_rate_bps, default=key)
    behind = (link for other, link in links.items() if other == key or links[key].delays(link))
    widest = Link([entry for link in behind for entry in link.paths])
    if max(link.peers for link in links.values()) == 1 and len(links) > 1:
        full = sum(link.is_full for link in links.values())
        if full == len(links):
            words = f"A full link holds back all {full} busy peers, and it may be the same one."
            return Uplink(UplinkState.UNKNOWN, words)
        words = f"The {len(links)} busy peers share no bottleneck, and {full} fill their own."
        return Uplink(UplinkState.NOT_FULL, words)
    if widest.is_in_doubt:
        return Uplink(UplinkState.UNKNOWN, widest.finding(), bottlenecks[key])
    words = widest.finding()
    if widest.is_full and widest.peers == 1:
        words += " With one peer, the full link may also be the peer's."
    state = UplinkState.FULL if widest.is_full else UplinkState.NOT_FULL
    return Uplink(state, words, bottlenecks[key])


def find_trouble(ranked: Sequence[RankedPath]) -> Trouble:
    """`ranked` has the worst path first."""
    troubled = [entry for entry in ranked if entry.is_troubled]
    if not troubled:
        if slowest := slowest_link(ranked):
            words = f"{slowest.status.peer} has a much slower link than the other peers."
            return Trouble(Scope.PEER, words, 1, slowest, is_straggler=True)
        in_use = [entry for entry in ranked if entry.is_busy_outside]
        if any(entry.is_in_doubt for entry in in_use):
            words = "No fault is proven, but some packets are lost: see `warpproxy explain`."
            return Trouble(Scope.NONE, words)
        if in_use and all(entry.diagnosis is Diagnosis.UNKNOWN for entry in in_use):
            return Trouble(Scope.NONE, "There is not enough traffic to tell.")
        return Trouble(Scope.NONE, "No peer is in trouble.")
    worst = troubled[0]
    name, peers = worst.status.peer, len({entry.status.peer for entry in troubled})
    # Our own clients, and peers that get nothing, are no measure of how good a path could be.
    others = [entry for entry in ranked if entry.is_busy_outside and entry.status.peer != name]
    if worst.diagnosis in LINK_FAULTS and not worst.is_inside:
        verdicts = {entry.status.peer: shares_fault(entry, worst) for entry in reversed(others)}
        suffering = 1 + sum(verdict is True for verdict in verdicts.values())
        known = 1 + sum(verdict is not None for verdict in verdicts.values())
        if suffering >= max(2, _NEARLY_ALL * known):
            words = f"{suffering} of {known} peers suffer alike: look at the uplink they share."
            return Trouble(Scope.UPLINK, words, suffering, _best_witness(troubled))
    if stands_out(worst, others):
        words = f"{name} is much worse off than the other peers."
        return Trouble(Scope.PEER, words, peers, worst, is_straggler=True)
    if peers > 1:
        return Trouble(Scope.PEER, f"{name} is the worst of {peers} in trouble.", peers, worst)
    words = f"{name} is in trouble."
    if not worst.is_inside and all(shares_fault(entry, worst) is None for entry in others):
        words += " No other peer has the traffic to tell whether the uplink is at fault."
    return Trouble(Scope.PEER, words, peers, worst)


def _best_witness(troubled: Sequence[RankedPath]) -> RankedPath:
    """The busiest path among those with the diagnosis that most of the traffic has."""
    far = [entry for entry in troubled if not entry.is_inside]
    rates_bps: dict[Diagnosis, float] = defaultdict(float)
    for entry in far:
        rates_bps[entry.diagnosis] += entry.recent.delivery_rate_bps
    if Diagnosis.UNREACHABLE in rates_bps:
        return far[0]
    return max(far, key=lambda entry: (rates_bps[entry.diagnosis], entry.recent.delivery_rate_bps))
