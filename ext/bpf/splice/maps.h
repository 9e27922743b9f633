/* The splice's state. A process that takes over from another loads its programs onto these. */
#ifndef SPLICE_MAPS_H
#define SPLICE_MAPS_H

#include "../packet.h"
#include "flows.h"

struct tunnel_key {
	struct address destination;
	u32 id;
};

/* The slot of each carried flow. */
MAP(splice_slots, MAP_HASH, MAP_NO_PREALLOC, 1, struct flow_key, u32);
/* Apart, so that a flood of SYNs pushes out nothing but other SYNs. */
MAP(splice_opening, MAP_LRU_HASH, 0, 1, struct flow_key, struct connection);
/* Connections that wait for their first data, or go direct. */
MAP(splice_open, MAP_LRU_HASH, 0, 1, struct flow_key, struct connection);
/* Never written: a connection is too large to be made on the stack. */
MAP(splice_blank, MAP_ARRAY, 0, 1, u32, struct connection);
MAP(splice_settings, MAP_ARRAY, MAP_MMAPABLE, 1, u32, struct settings);
MAP(splice_rules, MAP_ARRAY, MAP_MMAPABLE, 2 * MOST_RULES, u32, struct rule);
MAP(splice_links, MAP_HASH, MAP_NO_PREALLOC, 4096, u32, struct interface);
MAP(splice_coverage, MAP_PERCPU_ARRAY, 0, 1, u32, struct coverage);
/* The hosts that have been seen behind a bridge's port. */
MAP(splice_lan, MAP_LRU_HASH, 0, 1, struct address, u32);
/* When an End Marker or an Error Indication ended each tunnel. */
MAP(splice_ended, MAP_LRU_HASH, 0, 4096, struct tunnel_key, u32);

/* A program's verdicts. After NEXT, the other filters on the hook still run. */
enum { NEXT = -1, DROP = 2, TO_INGRESS = 1 };

/* A packet at an interface's hook: from the outer end at ingress, from the inner one at egress. */
struct arrival {
	struct packet packet;
	struct flow_key key;
	struct tunnel tunnel;
	u32 slot;
	struct settings *settings;
	struct interface *interface;
};

/* Exact to a tick of the kernel, and cheap. */
INLINE u32 clock_ms(void)
{
	return bpf_ktime_get_coarse_ns() / 1000000;
}

INLINE s32 lease_age_ms(const struct settings *settings)
{
	return clock_ms() - settings->renewed_ms;
}

INLINE int is_capturing(const struct settings *settings)
{
	return settings->is_open && !settings->is_drained && lease_age_ms(settings) < LEASE_MS;
}

INLINE void count(u32 outcome, u32 connections, u32 bytes)
{
	struct coverage *coverage = only_entry(&splice_coverage);
	u64 index = outcome;

	/* Keeps the bound where the verifier sees it. */
	__asm__ volatile("" : "+r"(index));
	if (coverage && index < OUTCOMES) {
		coverage->connections[index] += connections;
		coverage->bytes[index] += bytes;
	}
}

#endif
