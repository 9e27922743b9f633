from libc.stdint cimport uint32_t


cdef class Flow:
    cdef uint32_t id
    cdef object path
    cdef bint active             # on its path's list of flows that reported lately
    cdef unsigned flags          # of its last report
    cdef double reported_at_s, hungry_at_s
    cdef double in_flight_bytes
    # Since the path last compared its flows: how this one's RTT differed from the path's.
    cdef double offsets, offset_sum_s, offset_square_sum_s2
    cdef double delivered_packets, lost_packets
