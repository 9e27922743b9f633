"""Divides the uplink by the operator's policy. It exists only while there is one.

A flow introduces itself and is put in a portion. Each portion is ordered a part of its bottleneck's
rate, so that it follows the controller between two divisions, and a cap.
"""

from collections import Counter
from dataclasses import dataclass
from math import inf

import cython

from warpproxy.congestion.kernel._board import EXEMPT, Board
from warpproxy.congestion.reasons import Reason
from warpproxy.congestion.report import Introduction, Report
from warpproxy.congestion.sharing.bottleneck import Bottleneck
from warpproxy.congestion.sharing.maxmin import Claim, Terms, allocate
from warpproxy.congestion.sharing.path import Path
from warpproxy.congestion.sharing.policy import Policy
from warpproxy.congestion.sharing.portion import Account, Portion
from warpproxy.congestion.slots import SLOTS, Slots
from warpproxy.congestion.status import GroupStatus

DIVIDE_EVERY_S = 0.02
# With many portions it is done less often, which bounds our share of a core.
REST_PER_PORTION_S = 0.0005
# Beyond these, a group's flows share one portion. That takes a slot for each group.
MOST_PORTIONS = SLOTS // 2
# A held flow's part, and so its window, has room above its cap: not every dip takes from it.
_HELD_ROOM = 1.25

_Key = tuple[Account, int, Bottleneck | None, Path | None]


@cython.cclass
@dataclass(eq=False)
class _Member:
    ends: Introduction
    portion: Portion
    #: The one that it was sorted by.
    policy: Policy
    heard_s: float
    is_hungry: bool = False


class Divider:
    def __init__(self, board: Board, policy: Policy) -> None:
        self._board = board
        self._uplink = Account(Terms())
        self._accounts: dict[str, Account] = {}
        self._members: dict[int, _Member] = {}
        self._portions: Slots[Portion] = Slots()
        self._portion_of: dict[_Key, Portion] = {}
        #: For each bottleneck, how many portions of each group are hungry, and the groups' weight.
        self._rivals: dict[int, Counter[Terms]] = {}
        self._rival_weights: dict[int, float] = {}
        self._held: list[Bottleneck] = []
        self._divided_s = self._due_s = 0.0
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        """A group keeps its counts under its name. A flow is sorted again when it next reports."""
        self._policy, self._due_s = policy, 0
        self._uplink.cap = self._uplink.terms.cap = (policy.uplink_bps or inf) / 8
        before, self._accounts = self._accounts, {}
        for group in policy.groups:
            account = self._accounts[group.name] = before.get(group.name) or Account(Terms())
            account.cap = account.terms.cap = (group.cap_bps or inf) / 8
            account.terms.guarantee, account.terms.weight = group.guarantee_bps / 8, group.weight

    def release_bottlenecks(self) -> None:
        for bottleneck in self._held:
            bottleneck.allocator.held_rate = 0

    def introduce(self, ends: Introduction, path: Path | None) -> None:
        """`path` is the one that the flow is likely to take."""
        member = self._members.get(ends.flow_id) or self._admit(ends, path)
        self._board.assign(ends.flow_id, member.portion.id if member else EXEMPT)

    def take(self, report: Report, path: Path, is_hungry: bool, now_s: float) -> bool:
        """True if the flow is held back by a cap or by the uplink's rate."""
        member: _Member | None = self._members.get(report.flow_id)
        if member is None:
            if report.portion_id not in (0, EXEMPT):
                self._board.assign(report.flow_id, 0)
            return False
        if member.policy is not self._policy:
            if (group := self._policy.group_of(member.ends)) is None:
                self.forget(report.flow_id)
                self._board.assign(report.flow_id, EXEMPT)
                return False
            member.policy = self._policy
            self._move(member, self._accounts[group.name], path)
        portion: Portion = member.portion
        limited_path = path if path.max_rate < inf else None
        if portion.bottleneck is not path.bottleneck or portion.limited_path is not limited_path:
            portion = self._move(member, portion.account, path)
        if report.portion_id != portion.id:
            self._board.assign(report.flow_id, portion.id)
        if path.bottleneck.reason is Reason.NEAR and self._is_capped(portion):
            path.bottleneck.enter(Reason.NEW)
        member.heard_s = now_s
        portion.sent_bytes += report.sent_bytes
        if not is_hungry:
            portion.unsated_s = 0
            portion.light_bytes += 0 if member.is_hungry else report.sent_bytes
        portion.active_flows = max(portion.active_flows, 1)
        self._set_hungry(member, is_hungry)
        portion.account.delivered_bytes += report.delivered_bytes
        portion.account.debt_bytes += report.sent_bytes
        self._uplink.debt_bytes += report.sent_bytes
        if now_s >= self._due_s:
            self._divide(now_s)
        return portion.is_held

    def forget(self, flow_id: int) -> None:
        if member := self._members.pop(flow_id, None):
            self._set_hungry(member, False)
            self._leave(member.portion)

    def review(self, active_s: float, silent_s: float) -> None:
        """Flows last heard before `active_s` are idle, and before `silent_s` not even hungry."""
        member: _Member
        for portion in self._portions.values():
            portion.active_flows = 0
        for member in self._members.values():
            if member.heard_s < silent_s:
                self._set_hungry(member, False)
            member.portion.active_flows += member.heard_s >= active_s or member.is_hungry

    def expire(self, before_s: float) -> None:
        for flow_id in [key for key, each in self._members.items() if each.heard_s < before_s]:
            self.forget(flow_id)

    def statuses(self, now_s: float) -> list[GroupStatus]:
        return [
            GroupStatus(
                name=group.name,
                cap_bps=group.cap_bps,
                guarantee_bps=group.guarantee_bps,
                weight=group.weight,
                flows=account.flows,
                delivery_rate_bps=account.delivery_rate(now_s) * 8,
                delivered_bytes=round(account.delivered_bytes),
            )
            for group, account in zip(self._policy.groups, self._accounts.values(), strict=True)
        ]

    def _admit(self, ends: Introduction, path: Path | None) -> _Member | None:
        if (group := self._policy.group_of(ends)) is None:
            return None
        portion = self._join(self._accounts[group.name], ends, path)
        member = _Member(ends, portion, self._policy, ends.time_us * 1e-6)
        self._members[ends.flow_id] = member
        return member

    def _move(self, member: _Member, account: Account, path: Path) -> Portion:
        self._set_hungry(member, False)
        left, member.portion = member.portion, self._join(account, member.ends, path)
        self._leave(left)
        return member.portion

    def _join(self, account: Account, ends: Introduction, path: Path | None) -> Portion:
        host = ends.local if self._policy.is_fair_by_host else 0
        limited_path = path if path and path.max_rate < inf else None
        key: _Key = account, host, path.bottleneck if path else None, limited_path
        if key not in self._portion_of and len(self._portions) >= MOST_PORTIONS:
            key = account, 0, None, None
        if (portion := self._portion_of.get(key)) is None:
            portion = Portion(self._portions.free_id(), *key)
            self._portions[portion.id] = self._portion_of[key] = portion
            self._offer(portion)
        portion.flows += 1
        account.flows += 1
        return portion

    def _leave(self, portion: Portion) -> None:
        portion.flows -= 1
        portion.account.flows -= 1
        if not portion.flows:
            key = portion.account, portion.host, portion.bottleneck, portion.limited_path
            del self._portions[portion.id], self._portion_of[key]
            self._board.withdraw(portion.id)

    def _set_hungry(self, member: _Member, is_hungry: bool) -> None:
        if member.is_hungry != is_hungry:
            member.is_hungry, change = is_hungry, 1 if is_hungry else -1
            member.portion.hungry_flows += change
            member.portion.account.hungry_flows += change
            self._uplink.hungry_flows += change

    def _is_capped(self, portion: Portion) -> bool:
        return min(portion.account.cap, self._uplink.cap) < inf

    def _divide(self, now_s: float) -> None:
        portion: Portion
        span_s = max(now_s - self._divided_s, DIVIDE_EVERY_S)
        self._divided_s = now_s
        self._due_s = now_s + max(DIVIDE_EVERY_S, len(self._portions) * REST_PER_PORTION_S)
        claims: dict[Portion, Claim] = {}
        rates: dict[int, float] = {}
        for portion in self._portions.values():
            portion.measure(span_s)
            bottleneck, demand = portion.bottleneck, portion.demand()
            if not bottleneck or bottleneck.reason is Reason.NEAR:
                continue
            if demand >= 1 and bottleneck.rate:
                flows = portion.hungry_flows or portion.active_flows
                terms, rates[bottleneck.id] = portion.account.terms, bottleneck.usable_rate()
                claims[portion] = Claim(terms, portion.host, bottleneck.id, flows, demand)
        for account in (self._uplink, *self._accounts.values()):
            account.settle(now_s)
            account.given_rate = 0
        allocate(list(claims.values()), rates, self._uplink.terms.cap)
        totals = self._tally(claims)
        self._lend(claims, rates)
        for portion, claim in claims.items():
            portion.account.given_rate += claim.rate
            self._uplink.given_rate += claim.rate
        for portion in self._portions.values():
            found = claims.get(portion)
            portion.is_held = found is not None and found.is_held
            if found and (portion.hungry_flows or found.rate < found.demand):
                self._order(portion, found, totals[found.bottleneck_id])
            else:
                self._offer(portion)

    def _tally(self, claims: dict[Portion, Claim]) -> dict[int, float]:
        """Note who is at each bottleneck, and if all are held. Returns what each one carries."""
        self.release_bottlenecks()
        self._rivals = {}
        is_held: dict[Bottleneck, bool] = {}
        totals: dict[int, float] = {}
        for portion, claim in claims.items():
            totals[claim.bottleneck_id] = totals.get(claim.bottleneck_id, 0) + claim.rate
            if portion.hungry_flows and (bottleneck := portion.bottleneck):
                self._rivals.setdefault(bottleneck.id, Counter())[claim.terms] += 1
                is_stopped = claim.is_held or claim.rate >= claim.demand
                is_held[bottleneck] = is_held.get(bottleneck, True) and is_stopped
        self._rival_weights = {
            key: sum([terms.weight for terms in rivals]) for key, rivals in self._rivals.items()
        }
        self._held = [bottleneck for bottleneck, is_so in is_held.items() if is_so]
        for bottleneck in self._held:
            bottleneck.allocator.held_rate = totals[bottleneck.id]
        return totals

    def _lend(self, claims: dict[Portion, Claim], rates: dict[int, float]) -> None:
        """Give the others what slack portions leave. Those stay free to take it back."""
        slack = {portion: claim for portion, claim in claims.items() if portion.is_slack()}
        if 0 < len(slack) < len(claims):
            uses = [
                Claim(claim.terms, claim.host, claim.bottleneck_id, claim.flows, portion.sent_rate)
                for portion, claim in slack.items()
            ]
            others = [claim for portion, claim in claims.items() if portion not in slack]
            allocate(uses + others, rates, self._uplink.terms.cap)

    def _order(self, portion: Portion, claim: Claim, total_rate: float) -> None:
        flow_rate = portion.ordered_rate = portion.flow_rate(claim.rate)
        if claim.is_held:
            part, cap = _HELD_ROOM * flow_rate / total_rate, flow_rate
        else:
            headroom = min(portion.account.headroom(), self._uplink.headroom())
            part, cap = flow_rate / total_rate, flow_rate * headroom
        self._board.apportion(portion.id, claim.bottleneck_id, part, cap)

    def _offer(self, portion: Portion) -> None:
        """To flows that do not want more yet: about what one would get if it did."""
        account, uplink, bottleneck = portion.account, self._uplink, portion.bottleneck
        terms = account.terms
        flows = account.hungry_flows + 1
        of_uplink = max(uplink.terms.cap / (uplink.hungry_flows + 1), terms.guarantee / flows)
        cap = min(terms.cap / flows, of_uplink)
        if not (bottleneck and bottleneck.rate):
            self._board.apportion(portion.id, 0, 0, cap)
            return
        siblings = rivals[terms] if (rivals := self._rivals.get(bottleneck.id)) else 0
        weights = self._rival_weights.get(bottleneck.id, 0) + (0 if siblings else terms.weight)
        part = max(terms.weight / weights, terms.guarantee / bottleneck.rate) / (siblings + 1)
        portion.ordered_rate = min(min(part, 1) * bottleneck.rate, cap)
        self._board.apportion(portion.id, bottleneck.id, part, cap)
