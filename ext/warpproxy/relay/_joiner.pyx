"""The thread that gives a connection its legs, when the kernel holds its first data for us."""

from libc.errno cimport errno
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

cimport warpproxy.capture.splice as splice
cimport warpproxy.relay.linux as linux
from warpproxy.relay._engine cimport Engine
from warpproxy.relay._repair cimport make_leg, open_blank
from warpproxy.relay._spliced cimport free_splice_slot
from warpproxy.relay.model cimport FLOW_LIMIT_REACHED, Splice, monotonic_us
from warpproxy.relay.stand_ins cimport VIRTIO_BYTES, Link, report_too_big, send_frame


cdef enum:
    FRAME_BYTES = 131072
    MOST_REPLAYING = 128
    IDLE_WAIT_MS = 1000
    SCAN_EVERY_US = 5000000
    # The kernel has long given up on it.
    UNCLAIMED_MS = 1000
    NICE = -10
    # From Linux 6.12, a short slice lets a thread take the core as soon as it wakes.
    SLICE_NS = 300000


# A flow that has its legs, and waits for the rest of its held packets.
cdef struct Replay:
    splice.flow *flow
    int fds[2]
    uint32_t packets


cdef class Joiner:
    cdef Engine _engine
    cdef Splice *_shared
    cdef int _mode, _stop_fd, _replay_count
    cdef long _is_stopping
    # Made while nothing waits, or -1.
    cdef int _blanks[2]
    cdef Replay _replays[<int>MOST_REPLAYING]
    cdef uint8_t _frame[<int>FRAME_BYTES]

    def __cinit__(self, Engine engine, int mode):
        self._engine, self._shared, self._mode = engine, &engine.shared.splice, mode
        self._blanks[0] = self._blanks[1] = -1
        self._stop_fd = linux.eventfd(0, linux.EFD_CLOEXEC)
        if self._stop_fd < 0:
            raise OSError(errno, "no descriptor is left")

    def __dealloc__(self):
        linux.close(self._stop_fd)

    def stop(self):
        linux.relaxed_store(&self._is_stopping, True)
        linux.eventfd_write(self._stop_fd, 1)

    def run(self):
        cdef linux.pollfd[2] watched
        cdef int64_t scan_at_us = 0
        cdef int side
        watched[0] = linux.pollfd(self._shared.packet_fd, linux.POLLIN, 0)
        watched[1] = linux.pollfd(self._stop_fd, linux.POLLIN, 0)
        with nogil:
            linux.prctl(linux.PR_SET_NAME, <unsigned long><char *>b"warp-join")
            # First bytes wait for this thread. It gets the priority only where that is allowed.
            linux.ask_for_slices(SLICE_NS)
            linux.nice(NICE)
            while not linux.relaxed_load(&self._is_stopping):
                if not self._serve_frame():
                    self._finish_all()
                    self._shared.settings.waiting_since_ms = 0
                    if monotonic_us() >= scan_at_us:
                        scan_at_us = monotonic_us() + SCAN_EVERY_US
                        self._free_unclaimed()
                    for side in range(2):
                        self._blanks[side] = self._take_blank(side)
                    linux.poll(watched, 2, IDLE_WAIT_MS)
            self._finish_all()
            for side in range(2):
                linux.close(self._blanks[side])

    cdef int _take_blank(self, int side) noexcept nogil:
        cdef int fd = self._blanks[side]
        self._blanks[side] = -1
        return fd if fd >= 0 else open_blank()

    cdef bint _serve_frame(self) noexcept nogil:
        """False if none waits."""
        cdef ssize_t length = linux.recv(self._shared.packet_fd, self._frame, FRAME_BYTES, 0)
        if length < <ssize_t>sizeof(Link):
            return False
        cdef splice.notice notice
        memcpy(&notice, self._frame + VIRTIO_BYTES, sizeof(notice))
        cdef splice.settings *settings = self._shared.settings
        if notice.leg_port != <uint8_t>settings.leg_port or notice.slot > settings.slot_mask:
            return True
        cdef splice.flow *flow = &self._shared.flows[notice.slot]
        if notice.mtu:
            report_too_big(self._shared, flow, notice.side & 1, notice.sequence, notice.mtu)
            return True
        if claim(flow):
            settings.waiting_since_ms = flow.asked_ms | 1
            self._open_legs(flow)
        if splice.REPLAYING <= splice.shared_load(&flow.state) <= splice.LEAVING:
            send_frame(self._shared, <Link *>self._frame, length)
            self._note_replayed(flow)
        return True

    cdef void _open_legs(self, splice.flow *flow) noexcept nogil:
        """If that fails, the held packets are lost, and their copies go direct."""
        if self._replay_count == MOST_REPLAYING:
            self._finish_all()
        cdef Replay *replay = &self._replays[self._replay_count]
        cdef int side, fd, error = 0
        replay.flow, replay.packets = flow, 0
        replay.fds[0] = replay.fds[1] = -1
        if not self._engine.has_room(self._replay_count):
            self._engine.count_refusal(FLOW_LIMIT_REACHED)
        elif flow.state == splice.JOINING:
            for side in range(2):
                fd = replay.fds[side] = self._take_blank(side)
                if fd < 0 or not make_leg(fd, self._shared, flow, side, &self._engine.settings):
                    error = errno
            if error:
                self._engine.count_refusal(error)
            elif splice.change_state(flow, splice.JOINING, splice.REPLAYING):
                self._replay_count += 1
                return
        self._give_up(replay, splice.GONE)

    cdef void _note_replayed(self, splice.flow *flow) noexcept nogil:
        cdef int index
        for index in range(self._replay_count):
            if self._replays[index].flow == flow:
                self._replays[index].packets += 1
                if self._replays[index].packets == splice.shared_load(&flow.held_packets):
                    self._finish(index)
                return

    cdef void _finish_all(self) noexcept nogil:
        while self._replay_count:
            self._finish(0)

    cdef void _finish(self, int index) noexcept nogil:
        cdef Replay replay = self._replays[index]
        self._replay_count -= 1
        self._replays[index] = self._replays[self._replay_count]
        splice.change_state(replay.flow, splice.REPLAYING, splice.JOINED)
        cdef int error = self._engine.take_legs(replay.fds, self._mode, replay.flow)
        if error:
            self._engine.count_refusal(error)
            self._give_up(&replay, splice.BROKEN)

    cdef void _give_up(self, Replay *replay, uint32_t state) noexcept nogil:
        splice.shared_swap(&replay.flow.state, state)
        cdef int side
        for side in range(2):
            if replay.fds[side] >= 0:
                linux.close(replay.fds[side])
        free_splice_slot(self._shared, replay.flow)

    cdef void _free_unclaimed(self) noexcept nogil:
        """Those of which no held packet has reached us."""
        cdef uint32_t slot, now_ms = <uint32_t>(monotonic_us() // 1000)
        cdef splice.flow *flow
        if self._shared.settings.used_slots <= linux.relaxed_load(&self._engine.shared.flows):
            return
        for slot in range(self._shared.settings.slot_mask + 1):
            flow = &self._shared.flows[slot]
            if flow.state != splice.FREE and <int>(now_ms - flow.asked_ms) > UNCLAIMED_MS:
                if claim(flow):
                    splice.shared_swap(&flow.state, splice.GONE)
                    free_splice_slot(self._shared, flow)


cdef bint claim(splice.flow *flow) noexcept nogil:
    """In a handover, two processes read the held packets."""
    if flow.is_owned or splice.shared_load(&flow.state) < splice.JOINING:
        return False
    if splice.shared_swap(&flow.is_owned, True):
        return False
    if splice.shared_load(&flow.state) >= splice.JOINING:
        return True
    flow.is_owned = False  # Its last owner has just freed it.
    return False
