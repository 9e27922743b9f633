"""Honest connect: a client's SYN is answered only once the server has answered ours.

    held --dial--> DIALLING --connected--> ADMITTING --firewall passed--> ANSWERING --ACK--> relay
                      |                        |                             |
                      +------------------------+-----------------------------+--> direct

Nothing is forged. Whatever goes wrong, the client's own SYN goes on to the server, so that a
refusal or an ICMP error reaches the client just as it would without us.
"""

import asyncio
import errno
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from warpproxy.capture.marks import Kind
from warpproxy.capture.packet_log import Event
from warpproxy.capture.ruleset import AVOID_HOST_S, AVOID_PORT_S, CLIENT_ZONE
from warpproxy.capture.segments import Ends, Segment
from warpproxy.capture.session import Session
from warpproxy.config import Address
from warpproxy.proxy.transparent import sockets
from warpproxy.proxy.transparent.dscp import DscpFollower
from warpproxy.relay import Mode
from warpproxy.runtime import Runtime

log = logging.getLogger(__name__)

#: Long enough for a lost SYN to be resent, and over before the client's own resend at 3 s.
DIAL_TIMEOUT_S = 2.5
#: The admitted SYN only has to cross lo.
ADMIT_TIMEOUT_S = 0.5
#: Just past the life of the listener's half-open socket.
ANSWER_TIMEOUT_S = 16
_LOG_INTERVAL_S = 10
_ACCEPTS_PER_TURN = 64


class Outcome(StrEnum):
    """How a held SYN ended. All but the first and the last went direct."""

    CAPTURED = "captured"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"
    NO_ANSWER = "no_answer"
    ASYMMETRIC = "asymmetric"
    OTHER_ROUTE = "other_route"
    FIREWALLED = "firewalled"
    NO_ROOM = "no_room"
    NOT_CAPTURING = "not_capturing"
    ABANDONED = "abandoned"


#: The outcomes that would happen again, how widely to avoid them, and what to tell the operator.
_AVOIDING = {
    Outcome.NO_ANSWER: (Kind.NOTE_AVOID_PORT, "no answer to our SYN came back"),
    Outcome.ASYMMETRIC: (Kind.NOTE_AVOID_HOST, "its replies reach the client around this host"),
    Outcome.OTHER_ROUTE: (Kind.NOTE_AVOID_HOST, "our SYN is routed otherwise than the client's"),
    Outcome.FIREWALLED: (Kind.NOTE_AVOID_PORT, "the firewall drops our packets on lo"),
}
_AVOID_S = {Kind.NOTE_AVOID_PORT: AVOID_PORT_S, Kind.NOTE_AVOID_HOST: AVOID_HOST_S}


class _State(Enum):
    DIALLING = auto()
    ADMITTING = auto()
    ANSWERING = auto()


@dataclass(slots=True)
class _Handshake:
    syn: Segment
    direction: Event
    server: socket.socket
    server_ends: Ends
    timer: asyncio.TimerHandle | None = None
    state: _State = _State.DIALLING
    server_traffic_class: int = 0


class Handshakes:
    """Every connection between its held SYN and the relay. All on the event loop."""

    def __init__(
        self, runtime: Runtime, session: Session, listeners: Mapping[int, socket.socket]
    ) -> None:
        self._runtime = runtime
        self._session = session
        self._listeners = listeners
        self._loop = asyncio.get_running_loop()
        self._by_client: dict[Ends, _Handshake] = {}
        self._by_server: dict[Ends, _Handshake] = {}
        self._dscp = DscpFollower()
        self._quiet_until_s: dict[Outcome, float] = {}
        self.outcomes: Counter[Outcome] = Counter(dict.fromkeys(Outcome, 0))

    def __len__(self) -> int:
        return len(self._by_client)

    def begin(self, syn: Segment, direction: Event) -> None:
        if syn.ends in self._by_client:
            return
        runtime = self._runtime
        if not runtime.relay.has_room(len(self)):
            self.let_pass(syn, Outcome.NO_ROOM)
            return
        server = None
        try:
            server = sockets.new_socket(syn.ends.version, runtime.table.mark(Kind.SERVER_LEG))
            runtime.relay.prepare(server)
            sockets.stand_in_for_client(server, syn, direction)
            self._connect(server, syn.ends, direction)
            server_ends = Ends.between(server.getsockname(), syn.ends.destination_address)
        except OSError as error:
            if server:
                server.close()
            outcome = _outcome_of(error.errno)
            if outcome is Outcome.NO_ROOM:
                runtime.relay.count_failure(error, Address(*syn.ends.destination_address))
            self.let_pass(syn, outcome)
            return
        except Exception:
            if server:
                server.close()
            self.let_pass(syn, Outcome.NOT_CAPTURING)
            raise
        handshake = _Handshake(syn, direction, server, server_ends)
        self._by_client[syn.ends] = self._by_server[server_ends] = handshake
        self._loop.add_writer(server.fileno(), self._dialled, handshake)
        self._enter(handshake, _State.DIALLING, DIAL_TIMEOUT_S)

    def observe(self, event: Event, segment: Segment) -> None:
        """What the rules saw of a handshake under way."""
        if event is Event.CLASSED:
            if handshake := self._by_server.get(segment.ends.reversed()):
                handshake.server_traffic_class = segment.traffic_class
            elif handshake := self._by_client.get(segment.ends):
                version = segment.ends.version
                sockets.set_traffic_class(handshake.server, version, segment.traffic_class)
            else:
                self._dscp.follow(segment)
        elif event is Event.BLOCKED:
            self._session.injectors[segment.ends.version].evict(segment.ends)
        elif event is Event.ASTRAY:
            if handshake := self._by_server.get(segment.ends):
                self._give_up(handshake, Outcome.OTHER_ROUTE)
            else:
                self._avoid(segment, Outcome.OTHER_ROUTE)
        elif handshake := self._by_client.get(segment.ends):
            if event is Event.ARRIVED and handshake.state is _State.ADMITTING:
                self._enter(handshake, _State.ANSWERING, ANSWER_TIMEOUT_S)
            elif event is Event.RESET:
                self._client_reset(handshake, segment)

    def accept(self, version: int) -> None:
        """Raises OSError if there is no descriptor, even after giving up a dial for it."""
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                client, peer = self._listeners[version].accept()
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError:
                if not (dials := self._dials()):
                    raise
                self._give_up(dials[-1], Outcome.NO_ROOM)
                continue
            handshake = self._by_client.get(Ends.between(peer, client.getsockname()))
            if handshake is None or handshake.state is _State.DIALLING:
                client.close()
                continue
            if handshake.server_traffic_class:
                sockets.set_traffic_class(client, version, handshake.server_traffic_class)
            ends, server_ends = handshake.syn.ends, handshake.server_ends
            self._dscp.link(ends, handshake.server, server_ends)
            self._dscp.link(server_ends.reversed(), client, ends.reversed())
            self._remove(handshake)
            self.settle(handshake.syn, Outcome.CAPTURED)
            mode = Mode.GATEWAY if handshake.direction is Event.ROUTED else Mode.SIDECAR
            self._runtime.relay.adopt(client, handshake.server, mode)

    def let_pass(self, syn: Segment, outcome: Outcome) -> None:
        """Send a held SYN on to the server."""
        self.settle(syn, outcome)
        injector = self._session.injectors[syn.ends.version]
        try:
            injector.send(syn, Kind.RELEASING)
        except OSError:
            # Then the client's next try must not be held.
            injector.note(Kind.NOTE_AVOID_PORT, syn)

    def settle(self, syn: Segment, outcome: Outcome) -> None:
        """Stop dropping the client's repeats of a SYN."""
        self.outcomes[outcome] += 1
        self._session.injectors[syn.ends.version].note(Kind.NOTE_SETTLED, syn)

    def drop_dials(self) -> None:
        """After a lapse of the lease, when their clients may have gone direct."""
        for handshake in self._dials():
            self._give_up(handshake, Outcome.ABANDONED)

    def close(self) -> None:
        for handshake in list(self._by_client.values()):
            is_unanswered = handshake.state is _State.DIALLING
            self._give_up(handshake, Outcome.NOT_CAPTURING if is_unanswered else Outcome.ABANDONED)

    def _connect(self, server: socket.socket, ends: Ends, direction: Event) -> None:
        code = server.connect_ex(ends.destination_address)
        if code == errno.EADDRNOTAVAIL and direction is Event.ROUTED:
            # The client is done with its last connection from this port, so our leg can be too.
            self._session.injectors[ends.version].evict(ends.reversed())
            code = server.connect_ex(ends.destination_address)
        if code not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))

    def _dials(self) -> list[_Handshake]:
        return [each for each in self._by_client.values() if each.state is _State.DIALLING]

    def _enter(self, handshake: _Handshake, state: _State, timeout_s: float) -> None:
        if handshake.timer:
            handshake.timer.cancel()
        handshake.state = state
        handshake.timer = self._loop.call_later(timeout_s, self._timed_out, handshake)

    def _dialled(self, handshake: _Handshake) -> None:
        if self._session.lease.has_lapsed:
            self._give_up(handshake, Outcome.ABANDONED)
            return
        if not sockets.was_established(handshake.server):
            code = handshake.server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            log.debug("dialling %s: %s", handshake.syn.ends.destination_address, os.strerror(code))
            self._give_up(handshake, _outcome_of(code))
            return
        self._loop.remove_writer(handshake.server.fileno())
        self._enter(handshake, _State.ADMITTING, ADMIT_TIMEOUT_S)
        syn, is_local = handshake.syn, handshake.direction is Event.OUTBOUND
        try:
            # The listener answers before `send` returns, so this is for that SYN-ACK.
            sockets.clamp_mss(self._listeners[syn.ends.version], syn)
            kind = Kind.ADMITTED_LOCAL if is_local else Kind.ADMITTED_REMOTE
            self._session.injectors[syn.ends.version].send(syn, kind)
        except OSError as error:
            is_dropped = error.errno == errno.EPERM
            self._give_up(handshake, Outcome.FIREWALLED if is_dropped else Outcome.NO_ROOM)

    def _timed_out(self, handshake: _Handshake, *, is_final: bool = False) -> None:
        if not is_final or self._session.packet_log.lag_s:
            # If the loop was held up, the answer may be waiting unread. Let it be read first.
            handshake.timer = self._loop.call_later(
                0.02, lambda: self._timed_out(handshake, is_final=True)
            )
            return
        outcomes = {
            _State.DIALLING: Outcome.NO_ANSWER,
            _State.ADMITTING: Outcome.FIREWALLED,
            _State.ANSWERING: Outcome.ABANDONED,
        }
        if handshake.state is _State.ANSWERING:
            # Our SYN-ACK may be what cannot get through. Other clients are not affected.
            version = handshake.syn.ends.version
            self._session.injectors[version].note(Kind.NOTE_AVOID_CLIENT, handshake.syn)
        self._give_up(handshake, outcomes[handshake.state])

    def _client_reset(self, handshake: _Handshake, reset: Segment) -> None:
        if reset.sequence == (handshake.syn.sequence + 1) % (1 << 32):
            if handshake.state is not _State.DIALLING:
                # The reset itself ends our half-open socket, and its conntrack entry.
                self._remove(handshake)
                handshake.server.close()
                self.settle(handshake.syn, Outcome.ABANDONED)
        elif handshake.state is _State.DIALLING and handshake.direction is Event.ROUTED:
            # It answers a SYN-ACK for a sequence number that is not the client's, and so is ours.
            self._give_up(handshake, Outcome.ASYMMETRIC)

    def _give_up(self, handshake: _Handshake, outcome: Outcome) -> None:
        syn, is_routed = handshake.syn, handshake.direction is Event.ROUTED
        self._remove(handshake)
        handshake.server.close()
        conntrack = self._session.conntrack
        conntrack.forget(handshake.server_ends)
        if handshake.state is not _State.DIALLING:
            conntrack.forget(syn.ends, CLIENT_ZONE if is_routed else 0)
        if outcome in _AVOIDING:
            self._avoid(syn, outcome)
        # Where our SYN may have missed a route or a NAT rule, a copy that we sent would miss it
        # too. The client's own resend takes the true path.
        is_path_in_doubt = outcome is Outcome.OTHER_ROUTE or (
            is_routed and outcome is Outcome.NO_ANSWER
        )
        if is_path_in_doubt or outcome is Outcome.ABANDONED:
            self.settle(syn, outcome)
        else:
            self.let_pass(syn, outcome)

    def _avoid(self, syn: Segment, outcome: Outcome) -> None:
        note, cause = _AVOIDING[outcome]
        self._session.injectors[syn.ends.version].note(note, syn)
        now_s = time.monotonic()
        if now_s >= self._quiet_until_s.get(outcome, 0):
            self._quiet_until_s[outcome] = now_s + _LOG_INTERVAL_S
            server = Address(*syn.ends.destination_address)
            log.warning(
                "bypassing %s for %d s: %s; see `warpproxy doctor`",
                server if note is Kind.NOTE_AVOID_PORT else server.host,
                _AVOID_S[note],
                cause,
            )

    def _remove(self, handshake: _Handshake) -> None:
        if handshake.timer:
            handshake.timer.cancel()
        if handshake.state is _State.DIALLING:
            self._loop.remove_writer(handshake.server.fileno())
        del self._by_client[handshake.syn.ends]
        self._by_server.pop(handshake.server_ends, None)


def _outcome_of(code: int | None) -> Outcome:
    if code in (errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE):
        return Outcome.REFUSED
    if code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS):
        return Outcome.NO_ROOM
    if code in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
        return Outcome.NO_ROOM
    return Outcome.UNREACHABLE
