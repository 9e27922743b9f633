/* What the splice's eBPF programs and the proxy share. docs/capture.md tells how they use it.
 *
 *   outer end === interface === [ outer leg -- relay -- inner leg ] === the host === inner end
 *
 * Each leg is a socket that faces one end, and speaks for the other. */
#ifndef SPLICE_FLOW_H
#define SPLICE_FLOW_H

#include "../types.h"

/* Processes that hand flows to each other must agree on this file. Raise it with any change. */
#define SPLICE_LAYOUT 2

/* The kernel spaces an array's values so, and the proxy indexes them in its memory. */
#define ARRAY_ELEMENT __attribute__((aligned(8)))

enum side { OUTER, INNER };

/* Legs talk IPv4 on lo. A leg's own address holds its flow's slot and its side. Its peer's is a
 * hash of the real peer's, so that the kernel keeps one path MTU for each. */
enum {
	LEG_NETWORK = 0x7f400000,
	LEG_BITS = 0x001fffff,
	PEER_NETWORK = 0x7f800000,
	PEER_BITS = 0x003fffff,
	/* Each proxy of a network namespace has one port for all its legs. */
	FIRST_LEG_PORT = 9480,
	MOST_INSTANCES = 8,
};

enum flow_state {
	FREE,
	FILLING,
	JOINING,   /* packets are held until the legs exist */
	REPLAYING, /* the legs exist, and get what was held */
	JOINED,
	LEAVING,   /* we acknowledge no more than the far end has */
	GONE,	   /* the ends go on directly */
	BROKEN,	   /* the ends get resets */
};

/* What became of a connection. warpproxy/capture/coverage.py names them in this order. */
enum outcome {
	CARRIED,
	BYPASSED,
	NOT_LISTED,
	HELD_OUT,
	SLOWER,
	UNSUPPORTED,
	ASYMMETRIC,
	CLOSED_FIRST,
	NOT_CAPTURING,
	NO_ROOM,
	BEHIND,
	MID_STREAM,
	OUTCOMES,
	/* Not counted: the host's own at a gateway, routed in a sidecar, or taken elsewhere. */
	NOT_OURS = OUTCOMES,
};

enum feature { HAS_STAMPS = 1, HAS_SACK = 2, HAS_SCALE = 4, HAS_ECN = 8, IS_UNSUPPORTED = 16 };
enum stamping { STAMPS_AUTO, STAMPS_KEEP, STAMPS_STRIP };

struct flow_key {
	struct address addresses[2];
	u16 ports[2];
	u16 vlan;
	u8 version, is_tunnelled;
};

/* The GTP-U tunnel that an end's packets come in. */
struct tunnel {
	struct address source, destination;
	u32 id, container, heard_ms;
	u16 source_port;
	u8 version, service, hops, has_container;
};

/* What we know of an end. A leg that speaks for it copies all of this. */
struct end {
	/* Of its first byte of data. */
	u32 first_sequence;
	u32 acknowledged, tsval, rtt_us;
	u32 label, mark, priority, hash;
	u32 macs[3];
	u16 mss, window, fragment;
	u8 window_scale, service, hops, stamping;
	struct tunnel tunnel;
};

struct connection {
	struct end ends[2];
	/* Where the splice is, and where the inner end's packets enter the host. */
	u32 ifindex, inner_ifindex;
	u32 waiting_since_us, stage;
	u16 vlan_protocol, vlan_tag;
	u8 client, features, outcome, is_repeated, is_measured;
};

struct leg {
	u32 peer;
	/* The most that it has acknowledged, and the end of what it has sent. */
	u32 promised, sent;
	/* What it has taken, which is more than it may promise once the flow is leaving. */
	u32 received;
	/* Of the FIN that it has been sent. */
	u32 fin_sequence;
	/* Timestamps: see stamps.h. */
	u32 shown_tsval, timed_tsval, timed_clock, echo;
	u8 has_fin, owes_answer, owes_ece, is_resending, is_timing, is_coarse;
	/* Count the packets that it gets, and those without data. They wrap. */
	u8 heard, heard_acks;
};

/* What the far end sends: see download.h. */
struct download {
	/* The most that it may have on the way, or 0. The proxy writes this, and the kernel the rest. */
	u32 window_bytes;
	/* The end of its newest data, and of the furthest window that it has been offered. */
	u32 newest, edge;
	/* The counts wrap. The RTT is the latest. */
	u32 arrived_bytes, round_trips, pauses, rtt_us;
	u32 arrived_us, announced_ms, shown_tsval;
	/* Our last ACK of new data. Data of our own may have left since. */
	u32 answered_bytes, answer_tsval;
	/* One ACK at a time is timed. The edge is the one before it. */
	u32 timed_us, timed_edge, timed_tsval, is_timed_by_stamp;
};

struct flow {
	u32 state;
	/* Whoever sets this removes the key and frees the slot. That is never the kernel. */
	u32 is_owned;
	u32 asked_ms, held_packets, policy_number;
	/* An end has sent a reset, which the other must still hear. */
	u32 has_reset;
	/* The TCP_USER_TIMEOUT of a sidecar's application. */
	u32 user_timeout_ms;
	struct leg legs[2];
	struct download download;
	struct flow_key key;
	struct connection connection;
} ARRAY_ELEMENT;

/* Whether an end lacks something that we have acknowledged in its name. */
INLINE int owes_bytes(const volatile struct flow *flow)
{
	return is_before(flow->connection.ends[INNER].acknowledged, flow->legs[OUTER].promised) ||
	       is_before(flow->connection.ends[OUTER].acknowledged, flow->legs[INNER].promised);
}

/* Whether the ends could go on without us. */
INLINE int is_settled(const volatile struct flow *flow)
{
	return !owes_bytes(flow) && !flow->has_reset;
}

INLINE int change_state(struct flow *flow, u32 from, u32 to)
{
	return __sync_val_compare_and_swap(&flow->state, from, to) == from;
}

/* A held packet goes to the proxy's packet socket, with this in place of its Ethernet header. */
enum { ETHERTYPE_HELD = 0x88b5 };

struct notice {
	u32 slot;
	/* If the MTU is not 0, this is an ICMP error about the leg's segment with this number. */
	u32 sequence;
	u16 mtu;
	/* The low byte of the legs' port tells which proxy it is for. */
	u8 side, leg_port;
};

enum section { BYPASS, ACCELERATE, LIMITED, SLOW, STAMPING, SECTIONS };
enum { MOST_RULES = 16384 };

struct rule {
	struct address network, mask;
	u16 first_port, last_port;
	/* A bit for each side whose address it is held against. */
	u8 sides;
	/* 0 matches both. */
	u8 version;
	u8 is_inbound_only, stamping, has_matched;
} ARRAY_ELEMENT;

struct interface {
	u32 link_bytes, mtu;
	/* If not, it stays only for the flows that are still on it. */
	u32 is_wanted;
	/* Of a bridge, where no route tells who is on the LAN. */
	u32 is_port;
};

struct coverage {
	u64 connections[OUTCOMES], bytes[OUTCOMES];
};

enum { MOST_ANNOUNCED = 512 };

/* The proxy writes these, except where it says otherwise. */
struct settings {
	u32 renewed_ms, is_open, is_drained;
	u32 is_sidecar, unwraps_gtp, own_mark, leg_port, peer_seed;
	/* Out of 2^16. */
	u32 held_out_share;
	u32 slot_mask, most_flows, most_delay_ms;
	/* Its low bit picks a bank of rules. Section N is from starts[bank][N] to the next. */
	u32 policy_number, starts[2][SECTIONS + 1];
	/* The windows of downloads hold for a lease from this time. */
	u32 steered_ms;
	/* The kernel writes these too. */
	u32 next_slot, used_slots, waiting_since_ms, downloaded_us;
	/* A ring of the slots whose downloads are busy, and how many have been put in it. */
	u32 announcements, announced[MOST_ANNOUNCED];
};

INLINE u32 far_side(const struct settings *settings)
{
	return settings->is_sidecar ? OUTER : INNER;
}

/* With no renewal for this long, new connections go direct. */
enum { LEASE_MS = 900 };

#endif
