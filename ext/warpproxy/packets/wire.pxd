# Numbers in network order at any alignment, and the units of time.

from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef enum:
    NS_PER_US = 1000
    NS_PER_MS = 1000000
    NS_PER_S = 1000000000


cdef inline uint16_t load16(const uint8_t *at) noexcept nogil:
    return at[0] << 8 | at[1]


cdef inline uint32_t load32(const uint8_t *at) noexcept nogil:
    return <uint32_t>load16(at) << 16 | load16(at + 2)


cdef inline uint64_t load64(const uint8_t *at) noexcept nogil:
    return <uint64_t>load32(at) << 32 | load32(at + 4)


cdef inline void store16(uint8_t *at, uint32_t value) noexcept nogil:
    at[0] = <uint8_t>(value >> 8)
    at[1] = <uint8_t>value


cdef inline void store32(uint8_t *at, uint32_t value) noexcept nogil:
    store16(at, value >> 16)
    store16(at + 2, value)


cdef inline void store64(uint8_t *at, uint64_t value) noexcept nogil:
    store32(at, <uint32_t>(value >> 32))
    store32(at + 4, <uint32_t>value)


cdef inline bint is_before(uint32_t one, uint32_t other) noexcept nogil:
    """For counters that wrap."""
    return <int32_t>(one - other) < 0


cdef inline uint32_t sum_words(const uint8_t *data, uint32_t size_bytes) noexcept nogil:
    """For the Internet checksum. An odd last byte is left out."""
    cdef uint32_t total = 0, word
    for word in range(size_bytes // 2):
        total += load16(data + 2 * word)
    return total


cdef inline uint16_t fold(uint32_t total) noexcept nogil:
    total = (total & 0xFFFF) + (total >> 16)
    return <uint16_t>(total + (total >> 16))


cdef inline void set_ipv4_checksum(uint8_t *header) noexcept nogil:
    store16(header + 10, 0)
    store16(header + 10, ~fold(sum_words(header, 20)))
