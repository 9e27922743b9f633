from libc.stdint cimport int64_t

from warpproxy.relay.model cimport Leg, Worker


# What one direction of a flow would like.
cdef struct Demand:
    int64_t unsent_bytes
    int64_t receive_bytes
    int64_t least_receive_bytes
    bint source_is_paused   # and we were waiting for the sink
    bint source_is_far


cdef bint size_buffers(Worker *worker, Leg *source, Leg *sink, Demand *demand) noexcept nogil
cdef bint is_memory_short(Worker *worker) noexcept nogil
cdef void reclaim_buffers(Worker *worker, Leg *source, Leg *sink) noexcept nogil
cdef void reserve_as_found(Worker *worker, Leg *source, Leg *sink) noexcept nogil
cdef void reserve(Worker *worker, Leg *source, int64_t total_bytes) noexcept nogil
cdef int largest_buffer_bytes(int option) noexcept nogil
