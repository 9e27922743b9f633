from libc.stdint cimport uint8_t, uint16_t, uint32_t


cdef enum:
    TCP = 6
    UDP = 17
    ESP = 50

    IPV4_BYTES = 20
    IPV6_BYTES = 40
    UDP_BYTES = 8
    TCP_BYTES = 20
    ADDRESS_BYTES = 16

    FIN = 0x01
    SYN = 0x02
    RST = 0x04
    ACK = 0x10


cdef struct Ip:
    uint8_t version
    uint8_t protocol
    uint8_t traffic_class
    uint8_t hop_limit
    uint16_t identification
    # IPv4 addresses are mapped into IPv6.
    uint8_t source[ADDRESS_BYTES]
    uint8_t destination[ADDRESS_BYTES]
    uint32_t header_bytes
    const uint8_t *payload
    uint32_t payload_bytes
    # How much of the payload may be read: a packet may have been copied only in part.
    uint32_t copied_bytes


cdef struct Tcp:
    uint32_t ports
    uint32_t sequence
    uint32_t acknowledged
    uint8_t flags
    uint32_t data_bytes
    bint has_timestamp
    uint32_t timestamp
    # Of the option's value in the header, or 0.
    uint32_t mss_offset


# What ESP and WireGuard show in clear.
cdef struct Counted:
    uint32_t association
    uint32_t counter


# Each returns false for what it does not understand, and reads nothing that was not copied.
cdef bint parse_ip(const uint8_t *data, uint32_t copied_bytes, Ip *ip) noexcept nogil
cdef bint parse_tcp(const Ip *ip, Tcp *tcp) noexcept nogil
cdef bint parse_esp(const Ip *ip, Counted *counted) noexcept nogil
cdef bint parse_wireguard(const Ip *ip, Counted *counted) noexcept nogil

cdef object address_of(const uint8_t *address)
