"""The control thread outlives its faults, and shares its lock in small turns."""

import threading
import time
from collections import Counter
from contextlib import closing
from ipaddress import IPv4Address, IPv6Address, ip_network

import pytest

from support import wait_until
from support.reports import ORDINARY
from warpproxy.congestion import CongestionControl, PathLimit
from warpproxy.congestion.kernel import control as control_module

PEERS = 3000


class Source:
    """Stands in for TCP_INFO: the thread takes what a test has put in `waiting`."""

    def __init__(self):
        self.waiting = []

    def sample(self, descriptors, now_us):
        if not self.waiting:
            return []
        return [report and report._replace(time_us=now_us) for report in self.waiting.pop(0)]


class CountedLock:
    def __init__(self):
        self._lock = threading.Lock()
        self.turns = Counter()

    def __enter__(self):
        self._lock.acquire()
        self.turns[threading.current_thread().name] += 1

    def __exit__(self, *_):
        self._lock.release()


@pytest.fixture
def source(monkeypatch):
    source = Source()
    monkeypatch.setattr(control_module, "Sampler", lambda legs: source)
    return source


@pytest.fixture
def control(source):
    with closing(CongestionControl("auto", observe_only=True)) as control:
        control._lock = CountedLock()
        control.start(list)
        yield control


def test_an_exception_does_not_end_the_thread(source, control, monkeypatch, caplog):
    monkeypatch.setattr(control_module, "RESTART_AFTER_S", 0)
    source.waiting += [[ORDINARY._replace(peer=1), None], [ORDINARY._replace(peer=2)]]
    wait_until(lambda: [path.peer for path in control.paths()] == ["::2"])
    assert "the controller failed, and starts afresh" in caplog.text


def test_one_paths_exception_leaves_the_other_paths_their_models(source, control, caplog):
    source.waiting.append([ORDINARY._replace(peer=n, flow_id=n) for n in (1, 2)])
    wait_until(lambda: len(control.paths()) == 2)
    kept = next(path for path in control.paths() if path.peer == "::2")
    source.waiting.append([ORDINARY._replace(peer=1, flow_id=1, rtt_min_us=None)])
    wait_until(lambda: [path.peer for path in control.paths()] == ["::2"])
    assert control.paths()[0].delivered_bytes == kept.delivered_bytes > 0
    assert "the model of ::1 failed" in caplog.text
    source.waiting.append([ORDINARY._replace(peer=1, flow_id=1)])
    wait_until(lambda: len(control.paths()) == 2)


def test_a_step_of_the_wall_clock_is_followed(source, control, monkeypatch):
    source.waiting.append([ORDINARY])
    wait_until(control.paths)
    recorder = control.record(control.paths()[0].id)

    def offset_us(lead_s):
        monkeypatch.setattr(time, "time_ns", lambda: time.monotonic_ns() + lead_s * 10**9)
        source.waiting.append([ORDINARY])
        reports = []
        wait_until(lambda: reports.extend(recorder.drain()) or reports)
        return reports[0].wall_offset_us

    assert [offset_us(100), offset_us(107)] == pytest.approx([100e6, 107e6], abs=1e6)


def test_thousands_of_peers_and_limits_are_handled_in_small_turns(source, control):
    addresses = [IPv4Address("10.0.0.0") + number for number in range(PEERS)]
    peers = [int(IPv6Address(f"::ffff:{address}")) for address in addresses]
    source.waiting.append([ORDINARY._replace(peer=peer, flow_id=peer) for peer in peers])
    wait_until(lambda: len(control._engine.path_ids()) == PEERS, 60)
    assert control._lock.turns["warp-control"] >= PEERS / 256

    readings = Counter()

    class CountedLimit(PathLimit):
        def __getattribute__(self, name):
            readings[name] += 1
            return super().__getattribute__(name)

    limits = [CountedLimit(ip_network(address), 1e6) for address in addresses[:2000]]
    for call in (lambda: control.set_limits(limits), control.paths, control.bottlenecks):
        control._lock.turns.clear()
        call()
        assert control._lock.turns["MainThread"] >= PEERS / 32
    # Each limit is read once or twice, however many peers there are.
    assert 0 < max(readings.values()) <= 2 * len(limits)
