"""The handshakes' thread: it reads the packet log, and holds its lock except while it waits.

The lock is never waited for with the GIL, since its holder may need that.
"""

import os

cimport cython
from libc.errno cimport ENOBUFS, errno
from libc.math cimport INFINITY, ceil
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy
from posix.resource cimport PRIO_PROCESS, getpriority, setpriority

cimport warpproxy.proxy.transparent.netfilter as netfilter
cimport warpproxy.proxy.transparent.system as system
cimport warpproxy.relay.linux as linux
from warpproxy.proxy.transparent._machine cimport (
    ABANDONED, NO_ROOM, NOT_CAPTURING, OUTCOMES, Capture, Machine, Terms, clock_s,
)
from warpproxy.proxy.transparent.headers cimport Ends, address_bytes
from warpproxy.proxy.transparent.netfilter cimport EventNames, Header, Logged


cdef enum:
    BATCH_EVENTS = 64
    BATCH_DATAGRAMS = 128
    DATAGRAM_WORDS = 256
    # Epoll's tags. A dial's is its serial number << 32 | its slot.
    OWN_TAG = 0x40000000
    LISTENER_TAG = 0x40000000   # and the next, for IPv6
    LOG_TAG = 0x40000002
    WAKE_TAG = 0x40000003
    SLICE_NS = 300000
    NICE_STEPS = 10
    KEEP_POLICY = 0x8

cdef double ACCEPT_PAUSE_S = 0.1


@cython.final
cdef class Loop:
    cdef Machine machine
    cdef linux.pthread_mutex_t mutex
    cdef linux.pthread_mutex_t gate
    cdef int wake_fd
    cdef bint is_stopping
    cdef readonly bint is_full
    # Since when packets have come faster than they are read, or 0.
    cdef double behind_since_s
    cdef double accept_again_s
    cdef EventNames events
    cdef system.mmsghdr messages[BATCH_DATAGRAMS]
    cdef system.iovec buffers[BATCH_DATAGRAMS]
    cdef uint32_t datagrams[BATCH_DATAGRAMS][DATAGRAM_WORDS]

    def __cinit__(self, Machine machine not None, event_names):
        self.machine = machine
        self.accept_again_s = INFINITY
        linux.pthread_mutex_init(&self.mutex, NULL)
        linux.pthread_mutex_init(&self.gate, NULL)
        cdef bytes name
        for name in event_names:
            if self.events.count == netfilter.MOST_EVENTS or len(name) >= netfilter.NAME_BYTES:
                raise ValueError(name)
            memcpy(self.events.names[self.events.count], <char *>name, len(name))
            self.events.count += 1
        cdef int index
        for index in range(BATCH_DATAGRAMS):
            self.buffers[index].iov_base = self.datagrams[index]
            self.buffers[index].iov_len = sizeof(self.datagrams[index])
            self.messages[index].msg_hdr.msg_iov = &self.buffers[index]
            self.messages[index].msg_hdr.msg_iovlen = 1
        machine.epoll_fd = linux.epoll_create1(linux.EPOLL_CLOEXEC)
        self.wake_fd = linux.eventfd(0, linux.EFD_CLOEXEC | linux.EFD_NONBLOCK)
        if (
            machine.epoll_fd < 0 or self.wake_fd < 0
            or self.watch(self.wake_fd, WAKE_TAG, linux.EPOLL_CTL_ADD)
            or self.watch(machine.wiring.log_fd, LOG_TAG, linux.EPOLL_CTL_ADD)
            or self.watch_listeners(linux.EPOLL_CTL_ADD)
        ):
            index = errno
            self.release()
            raise OSError(index, os.strerror(index))

    def run(self):
        with nogil:
            linux.prctl(linux.PR_SET_NAME, <unsigned long><char *>b"warp-connect")
            ask_to_run_first()
            self.lock()
            while not self.is_stopping:
                self.turn()
            self.unlock()

    def stop(self):
        with nogil:
            self.lock()
            self.is_stopping = True
            self.machine.end_all(True)
            self.unlock()
            linux.eventfd_write(self.wake_fd, 1)

    def release(self):
        linux.close(self.machine.epoll_fd)
        linux.close(self.wake_fd)
        self.machine.epoll_fd = self.wake_fd = -1

    def renew(self, Terms terms):
        cdef bint had_lapsed
        with nogil:
            self.lock()
            had_lapsed = self.machine.has_lapsed()
            if had_lapsed:
                # Dialling for a client that has since connected would reset its connection.
                self.machine.end_all(False)
                while self.read_log():
                    pass
                linux.eventfd_write(self.wake_fd, 1)
            self.machine.terms = terms
            self.unlock()
        return had_lapsed

    def end_all(self):
        with nogil:
            self.lock()
            self.read_log()
            self.machine.end_all(True)
            self.unlock()
            linux.eventfd_write(self.wake_fd, 1)

    def __enter__(self):
        with nogil:
            self.lock()

    def __exit__(self, *_error):
        self.unlock()

    def take_captures(self):
        cdef Capture *captures
        cdef Capture *capture
        cdef long count, index
        with nogil:
            self.lock()
            captures, count = self.machine.captures, self.machine.capture_count
            self.machine.captures = NULL
            self.machine.capture_count = self.machine.capture_room = 0
            self.unlock()
        cdef set reused = set()
        taken = []
        try:
            for index in range(count - 1, -1, -1):
                capture = &captures[index]
                if capture.client_fd not in reused and capture.server_fd not in reused:
                    taken.append((
                        capture.direction, capture.client_fd, unpacked(&capture.ends[0]),
                        capture.server_fd, unpacked(&capture.ends[1]), capture.at_s,
                    ))
                reused.add(capture.client_fd)
                reused.add(capture.server_fd)
        finally:
            free(captures)
        return taken[::-1]

    @property
    def held_count(self):
        return linux.relaxed_load(&self.machine.pending.count)

    @property
    def outcomes(self):
        return [linux.relaxed_load(&self.machine.outcomes[n]) for n in range(<int>OUTCOMES)]

    cdef void lock(self) noexcept nogil:
        # Mutexes are not fair. Whoever waits holds the gate, so the thread cannot cut in again.
        linux.pthread_mutex_lock(&self.gate)
        linux.pthread_mutex_lock(&self.mutex)
        linux.pthread_mutex_unlock(&self.gate)

    cdef void unlock(self) noexcept nogil:
        linux.pthread_mutex_unlock(&self.mutex)

    cdef int watch(self, int fd, uint64_t tag, int operation) noexcept nogil:
        cdef linux.epoll_event event
        event.events, event.data.u64 = linux.EPOLLIN, tag
        return linux.epoll_ctl(self.machine.epoll_fd, operation, fd, &event)

    cdef int watch_listeners(self, int operation) noexcept nogil:
        cdef int family, fd, result = 0
        for family in range(2):
            fd = self.machine.wiring.listener_fds[family]
            if fd >= 0:
                result |= self.watch(fd, LISTENER_TAG + family, operation)
        return result

    cdef void turn(self) noexcept nogil:
        cdef linux.epoll_event[BATCH_EVENTS] events
        cdef double wait_s = min(self.machine.due_s, self.accept_again_s) - clock_s()
        cdef int timeout_ms = -1 if wait_s == INFINITY else <int>ceil(max(wait_s, 0.0) * 1e3)
        cdef bint has_log = self.behind_since_s != 0
        cdef int epoll_fd = self.machine.epoll_fd
        self.unlock()
        cdef int count = linux.epoll_wait(
            epoll_fd, events, BATCH_EVENTS, 0 if has_log else timeout_ms
        )
        self.lock()
        if self.is_stopping:
            return
        cdef int index
        cdef uint64_t tag, wakes
        for index in range(count):
            has_log |= events[index].data.u64 == LOG_TAG
        if has_log:
            self.read_log()
        for index in range(count):
            tag = events[index].data.u64
            if not tag & OWN_TAG:
                self.machine.dialled(tag)
            elif tag == WAKE_TAG:
                linux.eventfd_read(self.wake_fd, &wakes)
            elif tag != LOG_TAG and not self.machine.accept(tag - LISTENER_TAG):
                self.watch_listeners(linux.EPOLL_CTL_DEL)
                self.accept_again_s = clock_s() + ACCEPT_PAUSE_S
        if self.accept_again_s != INFINITY and self.accept_again_s <= clock_s():
            self.watch_listeners(linux.EPOLL_CTL_ADD)
            self.accept_again_s = INFINITY
        self.machine.run_timers(self.behind_since_s != 0 or count == BATCH_EVENTS)
        if self.is_full and not self.behind_since_s:
            if self.machine.pending.count <= self.machine.terms.most_held // 2:
                self.is_full = False
                with gil:
                    self.machine.listener.has_room_again()

    cdef bint read_log(self) noexcept nogil:
        """Returns whether more may wait. A SYN lost to an overflow is as one lost on the wire."""
        cdef int count = system.recvmmsg(
            self.machine.wiring.log_fd, self.messages, BATCH_DATAGRAMS, system.MSG_DONTWAIT, NULL
        )
        cdef bint is_behind = count == BATCH_DATAGRAMS or (count < 0 and errno == ENOBUFS)
        self.behind_since_s = (self.behind_since_s or clock_s()) if is_behind else 0
        cdef int index
        cdef uint32_t at, length
        cdef const Header *header
        cdef Logged logged
        for index in range(count):
            at, length = 0, self.messages[index].msg_len
            while at + netfilter.HEADERS_BYTES <= length:
                header = <const Header *>(<uint8_t *>self.datagrams[index] + at)
                if not netfilter.HEADERS_BYTES <= header.length <= length - at:
                    break
                if netfilter.decode(&logged, header, &self.events):
                    self.handle(&logged)
                at += (header.length + 3) & ~3U
        return is_behind

    cdef void handle(self, const Logged *logged) noexcept nogil:
        cdef const Terms *terms = &self.machine.terms
        if logged.event > netfilter.INBOUND:
            if not self.machine.observe(logged):
                with gil:
                    self.machine.listener.saw_flow(
                        logged.event, (<const char *>logged.segment.data)[:logged.segment.length],
                        logged.mark, logged.in_device, logged.out_device,
                    )
        elif self.machine.has_lapsed():
            self.machine.settle(logged, ABANDONED)
        elif self.is_full or not terms.is_open:
            self.machine.let_pass(logged, NO_ROOM if self.is_full else NOT_CAPTURING)
        else:
            self.machine.begin(logged)
            if self.machine.pending.count >= terms.most_held:
                self.become_full(False)
            elif self.behind_since_s and clock_s() - self.behind_since_s > terms.most_delay_s:
                self.become_full(True)

    cdef void become_full(self, bint is_late) noexcept nogil:
        self.is_full = True
        with gil:
            self.machine.listener.became_full(is_late)


cdef void ask_to_run_first() noexcept nogil:
    """A handshake wakes this thread three times, and each could wait 3 ms for a busy core.

    The short slice takes Linux 6.12, and the priority CAP_SYS_NICE. Either may be refused.
    """
    cdef system.Scheduling wish = system.Scheduling(
        sizeof(system.Scheduling), 0, KEEP_POLICY, getpriority(PRIO_PROCESS, 0), 0, SLICE_NS, 0, 0
    )
    system.syscall(system.SYS_sched_setattr, 0, &wish, 0)
    setpriority(PRIO_PROCESS, 0, wish.nice - NICE_STEPS)


cdef tuple unpacked(const Ends *ends):
    cdef int size = address_bytes(ends)
    return (
        (<const char *>ends.source)[:size], ends.source_port,
        (<const char *>ends.destination)[:size], ends.destination_port,
    )
