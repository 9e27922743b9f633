"""The declarations of bpf/protocol.h."""

from libc.stdint cimport uint32_t, uint64_t


cdef extern from "bpf/protocol.h" nogil:
    enum:
        WARP_PATH_SLOTS
        WARP_BINDING_SLOTS
        WARP_WHOLE_SHARE
        WARP_NEAR_RTT_US
        WARP_HUNGRY
        WARP_RECEIVER_LIMITED
        WARP_WINDOW_LIMITED
        WARP_TIMED_OUT
        WARP_REORDERED
        WARP_NEAR
        WARP_CLOSED
        WARP_UNDIRECTED
        WARP_LOCAL
        WARP_DIRECTED

    ctypedef unsigned long long u64

    struct warp_report:
        uint64_t time_us
        u64 peer[2]
        uint32_t flow_id
        uint32_t path_id
        uint32_t span_us
        uint32_t flags
        uint32_t sent_bytes
        uint32_t delivered_bytes
        uint32_t lost_packets
        uint32_t duplicate_packets
        uint32_t marked_packets
        uint32_t retransmitted_packets
        uint32_t rtt_samples
        uint32_t rtt_min_us
        uint32_t rtt_mean_us
        uint32_t rtt_max_us
        uint32_t in_flight_bytes
        uint32_t segment_bytes

    struct warp_directive:
        u64 peer[2]
        uint64_t rate
        uint64_t pulse_rate
        uint64_t pulse_until_us
        uint32_t path_id
        uint32_t mode
        uint32_t window_bytes
        uint32_t share
        uint32_t hungry_flows
        uint32_t report_every_us
        uint32_t is_limited

    struct warp_binding:
        uint32_t flow_id
        uint32_t path_id

    struct warp_board:
        uint64_t unread_since_us
        uint64_t unknown_path_rate
        uint32_t reader_sleeps
        warp_directive *directives
        uint32_t *path_of_peer
        warp_binding *bindings

    uint32_t warp_peer_slot(const u64 *peer)
