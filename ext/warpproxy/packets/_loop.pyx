"""The packet thread: reads NFQUEUE and NFLOG in batches, runs the stages, and sends verdicts."""

cimport cython
from cpython.object cimport PyObject
from libc.errno cimport ENOENT
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec
from posix.uio cimport iovec

cimport warpproxy.packets.linux as linux
from warpproxy.packets._kernel cimport HEADER_BYTES, KernelOutput
from warpproxy.packets._stage cimport QUEUE, SAMPLE, Arrival, Stage, Ticket
from warpproxy.packets.linux cimport NLA_ALIGN, mmsghdr, nlattr, nlmsgerr, nlmsghdr, pollfd
from warpproxy.packets.wire cimport NS_PER_MS, NS_PER_S, NS_PER_US, load16, load32


cpdef enum:
    # A stage's queue and its log group have one number. Its low bits are the stage's place here.
    MAX_STAGES = 8

cdef enum:
    BATCH = 64
    # A copied packet and its attributes.
    MESSAGE_BYTES = 10240
    HEARTBEAT_MS = 100
    # Waking costs more than a packet does. While a patient stage's packets come this closely, the
    # loop lets a few gather before it reads again, as a network card does with its interrupts.
    BUSY_GAP_US = 50
    GATHER_US = 100


cdef int64_t clock_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * <int64_t>NS_PER_S + now.tv_nsec


@cython.final
cdef class Loop:
    cdef KernelOutput _output
    cdef list _owned_stages
    cdef PyObject *_stages[MAX_STAGES]
    # The netlink socket and the stop event.
    cdef pollfd _watched[2]
    cdef mmsghdr _messages[BATCH]
    cdef iovec _vectors[BATCH]
    cdef uint32_t _buffers[BATCH][MESSAGE_BYTES >> 2]
    cdef int64_t _received_ns
    cdef int _patient_count
    cdef bint _is_gathering
    # When the loop last came round.
    cdef readonly int64_t heartbeat_ns

    def __cinit__(self, KernelOutput output not None, dict stages, int stop_event):
        """`stages` are by their queue's number. The loop ends when `stop_event` can be read."""
        cdef Stage stage
        self._output = output
        self._watched[0] = pollfd(output.netlink, linux.POLLIN, 0)
        self._watched[1] = pollfd(stop_event, linux.POLLIN, 0)
        self._owned_stages = list(stages.values())
        for number, stage in stages.items():
            self._stages[<uint16_t>number % MAX_STAGES] = <PyObject *>stage
        for index in range(<int>BATCH):
            self._vectors[index] = iovec(&self._buffers[index][0], MESSAGE_BYTES)
            self._messages[index].msg_hdr.msg_iov = &self._vectors[index]
            self._messages[index].msg_hdr.msg_iovlen = 1
        self.heartbeat_ns = clock_ns()

    def run(self):
        cdef int index
        with nogil:
            linux.prctl(linux.PR_SET_NAME, <unsigned long><char *>b"warp-packets")
            while self._wait(self._run_timers()):
                if self._watched[0].revents:
                    self._receive()
            for index in range(MAX_STAGES):
                if self._stages[index] != NULL:
                    (<Stage>self._stages[index]).lock()
                    (<Stage>self._stages[index]).on_stop(clock_ns())
                    (<Stage>self._stages[index]).unlock()
            self._output.flush()

    cdef int64_t _run_timers(self) noexcept nogil:
        cdef int64_t now_ns = clock_ns(), due_ns = now_ns + HEARTBEAT_MS * NS_PER_MS
        cdef int index
        self.heartbeat_ns = now_ns
        for index in range(MAX_STAGES):
            if self._stages[index] != NULL:
                (<Stage>self._stages[index]).lock()
                due_ns = min(due_ns, (<Stage>self._stages[index]).on_time(now_ns))
                (<Stage>self._stages[index]).unlock()
        self._output.flush()
        return due_ns

    cdef bint _wait(self, int64_t until_ns) noexcept nogil:
        """Returns false when told to stop."""
        cdef timespec timeout = timespec(0, GATHER_US * NS_PER_US)
        if self._is_gathering:
            self._is_gathering = False
            nanosleep(&timeout, NULL)
        timeout.tv_nsec = max(until_ns - clock_ns(), 0)
        linux.ppoll(self._watched, 2, &timeout, NULL)
        return self._watched[1].revents == 0

    cdef void _receive(self) noexcept nogil:
        cdef int index, count = linux.recvmmsg(
            self._output.netlink, self._messages, BATCH, linux.MSG_DONTWAIT, NULL
        )
        cdef int64_t now_ns = clock_ns()
        cdef const uint8_t *at
        cdef uint32_t left_bytes, size_bytes
        cdef int64_t busy_count = (now_ns - self._received_ns) // (BUSY_GAP_US * NS_PER_US)
        self._received_ns, self._patient_count = now_ns, 0
        for index in range(count):
            at, left_bytes = <const uint8_t *>self._buffers[index], self._messages[index].msg_len
            while left_bytes >= HEADER_BYTES:
                size_bytes = (<const nlmsghdr *>at).nlmsg_len
                if not HEADER_BYTES <= size_bytes <= left_bytes:
                    break
                self._dispatch(now_ns, at, size_bytes)
                size_bytes = min(NLA_ALIGN(size_bytes), left_bytes)
                at += size_bytes
                left_bytes -= size_bytes
        self._is_gathering = self._patient_count > busy_count and count < BATCH

    cdef void _dispatch(self, int64_t now_ns, const uint8_t *message, uint32_t size) noexcept nogil:
        cdef Ticket ticket = Ticket(0, load16(message + HEADER_BYTES - 2))
        cdef Arrival arrival = Arrival(QUEUE, ticket, NULL, 0, 0)
        cdef uint16_t kind = (<const nlmsghdr *>message).nlmsg_type
        cdef uint16_t payload_kind = linux.NFQA_PAYLOAD, interface_kind = linux.NFQA_IFINDEX_INDEV
        if kind == linux.NFNL_SUBSYS_ULOG << 8 | linux.NFULNL_MSG_PACKET:
            arrival.source, payload_kind = SAMPLE, linux.NFULA_PAYLOAD
            interface_kind = linux.NFULA_IFINDEX_INDEV
        elif kind == linux.NLMSG_ERROR:
            self._count_refusal(message + sizeof(nlmsghdr), size - sizeof(nlmsghdr))
            return
        elif kind != linux.NFNL_SUBSYS_QUEUE << 8 | linux.NFQNL_MSG_PACKET:
            return
        cdef uint32_t at = HEADER_BYTES
        cdef const nlattr *attribute
        while at + sizeof(nlattr) <= size:
            attribute = <const nlattr *>(message + at)
            if not sizeof(nlattr) <= attribute.nla_len <= size - at:
                break
            if attribute.nla_type == payload_kind:
                arrival.data = message + at + sizeof(nlattr)
                arrival.copied_bytes = attribute.nla_len - sizeof(nlattr)
            elif attribute.nla_len < sizeof(nlattr) + sizeof(uint32_t):
                pass  # too short for a number
            elif attribute.nla_type == interface_kind:
                arrival.interface = load32(message + at + sizeof(nlattr))
            elif attribute.nla_type == linux.NFQA_PACKET_HDR and arrival.source == QUEUE:
                arrival.ticket.id = load32(message + at + sizeof(nlattr))
            at += NLA_ALIGN(attribute.nla_len)
        self._hand_to_stage(now_ns, &arrival)

    cdef void _count_refusal(self, const uint8_t *refusal, uint32_t size_bytes) noexcept nogil:
        """The kernel sends back a verdict for a packet that it no longer has."""
        if size_bytes < sizeof(int) + HEADER_BYTES or (<const nlmsgerr *>refusal).error != -ENOENT:
            return
        cdef uint16_t queue = load16(refusal + sizeof(int) + HEADER_BYTES - 2)
        if self._stages[queue % MAX_STAGES] != NULL:
            (<Stage>self._stages[queue % MAX_STAGES]).count_flushed()

    cdef void _hand_to_stage(self, int64_t now_ns, const Arrival *arrival) noexcept nogil:
        cdef PyObject *stage = self._stages[arrival.ticket.queue % MAX_STAGES]
        if stage != NULL:
            self._patient_count += (<Stage>stage).is_patient
            (<Stage>stage).lock()
            (<Stage>stage).on_packet(now_ns, arrival)
            (<Stage>stage).unlock()
