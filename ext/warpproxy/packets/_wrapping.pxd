from libc.stdint cimport uint8_t, uint32_t

from warpproxy.packets._headers cimport ADDRESS_BYTES, Ip


cdef enum:
    MAX_CONTAINER_BYTES = 8
    # UDP, GTP with its optional word, and 5G's PDU session container.
    MAX_GTP_BYTES = 8 + 12 + MAX_CONTAINER_BYTES
    # Room to leave before a packet that is to be wrapped.
    MAX_WRAPPING_BYTES = 40 + MAX_GTP_BYTES


# One direction of a tunnel, as its packets show it.
cdef struct Wrapping:
    uint8_t version
    uint8_t traffic_class
    uint8_t source[ADDRESS_BYTES]
    uint8_t destination[ADDRESS_BYTES]
    uint32_t ports
    uint32_t tunnel_id
    uint32_t container_bytes
    uint8_t container[MAX_CONTAINER_BYTES]
    # It has nothing that differs by packet, but perhaps GTP's own sequence number.
    bint is_plain


# Finds the whole IP packet inside a G-PDU.
cdef bint unwrap(const Ip *outer, Wrapping *wrapping, Ip *inner) noexcept nogil
# Writes the headers before the packet, and returns their size.
cdef uint32_t wrap(const Wrapping *wrapping, uint8_t *packet, uint32_t size_bytes) noexcept nogil
# Writes the header that `ip` describes, and returns its size.
cdef uint32_t write_ip(uint8_t *packet, const Ip *ip) noexcept nogil
cdef uint32_t sum_addresses(const Ip *ip) noexcept nogil
# Over the pseudo-header and a payload whose own checksum field is zero.
cdef uint32_t transport_checksum(const Ip *ip, const uint8_t *payload) noexcept nogil
