"""Honest connect: a client's SYN is answered only once the server has answered ours.

    held -> TRYING_SYN -> TRYING_ANSWER -> TRYING_ACK -> DIALLING -> ADMITTING -> ANSWERING -> relay

The first three rehearse the client's side of the handshake against the host's rules, so that the
server hears nothing of a connection that we could not complete. Every state has a deadline.

Nothing is forged. Whatever goes wrong, the client's own SYN goes on to the server, so that a
refusal or an ICMP error reaches the client just as it would without us. Only a fault takes the GIL.
"""

cimport cython
from libc.errno cimport (
    EADDRINUSE, EADDRNOTAVAIL, EAGAIN, ECONNABORTED, ECONNREFUSED, ECONNRESET, EINPROGRESS, EMFILE,
    ENFILE, ENOBUFS, ENOMEM, EPERM, EPIPE, errno,
)
from libc.math cimport INFINITY
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, strncmp
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cimport warpproxy.proxy.transparent.headers as headers
cimport warpproxy.proxy.transparent.netfilter as netfilter
cimport warpproxy.proxy.transparent.pending as pending
cimport warpproxy.proxy.transparent.probes as probes
cimport warpproxy.proxy.transparent.sending as sending
cimport warpproxy.proxy.transparent.stand_in as stand_in
cimport warpproxy.proxy.transparent.system as system
cimport warpproxy.relay.linux as linux
from warpproxy.proxy.transparent.netfilter cimport INBOUND, OUTBOUND, ROUTED
from warpproxy.proxy.transparent.pending cimport (
    ADMITTING, ANSWERING, BY_CLIENT, BY_SERVER, DIALLING, TRYING_ACK, TRYING_ANSWER, TRYING_SYN,
)
from warpproxy.relay._legs cimport prepare_leg, set_congestion, take_error
from warpproxy.relay.linux cimport sockaddr, sockaddr_in6
from warpproxy.relay.model cimport FLOW_LIMIT_REACHED


cdef enum:
    SOCKET_FLAGS = linux.SOCK_NONBLOCK | linux.SOCK_CLOEXEC
    # Our SYN and our answer go this many times, so that one loss does not cost the capture.
    TRIES = 3
    # Just past the life of the listener's half-open socket.
    ANSWER_TIMEOUT_S = 16
    ACCEPTS_PER_TURN = 64
    # The relay's numbers.
    GATEWAY_MODE = 1
    SIDECAR_MODE = 2

# For a step that stays on this host.
cdef double LOCAL_TIMEOUT_S = 0.3
cdef double GRACE_S = 0.02


cdef double clock_s() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef Outcome outcome_of_error(int error) noexcept nogil:
    if error in (ECONNREFUSED, ECONNRESET, EPIPE):
        return REFUSED
    if error in (EMFILE, ENFILE, ENOMEM, ENOBUFS, EADDRINUSE, EADDRNOTAVAIL):
        return NO_ROOM
    return UNREACHABLE


cdef Outcome outcome_of_fault(Fault fault) noexcept nogil:
    if fault == SILENT_SERVER:
        return NO_ANSWER
    if fault == REPLY_AROUND:
        return ASYMMETRIC
    if fault == SYN_ASTRAY or fault == ANSWER_ASTRAY:
        return OTHER_ROUTE
    if fault == ANSWER_UNHEARD:
        return UNHEARD
    return ABANDONED if fault == SILENT_CLIENT else FIREWALLED


cdef bint has_waiting(int listener_fd) noexcept nogil:
    cdef linux.pollfd watched
    watched.fd, watched.events = listener_fd, system.POLLIN
    return linux.poll(&watched, 1, 0) > 0


@cython.final
cdef class Machine:
    """Every connection between its held SYN and the relay. For one thread at a time."""

    def __cinit__(
        self, Engine engine not None, listener, Wiring wiring, bytes lan not None, uint64_t secret
    ):
        self.engine, self.listener, self.wiring = engine, listener, wiring
        self.history = History(secret)
        self.pending = <Pending *>calloc(1, sizeof(Pending))
        if self.pending == NULL:
            raise MemoryError
        self.pending.secret = self.chance = secret
        self.terms.lease_until_s = self.due_s = INFINITY
        memcpy(self.lan, <char *>lan, min(len(lan), 15))
        self.raws[0].fd, self.raws[1].fd = wiring.raw_fds[0], wiring.raw_fds[1]
        self.last_admitted.version = 4

    def __dealloc__(self):
        free(self.pending)
        free(self.captures)

    cdef void begin(self, const Logged *held) noexcept nogil:
        cdef const Ends *ends = &held.segment.ends
        if pending.find(self.pending, BY_CLIENT, ends[0]) != NULL:
            return
        if self.pending.count == pending.CAPACITY or not self.engine.has_room(self.pending.count):
            self.count_failure(FLOW_LIMIT_REACHED, ends)
            self.let_pass(held, NO_ROOM)
            return
        if held.event == OUTBOUND and self.wiring.read_options_fd >= 0:
            if probes.has_bound_port(self.wiring.read_options_fd, ends):
                self.let_pass(held, BOUND_PORT)
                return
        cdef Handshake *handshake = pending.add(self.pending, held)
        handshake.began_s = clock_s()
        if self.history.is_proven(ends[0], handshake.began_s):
            self.dial(handshake)
        else:
            self.rehearse(handshake, TRYING_SYN)

    cdef bint observe(self, const Logged *logged) noexcept nogil:
        """What the rules saw. False if it is about a flow, and no handshake."""
        cdef const Segment *segment = &logged.segment
        cdef Handshake *handshake
        if logged.event == netfilter.DIALLED:
            handshake = pending.find(self.pending, BY_SERVER, segment.ends)
            if handshake != NULL and handshake.state == DIALLING:
                handshake.sent = segment[0]
        elif logged.event == netfilter.GREETED:
            handshake = pending.find(self.pending, BY_SERVER, headers.reverse(&segment.ends))
            if handshake != NULL:
                handshake.greeting = segment[0]
                if handshake.is_connected and handshake.state == DIALLING:
                    self.admit(handshake)
        elif logged.event == netfilter.ANSWERED:
            handshake = pending.find(self.pending, BY_CLIENT, headers.reverse(&segment.ends))
            if handshake != NULL:
                self.answered(handshake, logged)
        elif logged.event == netfilter.ASTRAY:
            handshake = pending.find(self.pending, BY_SERVER, segment.ends)
            if handshake != NULL:
                self.fail(handshake, SYN_ASTRAY)
            else:
                self.bypass(segment, SYN_ASTRAY, False)
        else:
            handshake = pending.find(self.pending, BY_CLIENT, segment.ends)
            if handshake == NULL:
                return logged.event != netfilter.CLASSED and logged.event < netfilter.ANSWERED
            self.heard_client(handshake, logged)
        return True

    cdef void rehearse(self, Handshake *handshake, State state) noexcept nogil:
        cdef const Logged *held = &handshake.held
        cdef Segment segment = held.segment
        cdef int error
        self.enter(handshake, state, LOCAL_TIMEOUT_S)
        if state == TRYING_SYN:
            segment = headers.with_signature(segment, self.wiring.signature)
            error = sending.send_routed(self.raw(held), segment, self.admitted_mark(held))
        else:
            segment = headers.made(
                headers.reverse(&segment.ends), headers.SYN | headers.ACK, 0,
                headers.sequence_after(&segment),
            )
            segment = headers.with_signature(segment, self.wiring.signature)
            error = sending.send_as_leg(self.raw(held), segment, self.wiring.marks.client_leg)
        # The rule that ends a rehearsal drops it too, so only the log can tell the two apart.
        if error == EPERM:
            self.set_timer(handshake, 0)
        elif error:
            self.give_up(handshake, outcome_of_error(error), True)

    cdef void heard_rehearsed_answer(self, Handshake *handshake) noexcept nogil:
        """A gateway's input chain would not see the client's packets without us."""
        cdef const Logged *held = &handshake.held
        cdef int program_fd = self.wiring.receive_frame_fd
        cdef Segment ack = headers.with_signature(
            headers.made(held.segment.ends, headers.ACK, headers.sequence_after(&held.segment), 1),
            self.wiring.signature,
        )
        if held.event == ROUTED and program_fd >= 0:
            if probes.arrive(program_fd, self.raw(held).fd, ack, held.in_device):
                self.enter(handshake, TRYING_ACK, LOCAL_TIMEOUT_S)
                return
        self.rehearsed(handshake)

    cdef void rehearsed(self, Handshake *handshake) noexcept nogil:
        if self.has_lapsed():
            self.give_up(handshake, ABANDONED, False)
            return
        self.history.rehearsed(handshake.held.segment.ends, clock_s())
        self.forget_client_leg(handshake)
        self.dial(handshake)

    cdef void dial(self, Handshake *handshake) noexcept nogil:
        cdef const Segment *syn = &handshake.held.segment
        cdef int family = linux.AF_INET if syn.ends.version == 4 else linux.AF_INET6
        self.enter(handshake, DIALLING, INFINITY)
        handshake.server_fd = linux.socket(family, linux.SOCK_STREAM | SOCKET_FLAGS, 0)
        cdef int error = errno if handshake.server_fd < 0 else 0
        if not error:
            error = prepare_leg(handshake.server_fd, &self.engine.settings)
            if error:
                self.terms.is_open = False
                self.give_up(handshake, NOT_CAPTURING, True)
                with gil:
                    self.listener.algorithm_refused(error)
                return
            error = self.connect(handshake) or self.watch_dial(handshake)
        if error:
            if outcome_of_error(error) == NO_ROOM:
                self.count_failure(error, &syn.ends)
            self.give_up(handshake, outcome_of_error(error), True)
            return
        handshake.tries_left = 1 if handshake.held.event == INBOUND else TRIES
        self.wait_for_server(handshake)

    cdef int bind(self, Handshake *handshake) noexcept nogil:
        cdef const Ends *ends = &handshake.held.segment.ends
        cdef int fd = handshake.server_fd
        if handshake.held.event == ROUTED:
            return stand_in.bind_source(fd, ends, ends.source_port)
        self.chance += 0x9E3779B97F4A7C15ULL
        if handshake.held.event == INBOUND:
            return stand_in.bind_among(fd, ends, self.wiring.stand_in_ports, self.chance)
        cdef int dials = self.history.count_dial(ends[0], handshake.began_s)
        if dials > self.terms.ephemeral_dials and self.terms.spare_ports.count:
            return stand_in.bind_among(fd, ends, self.terms.spare_ports, self.chance)
        return stand_in.bind_source(fd, ends, 0)

    cdef int connect(self, Handshake *handshake) noexcept nogil:
        """Returns an errno."""
        cdef const Logged *held = &handshake.held
        cdef const Marks *marks = &self.wiring.marks
        cdef int fd = handshake.server_fd
        # In a sidecar, whatever made the application ask for ECN holds for our leg too.
        cdef bint asks_for_ecn = held.event == ROUTED and headers.asks_for_ecn(&held.segment)
        cdef uint32_t foreign_mark = self.foreign_mark(held)
        cdef uint32_t mark = (marks.asking_ecn if asks_for_ecn else marks.server_leg) | foreign_mark
        cdef int error = stand_in.stand_in_for_client(fd, &held.segment, mark)
        error = error or self.bind(handshake)
        if error:
            return error
        cdef sockaddr_in6 target = headers.destination_of(&held.segment.ends)
        error = errno if linux.connect(fd, <sockaddr *>&target, sizeof(target)) < 0 else 0
        if error == EADDRNOTAVAIL and held.event == ROUTED:
            # The client is done with its last connection from this port, so our leg can be too.
            sending.send_eviction(
                self.raw(held),
                headers.made(headers.reverse(&held.segment.ends), headers.SYN, 0, 0),
                marks.evicting,
            )
            error = errno if linux.connect(fd, <sockaddr *>&target, sizeof(target)) < 0 else 0
        if asks_for_ecn:
            stand_in.set_int(fd, linux.SOL_SOCKET, linux.SO_MARK, marks.server_leg | foreign_mark)
        return 0 if error == EINPROGRESS else error

    cdef int watch_dial(self, Handshake *handshake) noexcept nogil:
        """Returns an errno."""
        cdef Ends ends = handshake.held.segment.ends
        cdef sockaddr_in6 source, target = headers.destination_of(&ends)
        cdef linux.socklen_t length = sizeof(source)
        if handshake.held.event != ROUTED:
            if system.getsockname(handshake.server_fd, <sockaddr *>&source, &length) < 0:
                return errno
            ends = headers.between(&source, &target)
        pending.file_under(self.pending, handshake, BY_SERVER, ends)
        cdef linux.epoll_event event
        event.events = linux.EPOLLOUT
        event.data.u64 = <uint64_t>handshake.serial << 32 | (handshake - &self.pending.slots[0])
        if linux.epoll_ctl(self.epoll_fd, linux.EPOLL_CTL_ADD, handshake.server_fd, &event) < 0:
            return ENOMEM
        return 0

    cdef void wait_for_server(self, Handshake *handshake) noexcept nogil:
        cdef double timeout_s = LOCAL_TIMEOUT_S
        if handshake.held.event != INBOUND:
            timeout_s = self.history.dial_timeout_s(
                handshake.held.segment.ends, self.terms.dial_timeout_s
            )
        cdef double left_s = handshake.began_s + timeout_s - clock_s()
        self.set_timer(handshake, left_s / handshake.tries_left)

    cdef void dial_again(self, Handshake *handshake) noexcept nogil:
        cdef const Logged *held = &handshake.held
        handshake.tries_left -= 1
        if handshake.is_connected:
            self.admit(handshake)  # The log has lost the server's SYN-ACK.
        elif not handshake.tries_left:
            self.fail(handshake, SILENT_SERVER)
        else:
            if handshake.sent.length:
                sending.send_routed(
                    self.raw(held), handshake.sent,
                    self.wiring.marks.releasing | self.foreign_mark(held),
                )
            self.wait_for_server(handshake)

    cdef void dialled(self, uint64_t tag) noexcept nogil:
        cdef Handshake *handshake = &self.pending.slots[<uint32_t>tag]
        if handshake.serial != tag >> 32 or handshake.state != DIALLING or handshake.is_connected:
            return
        cdef int fd = handshake.server_fd
        if not stand_in.was_established(fd):
            self.give_up(handshake, outcome_of_error(take_error(fd)), True)
            return
        linux.epoll_ctl(self.epoll_fd, linux.EPOLL_CTL_DEL, fd, NULL)
        handshake.is_connected = True
        self.history.connected(handshake.held.segment.ends, clock_s() - handshake.entered_s)
        self.insist_on_algorithm(fd)
        if handshake.greeting.length:
            self.admit(handshake)

    cdef void admit(self, Handshake *handshake) noexcept nogil:
        cdef const Logged *held = &handshake.held
        cdef int version = held.segment.ends.version
        if self.has_lapsed():
            self.give_up(handshake, ABANDONED, False)
            return
        self.enter(handshake, ADMITTING, LOCAL_TIMEOUT_S)
        self.admitted_count += 1
        self.last_admitted = held.segment.ends
        # The listener answers before the SYN's sending returns, so this is for that SYN-ACK.
        cdef int fd = self.wiring.listener_fds[version == 6]
        stand_in.clamp_mss(fd, &held.segment, &handshake.greeting)
        stand_in.stand_in_for_server(fd, version, &handshake.greeting, held.event == ROUTED)
        cdef int error = sending.send_routed(self.raw(held), held.segment, self.admitted_mark(held))
        if error == EPERM:
            self.fail(handshake, SYN_DROPPED)
        elif error:
            self.give_up(handshake, NO_ROOM, True)

    cdef void answered(self, Handshake *handshake, const Logged *answer) noexcept nogil:
        cdef const Logged *held = &handshake.held
        cdef bint is_astray = held.event != OUTBOUND and answer.out_device != held.in_device
        cdef system.ifreq interface
        cdef bint is_near = False
        if headers.signature_of(&answer.segment) == self.wiring.signature:
            if handshake.state == TRYING_ANSWER and is_astray:
                self.fail(handshake, ANSWER_ASTRAY)
            elif handshake.state == TRYING_ANSWER:
                self.heard_rehearsed_answer(handshake)
            return
        if handshake.state != ADMITTING:
            return
        if is_astray:
            self.history.doubt(held.segment.ends)
        # The client's round trip counts from the admission.
        handshake.state = ANSWERING
        if held.event == OUTBOUND:
            self.set_timer(handshake, LOCAL_TIMEOUT_S)
            return
        if self.lan[0] and probes.name_device(self.raw(held).fd, held.in_device, &interface):
            is_near = strncmp(interface.ifr_name, self.lan, sizeof(self.lan)) == 0
        handshake.sent, handshake.tries_left = answer.segment, TRIES - 1
        handshake.patience_s = self.history.patience_s(held.segment.ends, is_near)
        self.set_timer(handshake, handshake.patience_s / TRIES)

    cdef void answer_again(self, Handshake *handshake) noexcept nogil:
        cdef Raw *raw = self.raw(&handshake.held)
        cdef uint32_t mark = self.wiring.marks.client_leg
        if not handshake.tries_left:
            # It may believe itself connected, and wait for the server to speak.
            sending.send_as_leg(raw, headers.reset_after(&handshake.sent), mark)
            self.fail(handshake, SILENT_CLIENT)
            return
        handshake.tries_left -= 1
        sending.send_as_leg(raw, handshake.sent, mark)
        if handshake.tries_left:
            self.set_timer(handshake, handshake.patience_s / TRIES)
        else:
            self.history.doubt(handshake.held.segment.ends)
            self.set_timer(handshake, handshake.entered_s + ANSWER_TIMEOUT_S - clock_s())

    cdef void heard_client(self, Handshake *handshake, const Logged *logged) noexcept nogil:
        cdef const Segment *segment = &logged.segment
        cdef State state = handshake.state
        if logged.event == netfilter.REHEARSED and state == TRYING_SYN:
            self.rehearse(handshake, TRYING_ANSWER)
        elif logged.event == netfilter.REHEARSED and state == TRYING_ACK:
            self.rehearsed(handshake)
        elif logged.event == netfilter.CLASSED and handshake.server_fd >= 0:
            stand_in.set_traffic_class(
                handshake.server_fd, segment.ends.version, segment.traffic_class
            )
        elif logged.event == netfilter.REPEATED:
            if 0 < handshake.patience_s <= clock_s() - handshake.entered_s:
                self.fail(handshake, ANSWER_UNHEARD)
        elif logged.event != netfilter.CLIENT_RESET:
            return
        elif headers.sequence_of(segment) == headers.sequence_after(&handshake.held.segment):
            if state >= ADMITTING:
                # The reset itself ends our half-open socket, and its conntrack entry.
                self.close_dial(handshake)
                self.settle(&handshake.held, ABANDONED)
                self.drop(handshake)
        elif state == DIALLING and handshake.held.event == ROUTED:
            # It answers a SYN-ACK for a sequence number that is not the client's, and so is ours.
            self.fail(handshake, REPLY_AROUND)

    cdef bint accept(self, int family) noexcept nogil:
        """0 is IPv4. False if there is no descriptor, even after giving up a dial for it."""
        cdef int fd, listener_fd = self.wiring.listener_fds[family]
        cdef sockaddr_in6 peer, own
        cdef linux.socklen_t length
        cdef Handshake *handshake
        # An accept that finds nobody is costly.
        for _ in range(min(max(self.admitted_count, 1), <int>ACCEPTS_PER_TURN)):
            length = sizeof(peer)
            fd = linux.accept4(listener_fd, <sockaddr *>&peer, &length, SOCKET_FLAGS)
            if fd >= 0:
                handshake, length = NULL, sizeof(own)
                if system.getsockname(fd, <sockaddr *>&own, &length) == 0:
                    handshake = pending.find(self.pending, BY_CLIENT, headers.between(&peer, &own))
                if handshake != NULL and handshake.state >= ADMITTING:
                    self.finish(handshake, fd)
                else:
                    linux.close(fd)
            elif errno == EAGAIN:
                break
            elif errno != ECONNABORTED:
                fd = errno
                if not has_waiting(listener_fd):
                    break
                handshake = self.pending.newest
                while handshake != NULL and handshake.state != DIALLING:
                    handshake = handshake.older
                if handshake == NULL:
                    self.count_failure(fd, &self.last_admitted)
                    return False
                self.give_up(handshake, NO_ROOM, True)
        return True

    cdef void finish(self, Handshake *handshake, int client_fd) noexcept nogil:
        cdef const Logged *held = &handshake.held
        cdef const Ends *ends = &held.segment.ends
        cdef int server_fd = handshake.server_fd, idle_s = self.wiring.inner_keepalive_s
        cdef bint is_routed = held.event == ROUTED
        # It has the listener's options, which may be another handshake's by now.
        stand_in.stand_in_for_server(client_fd, ends.version, &handshake.greeting, is_routed)
        self.insist_on_algorithm(client_fd)
        if not is_routed and self.engine.settings.keepalive_idle_s > idle_s:
            stand_in.set_int(
                client_fd if held.event == OUTBOUND else server_fd,
                linux.IPPROTO_TCP, linux.TCP_KEEPIDLE, idle_s,
            )
        self.settle(held, CAPTURED)
        self.history.captured(ends[0], clock_s() - handshake.entered_s)
        self.record(handshake, client_fd)
        cdef sockaddr_in6 client = headers.to_sockaddr(ends.version, ends.source, ends.source_port)
        cdef sockaddr_in6 server = headers.destination_of(ends)
        cdef int error = self.engine.take_pair(
            client_fd, server_fd, GATEWAY_MODE if is_routed else SIDECAR_MODE, &client, &server
        )
        if error:
            self.count_failure(error, ends)
            linux.close(client_fd)
            linux.close(server_fd)
        self.drop(handshake)

    cdef void record(self, Handshake *handshake, int client_fd) noexcept nogil:
        """For the event loop, which collects them at each renewal."""
        cdef long room = 2 * self.capture_room + 256
        cdef Capture *capture
        if self.capture_count == self.capture_room:
            capture = <Capture *>realloc(self.captures, room * sizeof(Capture))
            if capture == NULL:
                return
            self.captures, self.capture_room = capture, room
        capture = &self.captures[self.capture_count]
        self.capture_count += 1
        capture.direction, capture.at_s = handshake.held.event, clock_s()
        capture.client_fd, capture.server_fd = client_fd, handshake.server_fd
        memcpy(capture.ends, handshake.ends, sizeof(capture.ends))

    cdef void run_timers(self, bint is_behind) noexcept nogil:
        cdef double now_s = clock_s()
        if now_s < self.due_s:
            return
        cdef Handshake *handshake = self.pending.newest
        cdef Handshake *older
        self.due_s = INFINITY
        while handshake != NULL:
            older = handshake.older
            if now_s < handshake.due_s:
                self.due_s = min(self.due_s, handshake.due_s)
            elif is_behind or not handshake.is_overdue:
                # If this thread was held up, the answer may be waiting unread.
                self.set_timer(handshake, GRACE_S)
                handshake.is_overdue = True
            else:
                self.timed_out(handshake)
            handshake = older

    cdef void timed_out(self, Handshake *handshake) noexcept nogil:
        cdef State state = handshake.state
        cdef int listener_fd = self.wiring.listener_fds[handshake.held.segment.ends.version == 6]
        if state == TRYING_SYN:
            self.fail(handshake, SYN_DROPPED)
        elif state == TRYING_ACK:
            self.fail(handshake, ACK_DROPPED)
        elif state == DIALLING:
            self.dial_again(handshake)
        elif state == ANSWERING and handshake.held.event != OUTBOUND:
            self.answer_again(handshake)
        elif state == ANSWERING and has_waiting(listener_fd):
            self.set_timer(handshake, LOCAL_TIMEOUT_S)
        else:
            self.fail(handshake, ANSWER_DROPPED)

    cdef void end_all(self, bint is_closing) noexcept nogil:
        """Unless closing, only the unanswered, whose clients may have gone direct in a lapse."""
        cdef Handshake *handshake = self.pending.newest
        cdef Handshake *older
        while handshake != NULL:
            older = handshake.older
            if handshake.state <= DIALLING:
                self.give_up(handshake, NOT_CAPTURING if is_closing else ABANDONED, True)
            elif is_closing:
                self.give_up(handshake, ABANDONED, False)
            handshake = older

    cdef void fail(self, Handshake *handshake, Fault fault) noexcept nogil:
        cdef const Segment *syn = &handshake.held.segment
        cdef Outcome outcome = outcome_of_fault(fault)
        # Where our SYN may have missed a route or a NAT rule, a copy that we sent would miss it
        # too. The client's own resend takes the true path.
        cdef bint is_path_in_doubt = outcome == OTHER_ROUTE or (
            handshake.held.event == ROUTED and fault == SILENT_SERVER
        )
        cdef bint is_hosts_fault = is_path_in_doubt or outcome == FIREWALLED
        self.history.doubt(syn.ends)
        self.bypass(syn, fault, is_hosts_fault and self.history.failed(syn.ends))
        self.give_up(handshake, outcome, not is_path_in_doubt)

    cdef void give_up(self, Handshake *handshake, Outcome outcome, bint releasing) noexcept nogil:
        cdef const Logged *held = &handshake.held
        self.close_dial(handshake)
        if handshake.ends[<int>BY_SERVER].version:
            netfilter.forget(self.wiring.conntrack_fd, &handshake.ends[<int>BY_SERVER], 0)
        if handshake.state >= ADMITTING:
            sending.send_routed(
                self.raw(held), headers.reset_after(&held.segment), self.admitted_mark(held)
            )
        if handshake.state != DIALLING:
            self.forget_client_leg(handshake)
        if releasing and outcome != ABANDONED:
            self.let_pass(held, outcome)
        else:
            self.settle(held, outcome)
        self.drop(handshake)

    cdef void let_pass(self, const Logged *held, Outcome outcome) noexcept nogil:
        """Send a held SYN on to the server."""
        cdef uint32_t mark = self.wiring.marks.releasing | self.foreign_mark(held)
        self.settle(held, outcome)
        if sending.send_routed(self.raw(held), held.segment, mark):
            # Then the client's next try must not be held.
            sending.send_note(self.raw(held), held.segment, self.wiring.marks.note_avoid_port)

    cdef void settle(self, const Logged *held, Outcome outcome) noexcept nogil:
        """Stop dropping the client's repeats of a SYN."""
        linux.relaxed_add(&self.outcomes[<int>outcome], 1)
        sending.send_note(self.raw(held), held.segment, self.wiring.marks.note_settled)

    cdef void drop(self, Handshake *handshake) noexcept nogil:
        self.admitted_count -= handshake.state >= ADMITTING
        pending.remove(self.pending, handshake)

    cdef void close_dial(self, Handshake *handshake) noexcept nogil:
        if handshake.server_fd >= 0:
            # Closing is not enough while a child that has yet to exec shares the socket.
            linux.epoll_ctl(self.epoll_fd, linux.EPOLL_CTL_DEL, handshake.server_fd, NULL)
            linux.close(handshake.server_fd)

    cdef void forget_client_leg(self, Handshake *handshake) noexcept nogil:
        cdef int zone = self.wiring.client_zone if handshake.held.event == ROUTED else 0
        netfilter.forget(self.wiring.conntrack_fd, &handshake.held.segment.ends, zone)

    cdef void enter(self, Handshake *handshake, State state, double timeout_s) noexcept nogil:
        handshake.state, handshake.entered_s = state, clock_s()
        self.set_timer(handshake, timeout_s)

    cdef void set_timer(self, Handshake *handshake, double after_s) noexcept nogil:
        handshake.due_s, handshake.is_overdue = clock_s() + after_s, False
        self.due_s = min(self.due_s, handshake.due_s)

    cdef bint has_lapsed(self) noexcept nogil:
        """If so, clients whose SYNs wait for us may have connected directly since."""
        return clock_s() > self.terms.lease_until_s

    cdef void insist_on_algorithm(self, int fd) noexcept nogil:
        if not stand_in.has_algorithm(fd, self.engine.settings.congestion):
            set_congestion(fd, &self.engine.settings)

    cdef void count_failure(self, int error, const Ends *ends) noexcept nogil:
        cdef sockaddr_in6 target = headers.destination_of(ends)
        self.engine.count_refusal(error, &target)

    cdef void bypass(self, const Segment *syn, Fault fault, bint is_wide) noexcept nogil:
        with gil:
            self.listener.failed((<const char *>syn.data)[:syn.length], <int>fault, is_wide)

    cdef Raw *raw(self, const Logged *held) noexcept nogil:
        return &self.raws[held.segment.ends.version == 6]

    cdef uint32_t admitted_mark(self, const Logged *held) noexcept nogil:
        if held.event == OUTBOUND:
            return self.wiring.marks.admitted_local
        return self.wiring.marks.admitted_remote

    cdef uint32_t foreign_mark(self, const Logged *held) noexcept nogil:
        return held.mark & ~self.wiring.mark_mask
