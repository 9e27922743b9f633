"""The declarations of bpf/protocol.h."""

from libc.stdint cimport int32_t, uint16_t, uint32_t, uint64_t


cdef extern from "bpf/protocol.h" nogil:
    enum:
        WARP_SLOTS
        WARP_BINDING_SLOTS
        WARP_UNDIRECTED
        WARP_LOCAL
        WARP_DIRECTED
        WARP_PART_BITS

    const uint32_t WARP_EXEMPT

    ctypedef unsigned long long u64

    struct warp_report:
        pass

    struct warp_directive:
        uint64_t rate
        uint64_t flow_rate
        int32_t flight_us
        uint32_t mode
        uint32_t hungry_flows
        uint32_t report_every_us
        uint32_t least_patience_us

    struct warp_path:
        u64 peer[2]
        uint64_t flow_cap
        uint32_t id
        uint32_t bottleneck_id
        int32_t extra_flight_us
        uint32_t is_limited

    struct warp_binding:
        uint32_t flow_id
        uint32_t path_id

    struct warp_portion:
        uint64_t flow_cap
        uint32_t id
        uint32_t bottleneck_id
        uint32_t flow_part

    struct warp_assignment:
        uint32_t flow_id
        uint32_t portion_id

    struct warp_introduction:
        uint64_t time_us
        u64 peer[2]
        u64 local[2]
        uint32_t flow_id
        uint16_t peer_port
        uint16_t local_port
        uint32_t is_near

    struct warp_board:
        uint64_t unread_since_us
        uint64_t unknown_path_rate
        uint32_t reader_sleeps
        uint32_t is_divided
        warp_directive *directives
        warp_path *paths
        uint32_t *path_of_peer
        warp_binding *bindings
        warp_portion *portions
        warp_assignment *assignments

    uint32_t warp_peer_slot(const u64 *peer)


cdef class Board:
    cdef unsigned char[::1] _memory
    cdef warp_board *shared


cdef object decode(const warp_report *report)
