/* Measures what a far end sends us, and narrows the window that its leg offers it.
 * warpproxy/downlink decides by how much. */
#ifndef SPLICE_DOWNLOAD_H
#define SPLICE_DOWNLOAD_H

#include "maps.h"

/* A flow is announced as each such step of its data arrives, but not more often than this. */
enum { ANNOUNCED_BYTES = 1 << 15, ANNOUNCEMENT_GAP_MS = 250 };
/* A silence lasts an RTT and this much more. All cores share a time, so it is seldom written. */
enum { SILENCE_US = 10000, SHARED_TICK_US = 1000 };

INLINE void announce(struct settings *settings, struct download *download, u32 slot)
{
	u32 now_ms = clock_ms();

	if (now_ms - download->announced_ms < ANNOUNCEMENT_GAP_MS)
		return;
	download->announced_ms = now_ms;
	settings->announced[__sync_fetch_and_add(&settings->announcements, 1) % MOST_ANNOUNCED] = slot;
}

/* A round trip ends with data that echoes the timed ACK, or that only its window has allowed.
 * The second is exact while the window holds the sender back, and otherwise too long. */
INLINE int answers_timed_ack(const struct download *download, const struct packet *packet)
{
	return is_before(download->timed_edge, packet->sequence + packet->payload_bytes) ||
	       (download->is_timed_by_stamp && has_stamp(&packet->tcp) &&
		!is_before(swap32(packet->tcp.tsecr), download->timed_tsval));
}

/* Whether the sender has paused, so that the timed ACK has waited for more than a queue. A sender
 * whose window goes round in one clump falls silent too, but has not heard our last ACK yet.
 * Without an echo to show that, all downloads must have been silent. */
INLINE int ends_pause(const struct arrival *arrival, const struct flow *flow, u32 side, u32 now_us)
{
	const struct download *download = &flow->download;
	s32 rtt_us = flow->connection.ends[side].rtt_us;

	if (download->is_timed_by_stamp)
		return (s32)(now_us - download->arrived_us) > rtt_us + SILENCE_US &&
		       !is_before(swap32(arrival->packet.tcp.tsecr), download->answer_tsval);
	if (rtt_us < (s32)download->rtt_us)
		rtt_us = download->rtt_us;
	return (s32)(now_us - arrival->settings->downloaded_us) > rtt_us + SILENCE_US;
}

INLINE void note_download(const struct arrival *arrival, struct flow *flow, u32 side)
{
	const struct packet *packet = &arrival->packet;
	struct download *download = &flow->download;
	u32 now_us = clock_us(), before_bytes = download->arrived_bytes;
	u32 end = packet->sequence + packet->payload_bytes, timed_us = download->timed_us;

	if (ends_pause(arrival, flow, side, now_us)) {
		download->pauses++;
		download->timed_us = 0;
	} else if (timed_us && answers_timed_ack(download, packet)) {
		download->rtt_us = now_us - timed_us;
		download->round_trips++;
		download->timed_us = 0;
	}
	download->arrived_us = now_us;
	if (now_us - arrival->settings->downloaded_us > SHARED_TICK_US)
		arrival->settings->downloaded_us = now_us;
	download->arrived_bytes += packet->payload_bytes;
	if (is_before(download->newest, end))
		download->newest = end;
	if ((before_bytes ^ download->arrived_bytes) >= ANNOUNCED_BYTES)
		announce(arrival->settings, download, arrival->slot);
}

/* In the units of the header. Whatever has been offered stays on offer. */
INLINE u32 narrowest_window(const struct flow *flow, u32 acknowledged, u32 scale)
{
	const struct download *download = &flow->download;
	u32 edge = acknowledged;

	/* What waits behind a hole has left the link. Without SACK, a window that grew would keep
	 * the sender from counting duplicate ACKs. */
	if (flow->connection.features & HAS_SACK && is_before(edge, download->newest))
		edge = download->newest;
	edge += download->window_bytes;
	if (is_before(edge, download->edge))
		edge = download->edge;
	return (edge - acknowledged + (1 << scale) - 1) >> scale;
}

/* For a packet that is otherwise ready to leave. */
INLINE void offer_window(const struct settings *settings, struct flow *flow, u32 side,
			 struct tcp_header *tcp)
{
	struct download *download = &flow->download;
	u32 acknowledged = swap32(tcp->acknowledged), window = swap16(tcp->window);
	u32 scale = flow->connection.ends[!side].window_scale;

	if (download->window_bytes && (s32)(clock_ms() - settings->steered_ms) < LEASE_MS) {
		u32 narrowest = narrowest_window(flow, acknowledged, scale);

		if (narrowest < window)
			window = narrowest;
		tcp->window = swap16(window);
	}
	u32 edge = acknowledged + (window << scale), tsval = flow->legs[side].shown_tsval;
	int is_stamped = has_stamp(tcp) && !flow->legs[side].is_coarse;

	if (!download->timed_us &&
	    (is_stamped ? tsval != download->shown_tsval : is_before(download->edge, edge))) {
		download->timed_edge = download->edge;
		download->timed_tsval = tsval;
		download->is_timed_by_stamp = is_stamped;
		__sync_lock_test_and_set(&download->timed_us, clock_us() | 1);
	}
	download->shown_tsval = tsval;
	if (download->answered_bytes != download->arrived_bytes) {
		download->answered_bytes = download->arrived_bytes;
		download->answer_tsval = tsval;
	}
	if (is_before(download->edge, edge))
		download->edge = edge;
}

#endif
