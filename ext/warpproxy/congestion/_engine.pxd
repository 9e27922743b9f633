from libc.stdint cimport uint32_t

from warpproxy.congestion._flow cimport Flow
from warpproxy.congestion._path cimport Path
from warpproxy.congestion._protocol cimport warp_board, warp_report


cdef class Engine:
    cdef unsigned char[::1] _board_memory
    cdef warp_board *board       # NULL when we only observe
    cdef bint _steers, _splits
    cdef int _forced
    cdef dict _flows, _paths, _paths_of_peer, _path_in_slot
    cdef list _limits
    cdef uint32_t _last_path_id
    cdef double _counted_s, _evicted_s, _least_interval_s
    cdef long _reports
    cdef public double wall_clock_offset_s

    cdef int take_report(self, const warp_report *report) except -1
    cdef Path _path_for(self, const warp_report *report)
    cdef Path _new_path(self, bytes peer, double now_s)
    cdef void _drop_path(self, Path path)
    cdef void _apply_limits(self, Path path)
    cdef void _publish(self, Path path) noexcept
    cdef void _split(self, Path path, double now_s)
    cdef void _throttle(self, double now_s) noexcept
