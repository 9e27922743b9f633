"""A small fluid model of downloads: senders, one queue, a delay that keeps order, and the law."""

import math
import random
from collections import deque
from dataclasses import dataclass, field

from warpproxy.congestion.sharing.maxmin import Terms
from warpproxy.downlink.download import Download
from warpproxy.downlink.law import Downlink

STEP_S = 0.002
SEGMENT_BYTES = 1448
EVEN = Terms()


@dataclass
class Link:
    mbps: float = 30
    buffer_s: float = 0.4
    jitter_s: float = 0
    loss: float = 0
    #: The capacity's logarithm wanders with this deviation.
    wander: float = 0
    #: A time, and a factor on the capacity from then on.
    step: tuple = (math.inf, 1)


@dataclass(eq=False)
class Sender:
    """CUBIC, or with `is_paced` something like BBR."""

    rtt_s: float = 0.03
    is_paced: bool = False
    is_carried: bool = True
    has_stamps: bool = True
    start_s: float = 0
    stop_s: float = math.inf
    most_mbps: float = math.inf
    host: int = 0
    terms: Terms = field(default_factory=lambda: EVEN)
    mbps: float = 0

    def __post_init__(self):
        self.cwnd, self.peak, self.cut_at_s = 10 * SEGMENT_BYTES, None, 0
        self.sent = self.acked = self.arrived = self.newest = self.reported = self.echo_s = 0
        self.edge = self.known_edge = 65536
        self.acks, self.way = deque(), deque()
        self.rates, self.round = deque([self.cwnd / self.rtt_s], 10), (self.start_s, 0, 0)
        self.download = self.timed = self.sample_s = self.handshake_s = None

    def hear(self, now_s):
        while self.acks and self.acks[0][0] <= now_s:
            _, newest, self.known_edge, self.echo_s, sent_s, has_lost = self.acks.popleft()
            size, rtt_s = newest - self.acked, now_s - sent_s
            is_limited = self.sent - self.acked >= self.cwnd * (0.9 if self.peak else 0.5)
            self.acked = newest
            if self.is_paced:
                began_s, acked, count = self.round
                if sent_s >= began_s:
                    self.rates.append((newest - acked) / (now_s - began_s))
                    self.round = now_s, newest, count + 1
                    if count > 3 and max(self.rates) < 1.25 * max(list(self.rates)[:-3]):
                        self.peak = self.cwnd
                self.cwnd = (2 if self.peak else 2.9) * max(
                    self.rates
                ) * self.handshake_s + 4 * SEGMENT_BYTES
            elif has_lost and sent_s > self.cut_at_s:
                self.peak, self.cut_at_s = self.cwnd, now_s
                self.cwnd = max(0.7 * self.cwnd, 2 * SEGMENT_BYTES)
            elif is_limited and self.peak:
                plateau_s = (0.75 * self.peak / SEGMENT_BYTES) ** (1 / 3)
                aim = self.peak + 0.4 * SEGMENT_BYTES * (now_s - self.cut_at_s - plateau_s) ** 3
                growth = min(max(aim - self.cwnd, SEGMENT_BYTES / 2), self.cwnd / 2)
                self.cwnd += growth * size / self.cwnd
            elif is_limited:
                self.cwnd += size
                if rtt_s > 1.5 * self.handshake_s + 0.016:
                    self.peak, self.cut_at_s = self.cwnd, now_s - 2

    def send(self):
        rate = self.most_mbps * 125e3
        if self.is_paced:
            count = self.round[2]
            gain = (1.25, 0.75, 1, 1, 1, 1, 1, 1)[count % 8] if self.peak else 2.9
            rate = min(rate, gain * max(self.rates))
        size = max(min(self.acked + self.cwnd, self.known_edge) - self.sent, 0)
        size = min(size, rate * STEP_S)
        self.sent += size
        return size

    def receive(self, now_s, is_steered):
        """As the splice's eBPF does."""
        while self.way and self.way[0][0] <= now_s:
            _, size, self.newest, echo_s, sent_s, has_lost = self.way.popleft()
            self.arrived += size
            if self.timed and (
                self.newest > self.timed[1] or (self.has_stamps and echo_s >= self.timed[0])
            ):
                self.sample_s, self.timed = now_s - self.timed[0], None
            window = self.download.window_bytes if self.download else 0
            window = window or (65536 + 2 * self.newest if is_steered else 1e9)
            edge = max(self.edge, self.newest + window)
            if not self.timed and (self.has_stamps or edge > self.edge):
                self.timed = now_s, self.edge
            self.edge = edge
            self.acks.append((now_s + self.rtt_s / 2, self.newest, edge, now_s, sent_s, has_lost))


def play(link, senders, seconds=15, *, from_s=4, seed=1, is_steered=True, watch=None):
    """Sets each sender's `mbps`. Returns the queue's 95th percentile in seconds."""
    draw, law = random.Random(seed), Downlink(0)
    queue, queued, level, late_s, delays_s = deque(), 0, 0, 0, []
    for step in range(int(seconds / STEP_S)):
        now_s = step * STEP_S
        level += -level * STEP_S + link.wander * draw.gauss(0, (2 * STEP_S) ** 0.5)
        rate = link.mbps * 125e3 * math.exp(level) * (link.step[1] if now_s > link.step[0] else 1)
        for each in draw.sample(senders, len(senders)):
            if not each.start_s <= now_s < each.stop_s:
                continue
            each.handshake_s = each.handshake_s or each.rtt_s + queued / rate + STEP_S
            each.hear(now_s)
            if size := each.send():
                room = link.buffer_s * link.mbps * 125e3 + rate * STEP_S - queued
                kept = max(min(size, room), 0)
                has_lost = kept < size or draw.random() < link.loss * size / SEGMENT_BYTES
                queue.append([each, kept, each.sent, each.echo_s, now_s, has_lost])
                queued += kept
        budget = rate * STEP_S
        late_s = max(late_s, now_s + draw.gauss(0, link.jitter_s))
        while queue and budget > 0:
            each, size, end, *rest = queue[0]
            part = min(size, budget)
            budget, queued, queue[0][1] = budget - part, queued - part, size - part
            each.way.append((late_s + each.rtt_s / 2, part, end - size + part, *rest))
            if now_s >= from_s:
                each.mbps += part / 125e3 / (seconds - from_s)
            if part == size:
                queue.popleft()
        for each in senders:
            each.receive(now_s, is_steered and each.is_carried)
        if is_steered and now_s >= law.due_s:
            _steer(law, now_s, senders)
            if watch:
                watch(now_s, law, queued / rate)
        if now_s >= from_s:
            delays_s.append(queued / rate)
    return sorted(delays_s)[int(0.95 * len(delays_s))]


def _steer(law, now_s, senders):
    busy = [s for s in senders if s.is_carried and s.arrived > 32768 and now_s < s.stop_s + 1]
    for each in busy:
        if not each.download:
            base_s = law.base_rtt_s(each.handshake_s)
            each.download = Download(each.terms, each.host, SEGMENT_BYTES, base_s)
            each.reported = each.arrived
        each.download.observe(now_s, each.arrived - each.reported, each.sample_s, has_paused=False)
        each.reported, each.sample_s = each.arrived, None
    law.steer(now_s, [each.download for each in busy])
