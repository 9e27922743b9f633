/* The per-socket half of warp. The eBPF program and the simulator both compile this file.
 *
 *                 a directive arrives
 *    safe law  ------------------------>  directed: the flow's share of its path's rate and
 *    (Reno)    <------------------------  window, with a brake on sudden loss
 *                reports lie unread for
 *                WARP_STALE_US
 *
 * A flow starts under the safe law, unless the board knows its peer. Either way it sums its ACKs
 * into reports.
 */
#ifndef WARP_LAW_H
#define WARP_LAW_H

#include "protocol.h"

#define WARP_INLINE static inline __attribute__((always_inline))

/* Longer than a busy scheduler keeps a thread waiting, and short against a link's changes. */
#define WARP_STALE_US 250000
/* Enough packets for ACKs to keep coming when every second one is delayed. */
#define WARP_MIN_WINDOW 4
#define WARP_INITIAL_WINDOW 10
#define WARP_MAX_WINDOW (1 << 20)
/* Most local connections are over by then, and never cost user space anything. */
#define WARP_FIRST_LOCAL_REPORT_US 20000
/* A loss is reported early, but no more often than this. */
#define WARP_URGENT_REPORT_US 2000
/* Without timestamps only time guards against sequence wrap: 34 s at this rate, 1 Gbit/s. */
#define WARP_UNSTAMPED_RATE 125000000ULL
#define WARP_UNPACED (~0ULL)

/* A socket's running totals. They wrap. */
struct warp_totals {
	u32 sent_bytes;
	u32 delivered_bytes;
	u32 lost_packets;
	u32 duplicate_packets;
	u32 marked_packets;
	u32 retransmitted_packets;
};

/* What the law reads from a socket, and the two things that it sets. */
struct warp_socket {
	u64 now_us;
	u64 peer[2];
	struct warp_totals totals;
	u32 in_flight_packets;
	u32 in_flight_bytes;
	u32 segment_bytes;
	u32 srtt_us;
	u32 flags; /* warp_report_flag */
	u32 has_timestamps;
	u32 window_packets;
	u64 rate;
};

/* Kept in the socket, which has 104 bytes for it. */
struct warp_flow {
	u32 id;
	u32 path_id;
	struct warp_totals reported;
	u32 reported_at_us;
	u32 rtt_samples;
	u64 rtt_sum_us;
	u32 rtt_min_us;
	u32 rtt_max_us;
	u32 seen_delivered_bytes;
	u32 seen_signals; /* losses and marks */
	u32 round_start_us;
	u32 round_delivered_bytes;
	u32 round_lost_packets;
	u32 backed_off_at_us;
	u32 growth_credit;
	u8 past_slow_start;
	u8 was_directed;
	u8 was_hungry;
	u8 opened;
};

WARP_INLINE u64 warp_min(u64 a, u64 b)
{
	return a < b ? a : b;
}

WARP_INLINE u64 warp_max(u64 a, u64 b)
{
	return a > b ? a : b;
}

/* The flow's directive: that of the path it was given, or else of the last path to its peer. */
WARP_INLINE struct warp_directive *warp_find_directive(struct warp_flow *flow,
						       const struct warp_socket *socket,
						       struct warp_board *board)
{
	struct warp_binding *binding = &board->bindings[flow->id & (WARP_BINDING_SLOTS - 1)];
	struct warp_directive *directive;

	if (flow->id && binding->flow_id == flow->id)
		flow->path_id = binding->path_id;
	if (!flow->path_id)
		flow->path_id = board->path_of_peer[warp_peer_slot(socket->peer)];
	directive = &board->directives[flow->path_id & (WARP_PATH_SLOTS - 1)];
	if (flow->path_id && directive->path_id == flow->path_id &&
	    directive->peer[0] == socket->peer[0] && directive->peer[1] == socket->peer[1])
		return directive;
	flow->path_id = 0;
	return 0;
}

WARP_INLINE int warp_is_directed(const struct warp_directive *directive,
				 const struct warp_board *board, u64 now_us)
{
	u64 unread_since_us = board->unread_since_us;

	return directive && directive->mode == WARP_DIRECTED &&
	       !(unread_since_us && now_us > unread_since_us + WARP_STALE_US);
}

WARP_INLINE int warp_is_local(const struct warp_directive *directive,
			      const struct warp_socket *socket, const struct warp_board *board)
{
	if (directive)
		return directive->mode == WARP_LOCAL;
	return (socket->flags & WARP_NEAR) && !board->unknown_path_rate;
}

WARP_INLINE u64 warp_rate_of_window(const struct warp_socket *socket, u64 packets)
{
	return packets * socket->segment_bytes * 1000000 / warp_max(socket->srtt_us, 1);
}

WARP_INLINE void warp_pace(struct warp_socket *socket, u64 rate)
{
	if (!socket->has_timestamps && !(socket->flags & WARP_NEAR))
		rate = warp_min(rate, WARP_UNSTAMPED_RATE);
	/* Zero would mean "unpaced" to the kernel. */
	socket->rate = warp_max(rate, socket->segment_bytes);
}

WARP_INLINE void warp_obey(struct warp_socket *socket, const struct warp_directive *directive,
			   u64 share)
{
	u64 rate = socket->now_us < directive->pulse_until_us ? directive->pulse_rate
							      : directive->rate;
	u64 window_bytes = directive->window_bytes * share / WARP_WHOLE_SHARE;
	u64 packets = window_bytes / warp_max(socket->segment_bytes, 1) + 1;

	socket->window_packets = warp_max(packets, WARP_MIN_WINDOW);
	warp_pace(socket, rate * share / WARP_WHOLE_SHARE);
}

/* When a round has lost more than it delivered, one packet goes in for each that comes out. */
WARP_INLINE void warp_brake(struct warp_flow *flow, struct warp_socket *socket, u32 acked_packets)
{
	const struct warp_totals *totals = &socket->totals;
	u32 lost_packets, delivered_bytes;

	if ((u32)socket->now_us - flow->round_start_us > socket->srtt_us) {
		flow->round_start_us = socket->now_us;
		flow->round_lost_packets = totals->lost_packets;
		flow->round_delivered_bytes = flow->seen_delivered_bytes;
	}
	lost_packets = totals->lost_packets - flow->round_lost_packets;
	delivered_bytes = flow->seen_delivered_bytes - flow->round_delivered_bytes;
	if (lost_packets > socket->window_packets / 8 + WARP_MIN_WINDOW &&
	    (u64)lost_packets * socket->segment_bytes > delivered_bytes)
		socket->window_packets =
			warp_min(socket->window_packets,
				 warp_max(socket->in_flight_packets + acked_packets, WARP_MIN_WINDOW));
}

WARP_INLINE void warp_reno_window(struct warp_flow *flow, struct warp_socket *socket,
				  u32 acked_packets, int congested)
{
	u32 window = socket->window_packets;
	u32 used = socket->in_flight_packets + acked_packets;

	if (flow->was_directed) {
		/* The directed window had room for jitter, and relied on the rate to hold back. */
		window = warp_min(window, used);
		flow->was_directed = 0;
		flow->past_slow_start = 1;
	}
	if (congested) {
		if ((u32)socket->now_us - flow->backed_off_at_us > socket->srtt_us) {
			window /= 2;
			flow->backed_off_at_us = socket->now_us;
			flow->past_slow_start = 1;
		}
	} else if (2 * used >= window) {
		if (flow->past_slow_start) {
			flow->growth_credit += acked_packets;
			if (flow->growth_credit >= window) {
				flow->growth_credit = 0;
				window++;
			}
		} else {
			window += acked_packets;
		}
	}
	socket->window_packets = warp_min(warp_max(window, WARP_MIN_WINDOW), WARP_MAX_WINDOW);
}

/* Paces a little ahead of the window, and never faster than the last directive allowed. */
WARP_INLINE void warp_reno_rate(const struct warp_flow *flow, struct warp_socket *socket,
				const struct warp_directive *directive,
				const struct warp_board *board)
{
	u64 rate, limit = board->unknown_path_rate;

	if (warp_is_local(directive, socket, board)) {
		socket->rate = WARP_UNPACED;
		return;
	}
	rate = warp_rate_of_window(socket, socket->window_packets);
	rate = flow->past_slow_start ? rate + rate / 4 : rate * 3;
	if (directive && directive->rate)
		limit = warp_max(directive->rate * directive->share / WARP_WHOLE_SHARE, 1);
	warp_pace(socket, limit ? warp_min(rate, limit) : rate);
}

WARP_INLINE void warp_begin_span(struct warp_flow *flow, u64 now_us)
{
	flow->reported_at_us = now_us;
	flow->rtt_samples = 0;
	flow->rtt_sum_us = 0;
	flow->rtt_min_us = ~0U;
	flow->rtt_max_us = 0;
}

WARP_INLINE void warp_on_open(struct warp_flow *flow, struct warp_socket *socket,
			      struct warp_board *board)
{
	__builtin_memset(flow, 0, sizeof(*flow));
	flow->opened = 1;
	flow->reported = socket->totals;
	flow->seen_delivered_bytes = socket->totals.delivered_bytes;
	flow->seen_signals = socket->totals.lost_packets + socket->totals.marked_packets;
	warp_begin_span(flow, socket->now_us);
	warp_reno_rate(flow, socket, warp_find_directive(flow, socket, board), board);
}

/* Data is about to leave with none in flight. No ACK will correct the rate for a round trip, so
 * the k-th flow to wake in that time takes 1/k of an even share: together under twice the rate. */
WARP_INLINE void warp_on_wake(struct warp_flow *flow, struct warp_socket *socket,
			      struct warp_board *board)
{
	struct warp_directive *directive = warp_find_directive(flow, socket, board);
	u64 woken, cold_rate;

	/* A slow pace also empties the flight between bursts, and that is no pause. */
	if (flow->was_hungry || warp_is_local(directive, socket, board))
		return;
	warp_begin_span(flow, socket->now_us);
	if (!directive || !warp_is_directed(directive, board, socket->now_us)) {
		socket->window_packets = warp_min(socket->window_packets, WARP_INITIAL_WINDOW);
		flow->past_slow_start = flow->was_directed = 0;
		warp_reno_rate(flow, socket, directive, board);
		return;
	}
	if ((u32)socket->now_us - directive->woken_at_us > socket->srtt_us) {
		directive->woken_at_us = socket->now_us;
		directive->woken_flows = 0;
	}
	woken = warp_max(++directive->woken_flows, 1);
	warp_obey(socket, directive, WARP_WHOLE_SHARE / ((directive->hungry_flows + woken) * woken));
	/* No worse off than a flow to a peer that we know nothing of. */
	cold_rate = directive->is_limited ? 0 : warp_rate_of_window(socket, WARP_INITIAL_WINDOW);
	socket->window_packets = warp_max(socket->window_packets, WARP_INITIAL_WINDOW);
	warp_pace(socket, warp_max(socket->rate, warp_min(cold_rate, directive->rate)));
	flow->was_directed = 1;
}

WARP_INLINE void warp_on_rtt(struct warp_flow *flow, u32 rtt_us)
{
	flow->rtt_samples++;
	flow->rtt_sum_us += rtt_us;
	flow->rtt_min_us = warp_min(flow->rtt_min_us, rtt_us);
	flow->rtt_max_us = warp_max(flow->rtt_max_us, rtt_us);
}

/* Sets the socket's window and rate. True when a report is due. */
WARP_INLINE int warp_on_ack(struct warp_flow *flow, struct warp_socket *socket,
			    struct warp_board *board)
{
	struct warp_directive *directive = warp_find_directive(flow, socket, board);
	const struct warp_totals *totals = &socket->totals;
	u32 span_us = (u32)socket->now_us - flow->reported_at_us;
	u32 signals = totals->lost_packets + totals->marked_packets;
	s32 acked_bytes = totals->delivered_bytes - flow->seen_delivered_bytes;
	int congested = signals != flow->seen_signals;
	u32 acked_packets = 0;

	/* The total steps back when a peer takes back what it had SACKed. */
	if (acked_bytes > 0) {
		acked_packets = (u32)(acked_bytes - 1) / warp_max(socket->segment_bytes, 1) + 1;
		flow->seen_delivered_bytes = totals->delivered_bytes;
	}
	flow->seen_signals = signals;
	flow->was_hungry = !!(socket->flags & WARP_HUNGRY);

	if (directive && warp_is_directed(directive, board, socket->now_us)) {
		warp_obey(socket, directive, directive->share);
		warp_brake(flow, socket, acked_packets);
		flow->was_directed = 1;
	} else {
		warp_reno_window(flow, socket, acked_packets, congested);
		warp_reno_rate(flow, socket, directive, board);
	}

	if (warp_is_local(directive, socket, board)) {
		if (congested && span_us >= WARP_URGENT_REPORT_US)
			return 1;
		return span_us >= (directive ? directive->report_every_us : WARP_FIRST_LOCAL_REPORT_US);
	}
	if (!directive)
		return !flow->id || span_us >= WARP_URGENT_REPORT_US;
	/* The last ACK of a burst ends its span, since no later one may come. */
	return span_us >= directive->report_every_us ||
	       (!socket->in_flight_packets &&
		flow->seen_delivered_bytes - flow->reported.delivered_bytes > 2 * socket->segment_bytes);
}

WARP_INLINE void warp_write_report(struct warp_flow *flow, const struct warp_socket *socket,
				   struct warp_board *board, struct warp_report *report)
{
	const struct warp_totals *totals = &socket->totals;
	struct warp_totals *before = &flow->reported;

	if (!flow->id)
		flow->id = __sync_fetch_and_add(&board->last_flow_id, 1) + 1;
	report->time_us = socket->now_us;
	report->peer[0] = socket->peer[0];
	report->peer[1] = socket->peer[1];
	report->flow_id = flow->id;
	report->path_id = flow->path_id;
	report->span_us = (u32)socket->now_us - flow->reported_at_us;
	report->flags = socket->flags;
	report->sent_bytes = totals->sent_bytes - before->sent_bytes;
	report->delivered_bytes = flow->seen_delivered_bytes - before->delivered_bytes;
	report->lost_packets = totals->lost_packets - before->lost_packets;
	report->duplicate_packets = totals->duplicate_packets - before->duplicate_packets;
	report->marked_packets = totals->marked_packets - before->marked_packets;
	report->retransmitted_packets = totals->retransmitted_packets - before->retransmitted_packets;
	report->rtt_samples = flow->rtt_samples;
	report->rtt_min_us = flow->rtt_samples ? flow->rtt_min_us : 0;
	report->rtt_mean_us = flow->rtt_sum_us / warp_max(flow->rtt_samples, 1);
	report->rtt_max_us = flow->rtt_max_us;
	report->in_flight_bytes = socket->in_flight_bytes;
	report->segment_bytes = socket->segment_bytes;

	*before = *totals;
	before->delivered_bytes = flow->seen_delivered_bytes;
	warp_begin_span(flow, socket->now_us);
	if (!board->unread_since_us)
		board->unread_since_us = socket->now_us;
}

#endif
