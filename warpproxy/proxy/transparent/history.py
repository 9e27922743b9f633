"""What earlier handshakes say of the next: what to try first, how long to wait, what to bypass."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from warpproxy.capture.segments import Ends

#: For how long after a success the same client's use of a service needs no rehearsal.
PROOF_S = 60
#: A source that fails with this many servers in a row is bypassed whole.
STRIKES = 3
#: Under the time for which the rules hold a SYN.
LONGEST_DIAL_S = 3
#: What TIME_WAIT lasts, and so how long a dial may keep an ephemeral port from an application.
PORT_WINDOW_S = 60

_RTTS_PER_DIAL = 3
_RTTS_PER_ANSWER = 6
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 0.3, 2.5
_MOST_KEYS = 16384
_Value = TypeVar("_Value")


class _Recent(OrderedDict[Hashable, _Value], Generic[_Value]):
    def put(self, key: Hashable, value: _Value) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > _MOST_KEYS:
            self.popitem(last=False)


@dataclass(slots=True)
class _Window:
    began_s: float
    dials: int = 0


class History:
    def __init__(self) -> None:
        self._proven_until_s: _Recent[float] = _Recent()
        self._rtts_s: _Recent[float] = _Recent()
        self._client_rtts_s: _Recent[float] = _Recent()
        self._failed_with: _Recent[frozenset[bytes]] = _Recent()
        self._windows: _Recent[_Window] = _Recent()

    def is_proven(self, ends: Ends, now_s: float) -> bool:
        return now_s < self._proven_until_s.get(_use(ends), 0)

    def doubt(self, ends: Ends) -> None:
        self._proven_until_s.pop(_use(ends), None)

    def rehearsed(self, ends: Ends, now_s: float) -> None:
        self._proven_until_s.put(_use(ends), now_s + PROOF_S)

    def dial_timeout_s(self, ends: Ends, least_s: float) -> float:
        rtt_s = self._rtts_s.get(ends.destination, 0)
        return max(least_s, min(_RTTS_PER_DIAL * rtt_s, LONGEST_DIAL_S))

    def connected(self, ends: Ends, rtt_s: float) -> None:
        """`rtt_s` is from our first SYN, and so too long if that was lost."""
        self._rtts_s.put(
            ends.destination, min(rtt_s, 2 * self._rtts_s.get(ends.destination, rtt_s))
        )

    def acknowledged(self, ends: Ends, rtt_s: float) -> None:
        earlier_s = self._client_rtts_s.get(ends.source, 0)
        self._client_rtts_s.put(ends.source, max(rtt_s, earlier_s * 7 / 8))

    def patience_s(self, ends: Ends, is_near: bool) -> float:
        """A client that repeats its SYN this long after our answer does not hear it."""
        rtt_s = self._client_rtts_s.get(ends.source, 0 if is_near else _MOST_PATIENCE_S)
        return min(max(_RTTS_PER_ANSWER * rtt_s, _LEAST_PATIENCE_S), _MOST_PATIENCE_S)

    def captured(self, ends: Ends) -> None:
        self._failed_with.pop(ends.source, None)

    def failed(self, ends: Ends) -> bool:
        """Returns whether the fault seems to lie with the source, whatever the server."""
        servers = self._failed_with.get(ends.source, frozenset())
        if len(servers) < STRIKES:
            servers |= {ends.destination}
        self._failed_with.put(ends.source, servers)
        return len(servers) >= STRIKES

    def count_dial(self, ends: Ends, now_s: float) -> int:
        """How many dials to this service there have lately been."""
        window = self._windows.get(_use(ends))
        if window is None or now_s - window.began_s > PORT_WINDOW_S:
            self._windows.put(_use(ends), window := _Window(now_s))
        window.dials += 1
        return window.dials


def _use(ends: Ends) -> Hashable:
    return ends.source, ends.destination, ends.destination_port
