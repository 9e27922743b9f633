from libc.stdint cimport uint16_t, uint32_t, uint64_t


cdef enum:
    NS_PER_MS = 1000000


cdef struct Packet:
    uint64_t tag          # the caller's handle; the link never looks at it
    uint32_t size_bytes   # IP bytes
    uint16_t lane         # which delay line it takes; ignored when there is only one
    bint ecn_capable
    bint ce_marked        # set by the link
    bint dropped          # set by the link: the caller frees the packet and does not deliver it
