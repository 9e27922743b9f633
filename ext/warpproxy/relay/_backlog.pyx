"""Bounds the bytes that we have acknowledged and not yet sent, by the rate at which they leave.

They wait in three places: the source's receive buffer, our pipe, and the sink's send queue. The
last two may hold what the sink sends in BACKLOG_TIME_US, and the first twice that.
"""

from libc.stdint cimport int64_t, uint64_t

cimport warpproxy.relay.linux as linux
from warpproxy.relay._legs cimport set_option, unsent_bytes
from warpproxy.relay.linux cimport IPPROTO_TCP, SOL_SOCKET
from warpproxy.relay.model cimport (
    MIN_UNSENT_BYTES, WINDOW_FREE, WINDOW_GROWING, WINDOW_HELD, WINDOW_UNTOUCHED, Leg,
)


cdef enum:
    # The kernel asks for more at half the limit, which then still lasts for 25 ms.
    BACKLOG_TIME_US = 50000
    MEASURE_EVERY_US = 25000
    MAX_UNSENT_BYTES = 33554432
    # Autotuning sizes a window by what is read in one RTT. That suits a far sender, but for a near
    # one it measures our bursts, and ends up with seconds of data.
    NEAR_RTT_US = 2000
    # From this size on, autotuning does no worse than we would.
    MAX_HELD_WINDOW_BYTES = 8388608
    NO_CLAMP = 1073741824


cdef void fit_backlog(Leg *source, Leg *sink, int64_t now_us) noexcept nogil:
    """Call after bytes have been passed on."""
    cdef int64_t elapsed_us = now_us - source.measured_at_us
    if elapsed_us < MEASURE_EVERY_US:
        return
    if source.bytes_passed - source.measured_sent_bytes < MIN_UNSENT_BYTES // 4:
        return
    cdef uint64_t sent_bytes = source.bytes_passed - unsent_bytes(sink.fd)
    cdef int64_t needed = <int64_t>(sent_bytes - source.measured_sent_bytes)
    needed = needed * BACKLOG_TIME_US // elapsed_us
    source.measured_sent_bytes = sent_bytes
    source.measured_at_us = now_us

    # It rises at once and falls by steps, so that one stall or pause does not starve the sender.
    cdef int64_t limit = source.unsent_limit_bytes
    needed = max(needed, limit - limit // 8, <int64_t>MIN_UNSENT_BYTES)
    needed = min(needed, <int64_t>MAX_UNSENT_BYTES)
    if needed != limit:
        source.unsent_limit_bytes = needed
        set_option(sink.fd, IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, needed)

    # A source that is itself the bottleneck builds no backlog, and needs all the window it can get.
    if sink.was_full and needed < MAX_HELD_WINDOW_BYTES and is_near(source):
        bound_window(source)
    else:
        free_window(source)
    sink.was_full = not sink.writable


cdef void watch_window(Leg *source) noexcept nogil:
    """Call after a large read, which is when the kernel grows a receive buffer."""
    if source.window == WINDOW_UNTOUCHED and not is_near(source):
        source.window = WINDOW_FREE
    elif source.window == WINDOW_UNTOUCHED or source.window == WINDOW_GROWING:
        bound_window(source)


cdef void bound_window(Leg *source) noexcept nogil:
    """Autotuning lifts a clamp whenever it grows the buffer, so stop it once there is enough."""
    cdef int buffer_bytes = 0
    cdef linux.socklen_t length = sizeof(buffer_bytes)
    linux.getsockopt(source.fd, SOL_SOCKET, linux.SO_RCVBUF, &buffer_bytes, &length)
    cdef int window_bytes = 2 * source.unsent_limit_bytes
    cdef bint enough = buffer_bytes >= window_bytes
    if enough != (source.window == WINDOW_HELD):
        set_option(source.fd, SOL_SOCKET, linux.SO_BUF_LOCK, linux.RCVBUF_LOCK if enough else 0)
    set_option(source.fd, IPPROTO_TCP, linux.TCP_WINDOW_CLAMP, window_bytes)
    source.window = WINDOW_HELD if enough else WINDOW_GROWING


cdef void free_window(Leg *source) noexcept nogil:
    if source.window == WINDOW_HELD or source.window == WINDOW_GROWING:
        set_option(source.fd, SOL_SOCKET, linux.SO_BUF_LOCK, 0)
        set_option(source.fd, IPPROTO_TCP, linux.TCP_WINDOW_CLAMP, NO_CLAMP)
    source.window = WINDOW_FREE


cdef bint is_near(Leg *leg) noexcept nogil:
    cdef linux.tcp_info info
    cdef linux.socklen_t length = sizeof(info)
    if linux.getsockopt(leg.fd, IPPROTO_TCP, linux.TCP_INFO, &info, &length) < 0:
        return False
    return info.tcpi_min_rtt < NEAR_RTT_US
