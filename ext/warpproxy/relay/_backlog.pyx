"""Bounds the bytes that we have acknowledged and not yet sent, by the rate at which they leave.

They wait in three places: the source's receive buffer, our pipe, and the sink's send queue. The
last two may hold what the sink sends in BACKLOG_TIME_US, and the first twice that.
"""

from libc.stdint cimport int64_t, uint64_t

cimport warpproxy.relay.linux as linux
from warpproxy.relay._legs cimport set_option, unsent_bytes
from warpproxy.relay.linux cimport IPPROTO_TCP, SOL_SOCKET
from warpproxy.relay.model cimport MIN_UNSENT_BYTES, WINDOW_FREE, WINDOW_HELD, Leg


cdef enum:
    # The kernel asks for more at half the limit, which then still lasts for 25 ms.
    BACKLOG_TIME_US = 50000
    MEASURE_EVERY_US = 25000
    MAX_UNSENT_BYTES = 33554432
    # Autotuning sizes a window by what is read in one RTT. That suits a far sender, but for a near
    # one it measures our bursts, and ends up with seconds of data.
    NEAR_RTT_US = 2000
    # Within the default net.core.rmem_max of older kernels, which counts half.
    MIN_HELD_BUFFER_BYTES = 393216
    # From this size on, autotuning does no worse than we would.
    MAX_HELD_BUFFER_BYTES = 4194304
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

    if source.window == WINDOW_HELD:
        hold_window(source, sink.was_full)
    sink.was_full = not sink.writable


cdef void start_backlog(Leg *source, Leg *sink) noexcept nogil:
    """Call after a direction's first large read, before the kernel grows the receive buffer."""
    # A young flow's server leg has no limit yet.
    set_option(sink.fd, IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, source.unsent_limit_bytes)
    source.window = WINDOW_FREE
    if is_near(source):
        hold_window(source, False)


cdef void hold_window(Leg *source, bint sink_is_bottleneck) noexcept nogil:
    """Size the receive buffer in place of autotuning, or leave it to autotuning for good."""
    cdef int wanted_bytes = max(2 * <int>source.unsent_limit_bytes, MIN_HELD_BUFFER_BYTES)
    if wanted_bytes > MAX_HELD_BUFFER_BYTES or not grow_buffer(source, wanted_bytes):
        set_option(source.fd, SOL_SOCKET, linux.SO_BUF_LOCK, 0)
        wanted_bytes = NO_CLAMP
        source.window = WINDOW_FREE
    else:
        source.window = WINDOW_HELD
    # Shrinking the buffer would drop what the window has invited, so a falling rate only clamps
    # the window. A source that is itself the bottleneck builds no backlog, and is left alone.
    if not sink_is_bottleneck:
        wanted_bytes = NO_CLAMP
    set_option(source.fd, IPPROTO_TCP, linux.TCP_WINDOW_CLAMP, wanted_bytes)


cdef bint grow_buffer(Leg *leg, int wanted_bytes) noexcept nogil:
    """False if net.core.rmem_max is in the way, and we lack CAP_NET_ADMIN to pass it."""
    if receive_buffer_bytes(leg) >= wanted_bytes:
        set_option(leg.fd, SOL_SOCKET, linux.SO_BUF_LOCK, linux.RCVBUF_LOCK)
        return True
    cdef int half = (wanted_bytes + 1) // 2
    if linux.setsockopt(leg.fd, SOL_SOCKET, linux.SO_RCVBUFFORCE, &half, sizeof(half)) == 0:
        return True
    set_option(leg.fd, SOL_SOCKET, linux.SO_RCVBUF, half)
    return receive_buffer_bytes(leg) >= wanted_bytes


cdef int receive_buffer_bytes(Leg *leg) noexcept nogil:
    cdef int size_bytes = 0
    cdef linux.socklen_t length = sizeof(size_bytes)
    linux.getsockopt(leg.fd, SOL_SOCKET, linux.SO_RCVBUF, &size_bytes, &length)
    return size_bytes


cdef bint is_near(Leg *leg) noexcept nogil:
    cdef linux.tcp_info info
    cdef linux.socklen_t length = sizeof(info)
    if linux.getsockopt(leg.fd, IPPROTO_TCP, linux.TCP_INFO, &info, &length) < 0:
        return False
    return info.tcpi_min_rtt < NEAR_RTT_US
