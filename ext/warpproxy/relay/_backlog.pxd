from libc.stdint cimport int64_t

from warpproxy.relay.model cimport Leg


cdef void fit_backlog(Leg *source, Leg *sink, int64_t now_us) noexcept nogil
cdef void start_backlog(Leg *source, Leg *sink) noexcept nogil
