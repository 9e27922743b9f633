from libc.stdlib cimport abort, realloc
from libc.string cimport memset


cdef inline void *grown(void *items, size_t *capacity, size_t item_bytes) noexcept nogil:
    """Doubles an array and zeroes the new half."""
    cdef size_t before = capacity[0]
    capacity[0] = max(2 * before, <size_t>256)
    items = realloc(items, capacity[0] * item_bytes)
    if items == NULL:
        abort()  # a link that lost packets of its own would report false figures
    memset(<char *>items + before * item_bytes, 0, (capacity[0] - before) * item_bytes)
    return items
