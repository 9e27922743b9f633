"""Reads the kernel's ring buffer of reports, as laid out in its BPF ring buffer documentation."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from warpproxy.congestion._engine cimport Engine
from warpproxy.congestion._protocol cimport warp_report


cdef extern from *:
    """
    #define load_acquire(at) __atomic_load_n(at, __ATOMIC_ACQUIRE)
    #define store_release(at, value) __atomic_store_n(at, value, __ATOMIC_RELEASE)
    """
    uint64_t load_position "load_acquire"(const uint64_t *at)
    uint32_t load_header "load_acquire"(const uint32_t *at)
    void store_release(uint64_t *at, uint64_t value)

cdef uint32_t BEING_WRITTEN = 1U << 31
cdef uint32_t DISCARDED = 1U << 30
cdef uint64_t HEADER_BYTES = 8


@cython.final
cdef class RingReader:
    cdef unsigned char[::1] _consumer_page
    cdef const unsigned char[::1] _producer_pages
    cdef Engine _engine

    def __init__(self, consumer_page, producer_pages, Engine engine):
        """`producer_pages` holds one page and then the data twice over, so no record wraps."""
        if engine.board == NULL:
            raise ValueError("the engine has no board")
        self._consumer_page = consumer_page
        self._producer_pages = producer_pages
        self._engine = engine

    def drain(self):
        """Give the engine every waiting report, and count them."""
        cdef uint64_t page_bytes = self._consumer_page.shape[0]
        cdef uint64_t mask = (self._producer_pages.shape[0] - page_bytes) // 2 - 1
        cdef uint64_t *consumed = <uint64_t *>&self._consumer_page[0]
        cdef uint64_t position = consumed[0]
        cdef const unsigned char *record
        cdef uint32_t header
        cdef int count = 0
        cdef uint64_t end = load_position(<const uint64_t *>&self._producer_pages[0])
        while position < end:
            record = &self._producer_pages[page_bytes + (position & mask)]
            header = load_header(<const uint32_t *>record)
            if header & BEING_WRITTEN:
                break
            if not header & DISCARDED:
                self._engine.take_report(<const warp_report *>(record + HEADER_BYTES))
                count += 1
            position += (HEADER_BYTES + (header & ~DISCARDED) + 7) // 8 * 8
            store_release(consumed, position)
        self._engine.board.unread_since_us = 0
        return count

    def ask_for_wakeups(self, bint wanted):
        """A wake-up costs the ACK path an interrupt, so it is for a reader that would sleep."""
        self._engine.board.reader_sleeps = wanted
