"""The splice's memory-mapped tables, as Python sees them."""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cimport warpproxy.capture.splice as splice


cdef extern from "<arpa/inet.h>":
    uint16_t ntohs(uint16_t value)


LAYOUT = splice.SPLICE_LAYOUT
FIRST_LEG_PORT = splice.FIRST_LEG_PORT
MOST_INSTANCES = splice.MOST_INSTANCES
ETHERTYPE_HELD = splice.ETHERTYPE_HELD
LEG_NETWORK = splice.LEG_NETWORK
LEG_BITS = splice.LEG_BITS
LEASE_S = splice.LEASE_MS / 1e3
OUTCOME_COUNT = splice.OUTCOMES


cdef enum:
    # Sequence numbers further apart cannot be compared.
    WIDEST_WINDOW_BYTES = 1 << 29


def pack_interface(uint32_t link_bytes, uint32_t mtu, bint is_wanted, bint is_port):
    cdef splice.interface interface = splice.interface(link_bytes, mtu, is_wanted, is_port)
    return (<char *>&interface)[:sizeof(interface)]


def pack_rule(fields):
    cdef splice.rule rule
    write_rule(&rule, fields)
    return (<char *>&rule)[:sizeof(rule)]


cdef class Tables:
    cdef uint8_t[::1] _settings_memory, _rules_memory, _flows_memory
    cdef splice.settings *_settings
    cdef splice.rule *_rules
    cdef splice.flow *_flows
    cdef uint32_t _announcements

    def __cinit__(self, uint8_t[::1] settings, uint8_t[::1] rules, uint8_t[::1] flows):
        self._settings_memory, self._rules_memory, self._flows_memory = settings, rules, flows
        self._settings = <splice.settings *>&settings[0]
        self._rules = <splice.rule *>&rules[0]
        self._flows = <splice.flow *>&flows[0]

    def identify(self, uint32_t leg_port, uint32_t peer_seed):
        self._settings.slot_mask = len(self._flows_memory) // sizeof(splice.flow) - 1
        self._settings.leg_port = leg_port
        self._settings.peer_seed = peer_seed

    def configure(
        self, *, is_sidecar, unwraps_gtp, own_mark, holdout_ratio, most_flows, most_delay_ms
    ):
        self._settings.is_sidecar = is_sidecar
        self._settings.unwraps_gtp = unwraps_gtp
        self._settings.own_mark = own_mark
        self._settings.held_out_share = max(round(holdout_ratio * (1 << 16)), holdout_ratio > 0)
        self._settings.most_flows = min(most_flows, self._settings.slot_mask + 1)
        self._settings.most_delay_ms = most_delay_ms

    def renew(self, *, is_open):
        self._settings.is_open = is_open
        self._settings.renewed_ms = clock_ms()

    @property
    def leg_port(self):
        return self._settings.leg_port

    @property
    def flow_count(self):
        return self._settings.used_slots

    @property
    def most_flows(self):
        return self._settings.most_flows

    @property
    def is_drained(self):
        return bool(self._settings.is_drained)

    @is_drained.setter
    def is_drained(self, value):
        self._settings.is_drained = value

    def set_rules(self, sections):
        if len(sections) != splice.SECTIONS or sum(map(len, sections)) > splice.MOST_RULES:
            raise ValueError("the rules do not fit")
        matched = self.matched_rules()
        cdef uint32_t bank = (self._settings.policy_number + 1) & 1
        cdef uint32_t index = bank * splice.MOST_RULES
        for number, rules in enumerate(sections):
            self._settings.starts[bank][number] = index
            for rule in rules:
                write_rule(&self._rules[index], rule)
                self._rules[index].has_matched = (number, rule) in matched
                index += 1
        self._settings.starts[bank][<int>splice.SECTIONS] = index
        splice.shared_add(&self._settings.policy_number, 1)

    def matched_rules(self):
        cdef uint32_t *starts = self._settings.starts[self._settings.policy_number & 1]
        return {
            (number, read_rule(&self._rules[index]))
            for number in range(<int>splice.SECTIONS)
            for index in range(starts[number], starts[number + 1])
            if self._rules[index].has_matched
        }

    def peer_of(self, uint32_t leg_address):
        cdef uint32_t slot = (leg_address & splice.LEG_BITS) >> 1, side = leg_address & 1
        if leg_address & ~splice.LEG_BITS != splice.LEG_NETWORK or slot > self._settings.slot_mask:
            return None
        cdef splice.flow *flow = &self._flows[slot]
        return packed(&flow.key.addresses[side]), flow.connection.ends[side].rtt_us

    def renew_windows(self):
        self._settings.steered_ms = clock_ms()

    def announced_downloads(self):
        cdef uint32_t total = splice.shared_load(&self._settings.announcements), back, slot
        cdef uint32_t count = min(total - self._announcements, <uint32_t>splice.MOST_ANNOUNCED)
        self._announcements = total
        keys = set()
        for back in range(count):
            slot = self._settings.announced[(total - 1 - back) % <uint32_t>splice.MOST_ANNOUNCED]
            keys.add(<uint64_t>self._flows[slot].asked_ms << 32 | slot)
        return keys

    cdef splice.flow *_carried(self, uint64_t key) noexcept:
        """A key holds a slot and when its flow was joined, since slots are used again."""
        cdef splice.flow *flow = &self._flows[key & self._settings.slot_mask]
        return flow if flow.state == splice.JOINED and flow.asked_ms == key >> 32 else NULL

    def download_ends(self, uint64_t key):
        cdef splice.flow *flow = self._carried(key)
        cdef uint32_t far = splice.far_side(self._settings), near = 1 - far
        if flow == NULL:
            return None
        return (
            packed(&flow.key.addresses[near]),
            packed(&flow.key.addresses[far]),
            (ntohs(flow.key.ports[near]), ntohs(flow.key.ports[far])),
            flow.connection.ends[far].rtt_us,
            min(flow.connection.ends[near].mss, flow.connection.ends[far].mss),
        )

    def download_counts(self, uint64_t key):
        cdef splice.flow *flow = self._carried(key)
        if flow == NULL:
            return None
        cdef splice.download *counts = &flow.download
        return counts.arrived_bytes, counts.round_trips, counts.pauses, counts.rtt_us

    def set_window(self, uint64_t key, double window_bytes):
        cdef splice.flow *flow = self._carried(key)
        if flow != NULL:
            flow.download.window_bytes = <uint32_t>min(window_bytes, <double>WIDEST_WINDOW_BYTES)


cdef uint32_t clock_ms() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <uint32_t>(<uint64_t>now.tv_sec * 1000 + now.tv_nsec // 1000000)


cdef bytes packed(const splice.address *address):
    return (<const char *>address)[:sizeof(splice.address)]


cdef int write_rule(splice.rule *rule, fields) except -1:
    cdef bytes network, mask
    memset(rule, 0, sizeof(splice.rule))
    (
        network, mask, rule.version, rule.first_port, rule.last_port, rule.sides,
        rule.is_inbound_only, rule.stamping,
    ) = fields
    if <size_t>len(network) != sizeof(splice.address) or len(mask) != len(network):
        raise ValueError(fields)
    memcpy(&rule.network, <char *>network, len(network))
    memcpy(&rule.mask, <char *>mask, len(mask))
    return 0


cdef tuple read_rule(const splice.rule *rule):
    return (
        packed(&rule.network), packed(&rule.mask), rule.version, rule.first_port, rule.last_port,
        rule.sides, rule.is_inbound_only, rule.stamping,
    )
