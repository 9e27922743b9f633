from libc.stdint cimport int64_t

from warpproxy.congestion.kernel._board cimport Board, warp_report


cdef enum:
    MOST_WAITING = 20000


cdef class Proxy:
    cdef readonly object engine
    cdef Board board
    cdef public bint frozen
    cdef warp_report _waiting[MOST_WAITING]
    cdef int _waiting_count
    cdef int64_t _read_at_ns

    cdef int64_t next_event_ns(self) noexcept
    cdef int act(self, int64_t now_ns) except -1
