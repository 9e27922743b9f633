"""Moves one direction of a flow: read, write all of it, and only then read again.

Small messages are copied, which takes two system calls. A read that fills the small buffer turns
the direction over to splice(), and a small splice turns it back.
"""

from libc.errno cimport EAGAIN, EINTR, ENOMEM, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

cimport warpproxy.relay.linux as linux
from warpproxy.relay._backlog cimport make_room
from warpproxy.relay._legs cimport read_info
from warpproxy.relay._pipes cimport borrow_pipe, return_pipe
from warpproxy.relay._spliced cimport defers_fin
from warpproxy.relay.model cimport (
    COPY_BUFFER_BYTES, CUT, END_PASSED, ENDED, FLOWING, Flow, Leg, Worker,
)


cdef enum:
    SMALL_READ_BYTES = 16384
    SMALL_SPLICE_BYTES = 4096
    # One turn of a busy flow, after which the worker's other flows get theirs.
    TURN_BYTES = 1048576
    TURN_READS = 16
    # Lets a peer finish a large write and get to its read, but not write into the void for ever.
    MAX_DISCARDED_BYTES = 16777216
    SPLICE_FLAGS = linux.SPLICE_F_MOVE | linux.SPLICE_F_NONBLOCK


cdef bint pump(Worker *worker, Flow *flow, int side) noexcept nogil:
    """Move what can be moved from this side. True if its turn ended with more to do."""
    cdef Leg *source = &flow.legs[side]
    cdef Leg *sink = &flow.legs[1 - side]
    cdef uint64_t passed_before = source.bytes_passed
    cdef int reads = 0
    cdef bint more = False

    while sink.writable and not sink.broken:
        if source.held_bytes:
            write_held(worker, source, sink)
        elif source.stream != FLOWING or not source.readable:
            break
        elif reads == TURN_READS or source.bytes_passed - passed_before >= TURN_BYTES:
            more = True
            break
        elif make_room(worker, source, sink):
            reads += 1
            if not (source.bulk and splice_in(worker, source)):
                copy_through(worker, source, sink)

    if source.held_bytes:
        source.waited = True
    if source.bytes_passed != passed_before:
        worker.counters.bytes_from[side] += source.bytes_passed - passed_before
        flow.active_at_us = worker.now_us
    if sink.broken:
        drop_held(worker, source)
        if flow.discarded_bytes:
            discard(worker, flow, source)
    elif source.stream == ENDED:
        source.stream = END_PASSED
        if not defers_fin(flow, sink) and linux.shutdown(sink.fd, linux.SHUT_WR) < 0:
            break_leg(sink, 0)
    return more


cdef bint splice_in(Worker *worker, Leg *source) noexcept nogil:
    """Fill a pipe. False if this read has to be a copy."""
    if source.urgent_waiting or not worker.settings.splice:
        return False
    if not borrow_pipe(worker, &source.pipe):
        return False
    cdef size_t wanted = min(source.room_bytes, <uint32_t>TURN_BYTES)
    cdef ssize_t count = linux.splice(
        source.fd, NULL, source.pipe.write_fd, NULL, wanted, SPLICE_FLAGS
    )
    cdef int error = errno
    source.just_polled, source.read_in_round = False, worker.round
    if count > 0:
        note_read(source, count, SMALL_SPLICE_BYTES)
        source.held_bytes = count
        return True
    return_pipe(worker, &source.pipe, True)
    if count < 0 and error == EAGAIN and not source.broken:
        source.readable = False
        return True
    # At an urgent mark splice() reports an end or an error with data unread: let recv() decide.
    if count < 0 and error != EAGAIN and error != EINTR and error != ENOMEM:
        break_leg(source, error)
    source.bulk = False
    return False


cdef void copy_through(Worker *worker, Leg *source, Leg *sink) noexcept nogil:
    """Read once and write it on. What the sink does not take is held."""
    cdef ssize_t wanted = COPY_BUFFER_BYTES if source.bulk else SMALL_READ_BYTES
    wanted = min(wanted, <ssize_t>source.room_bytes)
    # A read stops short of an urgent byte, but one that starts on it would pass it as plain data.
    if not (source.just_polled or source.fin_waiting or look_again(source)):
        return
    cdef bint urgent = source.urgent_waiting and linux.sockatmark(source.fd) == 1
    if urgent:
        wanted = 1
    cdef ssize_t count = linux.recv(source.fd, worker.buffer, wanted, 0)
    source.just_polled, source.read_in_round = False, worker.round
    if count <= 0:
        note_empty_read(source, errno if count else 0)
        return

    note_read(source, count, SMALL_READ_BYTES)
    cdef int flags = 0
    if urgent:
        source.urgent_waiting = False
        flags = linux.MSG_OOB
    elif count < wanted and not (source.urgent_waiting or source.broken):
        if source.fin_waiting:
            flags = linux.MSG_MORE  # The FIN comes next, and can share the packet.
        else:
            source.readable = False

    cdef ssize_t sent = send_some(sink, worker.buffer, count, flags)
    source.bytes_passed += sent
    if sent == count or sink.broken:
        return
    source.copy = <char *>malloc(count - sent)
    if source.copy == NULL:
        break_leg(source, ENOMEM)
        source.stream = CUT
        return
    memcpy(source.copy, worker.buffer + sent, count - sent)
    source.copy_offset = 0
    source.held_bytes = count - sent
    source.held_is_urgent = urgent


cdef bint look_again(Leg *source) noexcept nogil:
    """Whether to read. An empty socket is not read: an urgent byte could arrive just before."""
    cdef linux.pollfd watched = linux.pollfd(source.fd, linux.POLLIN | linux.POLLPRI, 0)
    if linux.poll(&watched, 1, 0) < 0:
        return False
    source.urgent_waiting = watched.revents & linux.POLLPRI != 0
    source.readable = source.broken or watched.revents & ~linux.POLLPRI != 0
    return source.readable


cdef inline void note_read(Leg *source, ssize_t count, ssize_t bulk_bytes) noexcept nogil:
    source.bytes_read += count
    source.room_bytes -= count
    # A read that the room cut short says nothing about the sender.
    source.bulk = count >= bulk_bytes or (source.bulk and source.room_bytes == 0)


cdef void note_empty_read(Leg *source, int error) noexcept nogil:
    if error == EAGAIN and not source.broken:
        source.readable = source.urgent_waiting = False
    elif error == 0 and (not source.broken or read_up_to_fin(source)):
        source.stream = ENDED
    elif error != EINTR:
        break_leg(source, error)
        source.stream = CUT


cdef bint read_up_to_fin(Leg *leg) noexcept nogil:
    """Whether a broken leg's stream was complete.

    A socket reports its error once, perhaps to a write, and reads as ended from then on. But a
    FIN takes a sequence number, so the kernel has counted one byte more than we have read.
    """
    cdef linux.tcp_info info
    read_info(leg.fd, &info)
    return info.tcpi_bytes_received == leg.bytes_read + 1


cdef void write_held(Worker *worker, Leg *source, Leg *sink) noexcept nogil:
    cdef ssize_t count
    cdef int flags
    if source.copy != NULL:
        flags = linux.MSG_OOB if source.held_is_urgent else 0
        count = send_some(sink, source.copy + source.copy_offset, source.held_bytes, flags)
        source.copy_offset += count
    else:
        count = linux.splice(
            source.pipe.read_fd, NULL, sink.fd, NULL, source.held_bytes, SPLICE_FLAGS
        )
        if count <= 0:
            note_failed_write(sink, errno if count else EAGAIN)
            return
        worker.counters.bytes_spliced += count
    source.bytes_passed += count
    source.held_bytes -= count
    if source.held_bytes == 0:
        drop_held(worker, source)


cdef ssize_t send_some(Leg *sink, const char *data, size_t length, int flags) noexcept nogil:
    cdef ssize_t count = linux.send(sink.fd, data, length, flags | linux.MSG_NOSIGNAL)
    if count >= 0:
        return count
    note_failed_write(sink, errno)
    return 0


cdef void note_failed_write(Leg *sink, int error) noexcept nogil:
    if error == EAGAIN:
        sink.writable = False
    elif error != EINTR:
        break_leg(sink, error)


cdef void break_leg(Leg *leg, int error) noexcept nogil:
    leg.broken = leg.readable = True
    if not leg.error:
        leg.error = error


cdef void drop_held(Worker *worker, Leg *leg) noexcept nogil:
    if leg.pipe.read_fd >= 0:
        return_pipe(worker, &leg.pipe, leg.held_bytes == 0)
    free(leg.copy)
    leg.copy = NULL
    leg.held_bytes = 0
    leg.held_is_urgent = False


cdef void discard(Worker *worker, Flow *flow, Leg *source) noexcept nogil:
    """Read what has nowhere to go, or a peer that writes before it reads would never read."""
    cdef ssize_t count
    while source.readable and not source.broken and flow.discarded_bytes < MAX_DISCARDED_BYTES:
        count = linux.recv(source.fd, worker.buffer, COPY_BUFFER_BYTES, linux.MSG_TRUNC)
        if count > 0:
            flow.discarded_bytes += count
        elif count == 0 or errno == EAGAIN:
            source.readable = False
        elif errno != EINTR:
            break_leg(source, errno)
