/* What the kernel and user space say to each other: reports go up through a ring buffer, and
 * directives come down through one shared page range, the board. */
#ifndef WARP_PROTOCOL_H
#define WARP_PROTOCOL_H

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;

/* Powers of two, so that a mask bounds every index. */
#define WARP_PATH_SLOTS 4096
#define WARP_PEER_SLOTS 16384
#define WARP_BINDING_SLOTS 16384

#define WARP_WHOLE_SHARE 65536
/* A round trip this short stays within one site. */
#define WARP_NEAR_RTT_US 1000

enum warp_report_flag {
	WARP_HUNGRY = 1,	   /* has data that only our rate or window holds back */
	WARP_RECEIVER_LIMITED = 2, /* has data that the peer's window holds back */
	WARP_WINDOW_LIMITED = 4,
	WARP_TIMED_OUT = 8,	   /* repairing after a retransmission timeout */
	WARP_REORDERED = 16,	   /* its packets often overtake each other */
	WARP_NEAR = 32,		   /* its shortest round trip is under WARP_NEAR_RTT_US */
	WARP_CLOSED = 64,
};

/* One flow's ACKs over the `span_us` before `time_us`. Counts are for that span alone. */
struct warp_report {
	u64 time_us;
	u64 peer[2]; /* IPv6, or IPv4 mapped into it */
	u32 flow_id;
	u32 path_id;
	u32 span_us;
	u32 flags;
	u32 sent_bytes;
	u32 delivered_bytes; /* duplicates too: they crossed the bottleneck */
	u32 lost_packets;    /* as the sender believes; each duplicate takes one back */
	u32 duplicate_packets;
	u32 marked_packets;
	u32 retransmitted_packets;
	u32 rtt_samples;
	u32 rtt_min_us;
	u32 rtt_mean_us;
	u32 rtt_max_us;
	u32 in_flight_bytes; /* sent and not yet received, whether taken for lost or not */
	u32 segment_bytes;
};

enum warp_mode {
	WARP_UNDIRECTED, /* the safe law, paced */
	WARP_LOCAL,	 /* the safe law, unpaced */
	WARP_DIRECTED,
};

/* One path's orders. Rates are bytes a second, and with the window they cover all its flows. */
struct warp_directive {
	u64 peer[2];
	u64 rate;
	/* Probes and drains end by themselves, however late user space is. */
	u64 pulse_rate;
	u64 pulse_until_us;
	u32 path_id;
	u32 mode;
	u32 window_bytes;
	u32 share; /* one flow's part, of WARP_WHOLE_SHARE */
	u32 hungry_flows;
	u32 report_every_us;
	u32 is_limited; /* by the operator */
	/* The kernel's own count of flows that woke before user space could hear of them. */
	u32 woken_flows;
	u32 woken_at_us;
};

/* A letter to one flow. The flow keeps a copy, so a later flow may take the slot. */
struct warp_binding {
	u32 flow_id;
	u32 path_id;
};

struct warp_board {
	/* When the oldest unread report was sent, or 0. Its age shows that user space has stopped. */
	u64 unread_since_us;
	/* The lowest operator limit, or 0. It binds every flow whose path is not known yet. */
	u64 unknown_path_rate;
	u32 last_flow_id;
	u32 reader_sleeps;
	struct warp_directive directives[WARP_PATH_SLOTS];
	u32 path_of_peer[WARP_PEER_SLOTS];
	struct warp_binding bindings[WARP_BINDING_SLOTS];
};

static inline __attribute__((always_inline)) u32 warp_peer_slot(const u64 *peer)
{
	const u64 golden_ratio = 0x9e3779b97f4a7c15ULL;
	u64 hash = (peer[0] * golden_ratio ^ peer[1] ^ peer[1] >> 32) * golden_ratio;

	return (hash >> 40) & (WARP_PEER_SLOTS - 1);
}

#endif
