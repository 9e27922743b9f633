cimport cython
from libc.stdint cimport uint32_t, uint64_t

from warpproxy.proxy.transparent.headers cimport Ends


cdef enum:
    # A source that fails with this many servers in a row is bypassed whole.
    STRIKES = 3


cdef struct Record:
    Ends key
    double proven_until_s
    double window_began_s
    double rtt_s            # 0 if unknown
    int dials
    int strikes
    uint32_t failed_with[<int>STRIKES]


@cython.final
cdef class History:
    cdef Record *records
    cdef uint64_t secret

    cdef Record *record(self, int subject, Ends ends) noexcept nogil
    cpdef bint is_proven(self, Ends ends, double now_s) noexcept nogil
    cpdef void doubt(self, Ends ends) noexcept nogil
    cpdef void rehearsed(self, Ends ends, double now_s) noexcept nogil
    cpdef double dial_timeout_s(self, Ends ends, double least_s) noexcept nogil
    cpdef void connected(self, Ends ends, double rtt_s) noexcept nogil
    cpdef double patience_s(self, Ends ends, bint is_near) noexcept nogil
    cpdef void captured(self, Ends ends, double rtt_s) noexcept nogil
    cpdef bint failed(self, Ends ends) noexcept nogil
    cpdef int count_dial(self, Ends ends, double now_s) noexcept nogil
