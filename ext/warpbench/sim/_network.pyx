"""The simulator's event loop."""

from libc.stdint cimport int64_t

from warpbench._link cimport Direction
from warpbench._packet cimport Packet
from warpbench.sim._tcp cimport SEGMENT_BYTES, Connection
from warpbench.sim._warp cimport Proxy


def run(list directions, list connections, list proxies, int64_t now_ns, int64_t until_ns):
    """Play every event from `now_ns` up to `until_ns`. A connection's index is its place."""
    cdef Direction direction
    cdef Connection connection
    cdef Proxy proxy
    cdef Packet packet
    cdef int64_t next_ns
    while now_ns < until_ns:
        next_ns = until_ns
        for direction in directions:
            while direction.receive(now_ns, &packet):
                connection = connections[packet.tag & 0xFFFF]
                if packet.dropped:
                    continue
                if packet.size_bytes > SEGMENT_BYTES:
                    connection.on_data(now_ns, packet.tag >> 16, packet.ce_marked)
                else:
                    connection.on_ack(now_ns, packet.tag >> 16)
        for proxy in proxies:
            if proxy.next_event_ns() <= now_ns:
                proxy.act(now_ns)
            next_ns = min(next_ns, proxy.next_event_ns())
        for connection in connections:
            if connection.next_event_ns() <= now_ns:
                connection.act(now_ns)
            next_ns = min(next_ns, connection.next_event_ns())
        for direction in directions:
            next_ns = min(next_ns, direction.next_event_ns())
        now_ns = max(next_ns, now_ns)
