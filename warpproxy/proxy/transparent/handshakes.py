"""Honest connect: a client's SYN is answered only once the server has answered ours.

    held -> TRYING_SYN -> TRYING_ANSWER -> TRYING_ACK -> DIALLING -> ADMITTING -> ANSWERING -> relay

Each state may also end in a direct connection.
The first three rehearse the client's side of the handshake against the host's rules, so that the
server hears nothing of a connection that we could not complete. Every state has a deadline.

Nothing is forged. Whatever goes wrong, the client's own SYN goes on to the server, so that a
refusal or an ICMP error reaches the client just as it would without us.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto

from warpproxy.capture import sockets
from warpproxy.capture.host_facts import hardware_address
from warpproxy.capture.injector import Injector, set_mark, signature
from warpproxy.capture.inspector import Inspector
from warpproxy.capture.marks import Kind
from warpproxy.capture.packet_log import Event, Logged
from warpproxy.capture.rules.gateway import CLIENT_ZONE
from warpproxy.capture.segments import Ends, Segment
from warpproxy.capture.session import Session
from warpproxy.config import Address
from warpproxy.proxy.transparent.bypass import Bypass, Fault
from warpproxy.proxy.transparent.flows import Flows
from warpproxy.proxy.transparent.history import History
from warpproxy.proxy.transparent.outcomes import Outcome
from warpproxy.proxy.transparent.survey import Survey
from warpproxy.runtime import Runtime

log = logging.getLogger(__name__)

#: For a step that stays on this host.
LOCAL_TIMEOUT_S = 0.3
#: Our SYN goes this many times within its deadline, so that one loss does not cost the capture.
SYN_TRIES = 3
#: Just past the life of the listener's half-open socket.
ANSWER_TIMEOUT_S = 16
#: Our dials to one service take at most one in so many of the ephemeral ports in a minute.
_PORT_SHARE = 16
_ACCEPTS_PER_TURN = 64


class _State(IntEnum):
    TRYING_SYN = auto()
    TRYING_ANSWER = auto()
    TRYING_ACK = auto()
    DIALLING = auto()
    ADMITTING = auto()
    ANSWERING = auto()


@dataclass(slots=True)
class _Handshake:
    held: Logged
    injector: Injector
    began_s: float
    state: _State = _State.TRYING_SYN
    entered_s: float = 0
    timer: asyncio.TimerHandle | None = None
    server: socket.socket | None = None
    server_ends: Ends | None = None
    our_syn: Segment | None = None
    tries_left: int = 0
    #: The server's SYN-ACK.
    greeting: Segment | None = None
    is_connected: bool = False
    our_answer: Segment | None = None
    patience_s: float = 0

    @property
    def admitted_kind(self) -> Kind:
        return Kind.ADMITTED_LOCAL if self.held.event is Event.OUTBOUND else Kind.ADMITTED_REMOTE


def _name_of(device: int) -> str:
    try:
        return socket.if_indextoname(device)
    except OSError:
        return ""


class Handshakes:
    """Every connection between its held SYN and the relay. All on the event loop."""

    def __init__(
        self,
        runtime: Runtime,
        session: Session,
        listeners: Mapping[int, socket.socket],
        survey: Survey,
        inspector: Inspector | None,
    ) -> None:
        self._runtime = runtime
        self._session = session
        self._listeners = listeners
        self._survey = survey
        self._inspector = inspector
        self._marks = runtime.table.marks
        self._signature = signature(self._marks.slot)
        self._loop = asyncio.get_running_loop()
        self._by_client: dict[Ends, _Handshake] = {}
        self._by_server: dict[Ends, _Handshake] = {}
        self._history = History()
        self._bypass = Bypass(session.injectors)
        self.flows = Flows(runtime, session, inspector if runtime.config.capture.sidecar else None)
        self.outcomes: Counter[Outcome] = Counter(dict.fromkeys(Outcome, 0))

    def __len__(self) -> int:
        return len(self._by_client)

    def begin(self, held: Logged) -> None:
        ends = held.segment.ends
        if ends in self._by_client:
            return
        if not self._runtime.relay.has_room(len(self)):
            self.let_pass(held, Outcome.NO_ROOM)
            return
        if held.event is Event.OUTBOUND and self._inspector:
            options = self._inspector.options(ends)
            if options and options.has_bound_port:
                self.let_pass(held, Outcome.BOUND_PORT)
                return
        handshake = _Handshake(held, self._session.injectors[ends.version], time.monotonic())
        self._by_client[ends] = handshake
        try:
            if self._history.is_proven(ends, handshake.began_s):
                self._dial(handshake)
            else:
                self._rehearse(handshake, _State.TRYING_SYN)
        except Exception:
            if ends in self._by_client:
                self._give_up(handshake, Outcome.NOT_CAPTURING)
            raise

    def observe(self, logged: Logged) -> None:
        """What the rules saw of a handshake under way, or of a flow."""
        event, segment = logged.event, logged.segment
        if event is Event.DIALLED:
            if handshake := self._by_server.get(segment.ends):
                handshake.our_syn = segment
        elif event is Event.GREETED:
            if handshake := self._by_server.get(segment.ends.reversed()):
                handshake.greeting = segment
                if handshake.is_connected and handshake.state is _State.DIALLING:
                    self._admit(handshake)
        elif event is Event.ANSWERED:
            if handshake := self._by_client.get(segment.ends.reversed()):
                self._answered(handshake, logged)
        elif event is Event.ASTRAY:
            if handshake := self._by_server.get(segment.ends):
                self._fail(handshake, Fault.SYN_ASTRAY)
            else:
                self._bypass.add(segment, Fault.SYN_ASTRAY)
        elif handshake := self._by_client.get(segment.ends):
            self._heard_client(handshake, event, segment)
        else:
            self.flows.observe(logged)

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
                dials = [each for each in self._by_server.values() if each.state is _State.DIALLING]
                if not dials:
                    raise
                self._give_up(dials[-1], Outcome.NO_ROOM)
                continue
            ends = Ends.between(peer, client.getsockname())
            handshake = self._by_client.get(ends)
            if handshake is None or handshake.state < _State.ADMITTING:
                client.close()
                continue
            assert handshake.server is not None
            assert handshake.server_ends is not None
            # It has the listener's options, which may be another handshake's by now.
            sockets.stand_in_for_server(client, handshake.held, handshake.greeting)
            sockets.insist_on_algorithm(client, self._runtime.congestion.kernel_name)
            self._remove(handshake)
            self.settle(handshake.held, Outcome.CAPTURED)
            self._history.captured(ends)
            if handshake.state is _State.ANSWERING:
                self._history.acknowledged(ends, time.monotonic() - handshake.entered_s)
            self.flows.adopt(
                handshake.held.event, client, ends, handshake.server, handshake.server_ends
            )

    def let_pass(self, held: Logged, outcome: Outcome) -> None:
        """Send a held SYN on to the server."""
        self.settle(held, outcome)
        injector = self._session.injectors[held.segment.ends.version]
        try:
            injector.send(held.segment, Kind.RELEASING, self._foreign_mark(held))
        except OSError:
            # Then the client's next try must not be held.
            injector.note(Kind.NOTE_AVOID_PORT, held.segment)

    def settle(self, held: Logged, outcome: Outcome) -> None:
        """Stop dropping the client's repeats of a SYN."""
        self.outcomes[outcome] += 1
        self._session.injectors[held.segment.ends.version].note(Kind.NOTE_SETTLED, held.segment)

    def drop_dials(self) -> None:
        """After a lapse of the lease, when their clients may have gone direct."""
        for handshake in list(self._by_client.values()):
            if handshake.state <= _State.DIALLING:
                self._give_up(handshake, Outcome.ABANDONED)

    def close(self) -> None:
        for handshake in list(self._by_client.values()):
            is_unanswered = handshake.state <= _State.DIALLING
            self._give_up(handshake, Outcome.NOT_CAPTURING if is_unanswered else Outcome.ABANDONED)

    def _foreign_mark(self, held: Logged) -> int:
        return held.mark & ~self._marks.mask

    def _rehearse(self, handshake: _Handshake, state: _State) -> None:
        syn, injector = handshake.held.segment, handshake.injector
        self._enter(handshake, state, LOCAL_TIMEOUT_S)
        try:
            if state is _State.TRYING_SYN:
                injector.send(syn.signed(self._signature), handshake.admitted_kind)
            else:
                injector.send_as_leg(syn.answer().signed(self._signature), Kind.CLIENT_LEG)
        except OSError as error:
            # The rule that ends a rehearsal drops it too, so only the log can tell the two apart.
            if error.errno != errno.EPERM:
                self._give_up(handshake, Outcome.of_error(error.errno))
            else:
                self._enter(handshake, state, 0)

    def _answered(self, handshake: _Handshake, answer: Logged) -> None:
        held = handshake.held
        is_astray = held.event is not Event.OUTBOUND and answer.out_device != held.in_device
        if answer.segment.urgent_pointer == self._signature:
            if handshake.state is not _State.TRYING_ANSWER:
                return
            if is_astray:
                self._fail(handshake, Fault.ANSWER_ASTRAY)
            elif self._rehearse_ack(held):
                self._enter(handshake, _State.TRYING_ACK, LOCAL_TIMEOUT_S)
            else:
                self._rehearsed(handshake)
        elif handshake.state is _State.ADMITTING:
            if is_astray:
                self._history.doubt(held.segment.ends)
            if held.event is Event.OUTBOUND:
                self._enter(handshake, _State.ANSWERING, LOCAL_TIMEOUT_S)
                return
            handshake.our_answer, handshake.tries_left = answer.segment, SYN_TRIES - 1
            is_near = _name_of(held.in_device) == self._runtime.config.capture.gateway
            handshake.patience_s = self._history.patience_s(held.segment.ends, is_near)
            self._enter(handshake, _State.ANSWERING, handshake.patience_s / SYN_TRIES)

    def _rehearse_ack(self, held: Logged) -> bool:
        """A gateway's input chain would not see the client's packets without us."""
        if held.event is not Event.ROUTED or not self._inspector:
            return False
        address = hardware_address(_name_of(held.in_device))
        if not address:
            return False
        kind = b"\x08\x00" if held.segment.ends.version == 4 else b"\x86\xdd"
        packet = held.segment.answer().acknowledgment().signed(self._signature).packet()
        frame = 2 * bytes.fromhex(address.replace(":", "")) + kind + packet
        return self._inspector.receive(frame, held.in_device)

    def _rehearsed(self, handshake: _Handshake) -> None:
        if self._session.lease.has_lapsed:
            self._give_up(handshake, Outcome.ABANDONED)
            return
        self._history.rehearsed(handshake.held.segment.ends, time.monotonic())
        self._forget_client_leg(handshake)
        self._dial(handshake)

    def _answer_again(self, handshake: _Handshake) -> None:
        answer = handshake.our_answer
        assert answer is not None
        if not handshake.tries_left:
            # It may believe itself connected, and wait for the server to speak.
            with contextlib.suppress(OSError):
                handshake.injector.send_as_leg(answer.reset(), Kind.CLIENT_LEG)
            self._fail(handshake, Fault.SILENT_CLIENT)
            return
        handshake.tries_left -= 1
        with contextlib.suppress(OSError):
            handshake.injector.send_as_leg(answer, Kind.CLIENT_LEG)
        if handshake.tries_left:
            self._set_timer(handshake, handshake.patience_s / SYN_TRIES)
        else:
            self._history.doubt(handshake.held.segment.ends)
            self._set_timer(handshake, handshake.entered_s + ANSWER_TIMEOUT_S - time.monotonic())

    def _dial(self, handshake: _Handshake) -> None:
        held, runtime = handshake.held, self._runtime
        ends = held.segment.ends
        mark = self._marks.of(Kind.SERVER_LEG) | self._foreign_mark(held)
        self._enter(handshake, _State.DIALLING, None)
        try:
            server = handshake.server = sockets.new_socket(ends.version, mark)
            runtime.relay.prepare(server)
            sockets.stand_in_for_client(server, held.segment)
            self._bind(server, handshake)
            # In a sidecar, whatever made the application ask for ECN holds for our leg too.
            if asks_for_ecn := held.event is Event.ROUTED and held.segment.asks_for_ecn:
                set_mark(server, self._marks.of(Kind.ASKING_ECN) | self._foreign_mark(held))
            self._connect(server, handshake)
            if asks_for_ecn:
                set_mark(server, mark)
            handshake.server_ends = Ends.between(server.getsockname(), ends.destination_address)
        except OSError as error:
            outcome = Outcome.of_error(error.errno)
            if outcome is Outcome.NO_ROOM:
                runtime.relay.count_failure(error, Address(*ends.destination_address))
            self._give_up(handshake, outcome)
            return
        self._by_server[handshake.server_ends] = handshake
        self._loop.add_writer(server.fileno(), self._dialled, handshake)
        handshake.tries_left = 1 if held.event is Event.INBOUND else SYN_TRIES
        self._wait_for_server(handshake)

    def _bind(self, server: socket.socket, handshake: _Handshake) -> None:
        ends, direction = handshake.held.segment.ends, handshake.held.event
        ephemeral = self._survey.facts.ephemeral_ports
        if direction is Event.ROUTED:
            server.bind(ends.source_address)
        elif direction is Event.INBOUND:
            sockets.bind_stand_in(server, ends, sockets.STAND_IN_PORTS)
        elif self._history.count_dial(ends, handshake.began_s) > len(ephemeral) // _PORT_SHARE and (
            spare := sockets.ports_beside(ephemeral)
        ):
            sockets.bind_stand_in(server, ends, spare)
        else:
            sockets.bind_ephemeral(server, ends)

    def _connect(self, server: socket.socket, handshake: _Handshake) -> None:
        ends = handshake.held.segment.ends
        code = server.connect_ex(ends.destination_address)
        if code == errno.EADDRNOTAVAIL and handshake.held.event is Event.ROUTED:
            # The client is done with its last connection from this port, so our leg can be too.
            handshake.injector.evict(ends.reversed())
            code = server.connect_ex(ends.destination_address)
        if code not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))

    def _wait_for_server(self, handshake: _Handshake) -> None:
        held = handshake.held
        timeout_s = LOCAL_TIMEOUT_S
        if held.event is not Event.INBOUND:
            least_s = self._runtime.config.capture.handshake_timeout_s
            timeout_s = self._history.dial_timeout_s(held.segment.ends, least_s)
        left_s = handshake.began_s + timeout_s - time.monotonic()
        self._set_timer(handshake, max(left_s, 0) / handshake.tries_left)

    def _dialled(self, handshake: _Handshake) -> None:
        server, ends = handshake.server, handshake.held.segment.ends
        assert server is not None
        if not sockets.was_established(server):
            code = server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            log.debug("dialling %s: %s", ends.destination_address, os.strerror(code))
            self._give_up(handshake, Outcome.of_error(code))
            return
        self._loop.remove_writer(server.fileno())
        handshake.is_connected = True
        self._history.connected(ends, time.monotonic() - handshake.entered_s)
        sockets.insist_on_algorithm(server, self._runtime.congestion.kernel_name)
        if handshake.greeting:
            self._admit(handshake)

    def _admit(self, handshake: _Handshake) -> None:
        held = handshake.held
        if self._session.lease.has_lapsed:
            self._give_up(handshake, Outcome.ABANDONED)
            return
        self._enter(handshake, _State.ADMITTING, LOCAL_TIMEOUT_S)
        try:
            # The listener answers before `send` returns, so this is for that SYN-ACK.
            listener = self._listeners[held.segment.ends.version]
            sockets.clamp_mss(listener, held.segment, handshake.greeting)
            sockets.stand_in_for_server(listener, held, handshake.greeting)
            handshake.injector.send(held.segment, handshake.admitted_kind)
        except OSError as error:
            if error.errno == errno.EPERM:
                self._fail(handshake, Fault.SYN_DROPPED)
            else:
                self._give_up(handshake, Outcome.NO_ROOM)

    def _enter(self, handshake: _Handshake, state: _State, timeout_s: float | None) -> None:
        handshake.state, handshake.entered_s = state, time.monotonic()
        if timeout_s is not None:
            self._set_timer(handshake, timeout_s)

    def _set_timer(self, handshake: _Handshake, after_s: float, *, is_final: bool = False) -> None:
        if handshake.timer:
            handshake.timer.cancel()
        # uvloop would take a delay of nothing for call_soon, and return another kind of handle.
        handshake.timer = self._loop.call_later(
            max(after_s, 0.001), self._timed_out, handshake, is_final
        )

    def _timed_out(self, handshake: _Handshake, is_final: bool) -> None:
        state, held = handshake.state, handshake.held
        if not is_final or self._session.packet_log.lag_s:
            # If the loop was held up, the answer may be waiting unread. Let it be read first.
            self._set_timer(handshake, 0.02, is_final=True)
        elif state is _State.TRYING_SYN:
            self._fail(handshake, Fault.SYN_DROPPED)
        elif state is _State.TRYING_ACK:
            self._fail(handshake, Fault.ACK_DROPPED)
        elif state is _State.DIALLING:
            self._dial_again(handshake)
        elif state is _State.ANSWERING and held.event is not Event.OUTBOUND:
            self._answer_again(handshake)
        elif state is _State.ANSWERING and sockets.has_waiting(
            self._listeners[held.segment.ends.version]
        ):
            self._set_timer(handshake, LOCAL_TIMEOUT_S)
        else:
            self._fail(handshake, Fault.ANSWER_DROPPED)

    def _dial_again(self, handshake: _Handshake) -> None:
        handshake.tries_left -= 1
        if handshake.is_connected:
            self._admit(handshake)  # The log has lost the server's SYN-ACK.
        elif not handshake.tries_left:
            self._fail(handshake, Fault.NO_ANSWER)
        else:
            if handshake.our_syn:
                with contextlib.suppress(OSError):
                    foreign_mark = self._foreign_mark(handshake.held)
                    handshake.injector.send(handshake.our_syn, Kind.RELEASING, foreign_mark)
            self._wait_for_server(handshake)

    def _heard_client(self, handshake: _Handshake, event: Event, segment: Segment) -> None:
        state, syn = handshake.state, handshake.held.segment
        if event is Event.REHEARSED and state is _State.TRYING_SYN:
            self._rehearse(handshake, _State.TRYING_ANSWER)
        elif event is Event.REHEARSED and state is _State.TRYING_ACK:
            self._rehearsed(handshake)
        elif event is Event.CLASSED and handshake.server:
            sockets.set_traffic_class(handshake.server, syn.ends.version, segment.traffic_class)
        elif event is Event.REPEATED and state is _State.ANSWERING:
            if 0 < handshake.patience_s <= time.monotonic() - handshake.entered_s:
                self._fail(handshake, Fault.UNHEARD)
        elif event is Event.RESET and segment.sequence == (syn.sequence + 1) % (1 << 32):
            if state >= _State.ADMITTING:
                # The reset itself ends our half-open socket, and its conntrack entry.
                self._remove(handshake)
                if handshake.server:
                    handshake.server.close()
                self.settle(handshake.held, Outcome.ABANDONED)
        elif (
            event is Event.RESET
            and state is _State.DIALLING
            and handshake.held.event is Event.ROUTED
        ):
            # It answers a SYN-ACK for a sequence number that is not the client's, and so is ours.
            self._fail(handshake, Fault.ASYMMETRIC)

    def _fail(self, handshake: _Handshake, fault: Fault) -> None:
        syn, direction = handshake.held.segment, handshake.held.event
        # Where our SYN may have missed a route or a NAT rule, a copy that we sent would miss it
        # too. The client's own resend takes the true path.
        is_path_in_doubt = fault.outcome is Outcome.OTHER_ROUTE or (
            direction is Event.ROUTED and fault is Fault.NO_ANSWER
        )
        is_hosts_fault = is_path_in_doubt or fault.outcome is Outcome.FIREWALLED
        self._history.doubt(syn.ends)
        self._bypass.add(syn, fault, whole_source=is_hosts_fault and self._history.failed(syn.ends))
        self._give_up(handshake, fault.outcome, releasing=not is_path_in_doubt)

    def _give_up(self, handshake: _Handshake, outcome: Outcome, *, releasing: bool = True) -> None:
        held = handshake.held
        self._remove(handshake)
        if handshake.server:
            handshake.server.close()
        if handshake.server_ends:
            self._session.conntrack.forget(handshake.server_ends)
        if handshake.state >= _State.ADMITTING:
            with contextlib.suppress(OSError):
                handshake.injector.send(held.segment.reset(), handshake.admitted_kind)
        if handshake.state is not _State.DIALLING:
            self._forget_client_leg(handshake)
        if releasing and outcome is not Outcome.ABANDONED:
            self.let_pass(held, outcome)
        else:
            self.settle(held, outcome)

    def _forget_client_leg(self, handshake: _Handshake) -> None:
        held = handshake.held
        zone = CLIENT_ZONE if held.event is Event.ROUTED else 0
        self._session.conntrack.forget(held.segment.ends, zone)

    def _remove(self, handshake: _Handshake) -> None:
        if handshake.timer:
            handshake.timer.cancel()
        if handshake.server and handshake.server_ends:
            if not handshake.is_connected:
                self._loop.remove_writer(handshake.server.fileno())
            self._by_server.pop(handshake.server_ends, None)
        del self._by_client[handshake.held.segment.ends]
