# What the splice's eBPF programs share with us. ext/bpf/splice/flow.h says what it all means.

from libc.stdint cimport uint8_t, uint16_t, uint32_t


cdef extern from "bpf/splice/flow.h" nogil:
    enum:
        SPLICE_LAYOUT, OUTER, INNER
        LEG_NETWORK, LEG_BITS, FIRST_LEG_PORT, MOST_INSTANCES, ETHERTYPE_HELD, LEASE_MS
        FREE, FILLING, JOINING, REPLAYING, JOINED, LEAVING, GONE, BROKEN
        HAS_SACK, OUTCOMES, SECTIONS, MOST_RULES, MOST_ANNOUNCED

    struct address:
        uint32_t words[4]

    struct flow_key:
        address addresses[2]
        uint16_t ports[2]
        uint8_t version
        uint8_t is_tunnelled

    struct end:
        uint32_t first_sequence
        uint32_t acknowledged
        uint32_t rtt_us
        uint16_t mss
        uint16_t window
        uint8_t window_scale

    struct connection:
        end ends[2]
        uint32_t ifindex
        uint8_t client
        uint8_t features

    struct leg:
        uint32_t peer
        uint32_t promised
        uint32_t sent
        uint32_t shown_tsval
        uint8_t heard
        uint8_t heard_acks

    struct download:
        uint32_t window_bytes
        uint32_t arrived_bytes
        uint32_t round_trips
        uint32_t pauses
        uint32_t rtt_us

    struct flow:
        uint32_t state
        uint32_t is_owned
        uint32_t asked_ms
        uint32_t held_packets
        uint32_t has_reset
        uint32_t user_timeout_ms
        leg legs[2]
        download download
        flow_key key
        connection connection

    struct notice:
        uint32_t slot
        uint32_t sequence
        uint16_t mtu
        uint8_t side
        uint8_t leg_port

    struct rule:
        address network
        address mask
        uint16_t first_port
        uint16_t last_port
        uint8_t sides
        uint8_t version
        uint8_t is_inbound_only
        uint8_t stamping
        uint8_t has_matched

    struct interface:
        uint32_t link_bytes
        uint32_t mtu
        uint32_t is_wanted
        uint32_t is_port

    struct settings:
        uint32_t renewed_ms
        uint32_t is_open
        uint32_t is_drained
        uint32_t is_sidecar
        uint32_t unwraps_gtp
        uint32_t own_mark
        uint32_t leg_port
        uint32_t peer_seed
        uint32_t held_out_share
        uint32_t slot_mask
        uint32_t most_flows
        uint32_t most_delay_ms
        uint32_t policy_number
        uint32_t starts[2][1]
        uint32_t used_slots
        uint32_t waiting_since_ms
        uint32_t steered_ms
        uint32_t announcements
        uint32_t announced[1]

    uint32_t far_side(const settings *settings)
    bint is_settled(const flow *flow)
    bint owes_bytes(const flow *flow)
    bint change_state(flow *flow, uint32_t old, uint32_t new)


cdef extern from * nogil:
    """
    #define shared_load(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
    #define shared_swap(word, value) __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST)
    #define shared_add(word, step) __atomic_add_fetch(word, step, __ATOMIC_SEQ_CST)
    """
    uint32_t shared_load(uint32_t *word)
    uint32_t shared_swap(uint32_t *word, uint32_t value)
    uint32_t shared_add(uint32_t *word, int step)
