/* What the kernel and user space say to each other: reports go up through a ring buffer, and
 * directives come down through one shared page range, the board. */
#ifndef WARP_PROTOCOL_H
#define WARP_PROTOCOL_H

#include "types.h"

/* struct warp_report, its flags and WARP_SLOTS, which the build derives from the Python side. */
#include "report.h"

/* Powers of two, so that a mask bounds every index. */
#define WARP_PEER_SLOTS 65536
#define WARP_BINDING_SLOTS 16384

/* A round trip this short stays within one site. */
#define WARP_NEAR_RTT_US 1000

enum warp_mode {
	WARP_UNDIRECTED, /* the safe law, paced */
	WARP_LOCAL,	 /* the safe law, unpaced */
	WARP_DIRECTED,
};

/* One bottleneck's orders to each of its flows. Rates are bytes a second. */
struct warp_directive {
	u64 rate; /* of all its flows together */
	u64 flow_rate;
	s32 flight_us; /* the window covers this, and the path's extra */
	u32 mode;
	u32 hungry_flows;
	u32 report_every_us;
	u32 least_patience_us; /* for small flights, or 0 for Linux's own */
	/* The kernel's own count of flows that woke before user space could hear of them, in
	 * units of WARP_ONE_FLOW. */
	u32 woken_flows;
	u32 woken_at_us;
};

struct warp_path {
	u64 peer[2];
	u64 flow_cap;
	u32 id;
	u32 bottleneck_id;
	s32 extra_flight_us;
	u32 is_limited; /* by the operator */
};

/* A letter to one flow. The flow keeps a copy, so a later flow may take the slot. */
struct warp_binding {
	u32 flow_id;
	u32 path_id;
};

/* The operator's groups: orders to the flows of one group or LAN host at one bottleneck. */
struct warp_portion {
	u64 flow_cap; /* 0 is none */
	u32 id;
	u32 bottleneck_id;
	u32 flow_part; /* of the bottleneck's rate, in units of 2^-WARP_PART_BITS */
};

#define WARP_PART_BITS 24
/* In place of a portion's id, for a flow that stays within the site. */
#define WARP_EXEMPT 0xffffffffU

/* A letter like a binding. */
struct warp_assignment {
	u32 flow_id;
	u32 portion_id;
};

/* A flow asks for a portion. The ring's reader tells this from a report by its size. */
struct warp_introduction {
	u64 time_us;
	u64 peer[2];
	u64 local[2];
	u32 flow_id;
	u16 peer_port;
	u16 local_port;
	u32 is_near;
};

_Static_assert(sizeof(struct warp_introduction) != sizeof(struct warp_report), "sizes must differ");

struct warp_board {
	/* When the oldest unread report was sent, or 0. Its age shows that user space has stopped. */
	u64 unread_since_us;
	/* The lowest operator limit, or 0. It binds every flow whose path is not known yet. */
	u64 unknown_path_rate;
	u32 last_flow_id;
	u32 reader_sleeps;
	u32 is_divided; /* there are groups */
	struct warp_directive directives[WARP_SLOTS];
	struct warp_path paths[WARP_SLOTS];
	u32 path_of_peer[WARP_PEER_SLOTS];
	struct warp_binding bindings[WARP_BINDING_SLOTS];
	struct warp_portion portions[WARP_SLOTS];
	struct warp_assignment assignments[WARP_BINDING_SLOTS];
};

static inline __attribute__((always_inline)) u32 warp_peer_slot(const u64 *peer)
{
	const u64 golden_ratio = 0x9e3779b97f4a7c15ULL;
	u64 hash = (peer[0] * golden_ratio ^ peer[1] ^ peer[1] >> 32) * golden_ratio;

	return (hash >> 40) & (WARP_PEER_SLOTS - 1);
}

#endif
