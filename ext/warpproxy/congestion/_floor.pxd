from warpproxy.congestion._timeline cimport Timeline


cdef class Floor:
    cdef Timeline _timeline
    cdef double _flat_s, _flat_slack_s
    cdef double _excursion_s
    cdef double _returns, _excursions

    cdef bint sharp     # the delay comes back to where it was after each excursion
    cdef bint touched   # and the newest bin lies there

    cdef void update(self, double elapsed_s, double swing_s) noexcept
