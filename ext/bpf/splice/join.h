/* At a connection's first data, gives it a slot. Its packets are then held until it has legs. */
#ifndef SPLICE_JOIN_H
#define SPLICE_JOIN_H

#include "handshake.h"
#include "stamps.h"

/* Odd, so that it visits every slot, and large, so that it steps over runs of old flows. */
enum { SLOT_STRIDE = 40503, MOST_SLOT_TRIES = 64 };

INLINE u32 stand_in_for(const struct address *address, u32 seed)
{
	u32 hash = seed;

#pragma unroll
	for (int word = 0; word < 4; word++) {
		hash = (hash ^ address->words[word]) * 0x9e3779b1;
		hash ^= hash >> 15;
	}
	return swap32(PEER_NETWORK | ((hash * 0x9e3779b1) >> 10 & PEER_BITS));
}

/* -1 if it finds none. */
CHECKED_ONCE int claim_slot(void)
{
	struct settings *settings = only_entry(&splice_settings);

	for (int turn = 0; settings && turn < MOST_SLOT_TRIES; turn++) {
		u32 slot = __sync_fetch_and_add(&settings->next_slot, SLOT_STRIDE) & settings->slot_mask;
		struct flow *flow = flow_in(slot);

		if (flow && change_state(flow, FREE, FILLING))
			return slot;
	}
	return -1;
}

INLINE void fill(struct flow *flow, const struct arrival *arrival,
		 const struct connection *connection, u32 now_ms)
{
	flow->key = arrival->key;
	flow->connection = *connection;
	flow->asked_ms = now_ms;
	flow->policy_number = arrival->settings->policy_number;
	flow->held_packets = flow->has_reset = flow->user_timeout_ms = 0;
	flow->download = (struct download){};
	flow->download.newest = flow->download.edge = arrival->settings->is_sidecar
							      ? connection->ends[OUTER].first_sequence
							      : connection->ends[INNER].first_sequence;
#pragma unroll
	for (int side = OUTER; side <= INNER; side++) {
		const struct end *spoken = &connection->ends[!side];

		flow->legs[side] = (struct leg){
			.peer = stand_in_for(&arrival->key.addresses[side], arrival->settings->peer_seed),
			.promised = connection->ends[side].first_sequence,
			.received = connection->ends[side].first_sequence,
			.sent = spoken->first_sequence,
			.shown_tsval = spoken->tsval,
		};
	}
}

INLINE enum outcome join(const struct arrival *arrival, const struct connection *connection)
{
	struct settings *settings = arrival->settings;
	u32 now_ms = clock_ms(), waiting_since_ms = settings->waiting_since_ms;

	if (!is_capturing(settings) || !arrival->interface->is_wanted)
		return NOT_CAPTURING;
	if (waiting_since_ms && (s32)(now_ms - waiting_since_ms) > (s32)settings->most_delay_ms)
		return BEHIND;
	if (settings->used_slots >= settings->most_flows)
		return NO_ROOM;
	/* The policy may have changed since the SYN. */
	enum outcome outcome = listed_as(arrival, connection->client);

	if (outcome != CARRIED)
		return outcome;
	u32 slot = claim_slot();
	struct flow *flow = flow_in(slot);

	if (!flow)
		return NO_ROOM;
	fill(flow, arrival, connection, now_ms);
	if (arrival->interface->is_port)
		bpf_map_update_elem(&splice_lan, &arrival->key.addresses[OUTER], &slot, 0);
	__sync_lock_test_and_set(&flow->state, JOINING);
	__sync_fetch_and_add(&settings->used_slots, 1);
	/* The key is taken while the last flow with these ends is being cleared away. */
	if (bpf_map_update_elem(&splice_slots, &arrival->key, &slot, ONLY_IF_NEW)) {
		flow->key.version = 0;
		flow->state = GONE;
		return NO_ROOM;
	}
	if (!waiting_since_ms)
		settings->waiting_since_ms = now_ms | 1;
	return CARRIED;
}

/* A packet of a connection that has no slot yet. Returns whether it has one now. */
INLINE int on_open_connection(struct __sk_buff *skb, const struct arrival *arrival,
			      struct connection *connection, u32 side)
{
	const struct packet *packet = &arrival->packet;
	struct end *end = &connection->ends[side];
	enum outcome outcome;

	/* A keepalive is one before the first, and a stray is anywhere. */
	if (packet->sequence + 1 - end->first_sequence > 1 << 17)
		return 0;
	if (packet->acknowledged != end->acknowledged) {
		outcome = ASYMMETRIC;
	} else if (connection->features & HAS_STAMPS && !has_stamp(&packet->tcp)) {
		outcome = UNSUPPORTED;
	} else if (packet->payload_bytes && packet->sequence + 1 != end->first_sequence) {
		end->window = swap16(packet->tcp.window);
		/* Both ends may start at once. The loser's packet is dropped, and sent again. */
		if (__sync_val_compare_and_swap(&connection->stage, WAITING, JOINS) != WAITING)
			return 1;
		outcome = join(arrival, connection);
	} else if (packet->tcp.flags & TCP_FIN) {
		outcome = CLOSED_FIRST;
	} else {
		end->window = swap16(packet->tcp.window);
		learn_stamp(end, &packet->tcp);
		learn_looks(skb, arrival, connection, side);
		return 0;
	}
	count(outcome, 1, 0);
	connection->outcome = outcome;
	if (outcome == CARRIED)
		bpf_map_delete_elem(&splice_open, &arrival->key);
	return outcome == CARRIED;
}

#endif
