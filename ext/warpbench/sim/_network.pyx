"""The simulator's event loop."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT64_MAX, int64_t

from warpbench._link cimport Direction
from warpbench._packet cimport Packet
from warpbench.sim._tcp cimport INDEX_BITS, Connection
from warpbench.sim._warp cimport Proxy


@cython.final
cdef class Timers:
    """A time for each connection, as the leaves of a tree in which a node holds their least."""

    cdef int64_t *_nodes
    cdef size_t _leaves

    def __cinit__(self, size_t count):
        cdef size_t node
        self._leaves = 1
        while self._leaves < count:
            self._leaves *= 2
        self._nodes = <int64_t *>PyMem_Malloc(2 * self._leaves * sizeof(int64_t))
        if self._nodes == NULL:
            raise MemoryError
        for node in range(2 * self._leaves):
            self._nodes[node] = INT64_MAX

    def __dealloc__(self):
        PyMem_Free(self._nodes)

    cdef void set(self, size_t index, int64_t time_ns) noexcept:
        cdef size_t node = self._leaves + index
        while self._nodes[node] != time_ns:
            self._nodes[node] = time_ns
            if node == 1:
                break
            time_ns = min(time_ns, self._nodes[node ^ 1])
            node //= 2

    cdef int64_t earliest_ns(self) noexcept:
        return self._nodes[1]

    cdef size_t earliest_index(self) noexcept:
        cdef size_t node = 1
        while node < self._leaves:
            node = 2 * node + (self._nodes[2 * node] != self._nodes[node])
        return node - self._leaves


def run(list directions, list connections, list proxies, int64_t now_ns, int64_t until_ns):
    """Play every event from `now_ns` up to `until_ns`. A connection's index is its place."""
    cdef Timers timers = Timers(len(connections))
    cdef Direction direction
    cdef Connection connection
    cdef Proxy proxy
    cdef Packet packet
    cdef int64_t next_ns
    cdef size_t index
    for index, connection in enumerate(connections):
        timers.set(index, connection.next_event_ns())
    while now_ns < until_ns:
        for direction in directions:
            while direction.receive(now_ns, &packet):
                index = packet.tag & ((1 << INDEX_BITS) - 1)
                connection = connections[index]
                connection.take(now_ns, &packet)
                timers.set(index, connection.next_event_ns())
        while timers.earliest_ns() <= now_ns:
            index = timers.earliest_index()
            connection = connections[index]
            connection.act(now_ns)
            timers.set(index, connection.next_event_ns())
        next_ns = min(until_ns, timers.earliest_ns())
        for proxy in proxies:
            if proxy.next_event_ns() <= now_ns:
                proxy.act(now_ns)
            next_ns = min(next_ns, proxy.next_event_ns())
        for direction in directions:
            next_ns = min(next_ns, direction.next_event_ns())
        now_ns = max(next_ns, now_ns)
