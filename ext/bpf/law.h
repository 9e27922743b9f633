/* The per-socket half of warp. The eBPF program and the simulator both compile this file.
 *
 *                 a directive arrives
 *    safe law  ------------------------>  directed: the flow's share of its bottleneck's rate
 *    (Reno)    <------------------------  and window, with a brake on sudden loss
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
/* A span is called reordered when one in this many of its packets was. */
#define WARP_REORDERED_ONE_IN 16
/* A hole this many windows old has been forgotten: its repairs are seldom lost so often. */
#define WARP_STRANDED_WINDOWS 6
/* Linux's floor on the time that it waits beyond the RTT, and ours, which is two of its longest
 * ticks once it is rounded up. */
#define WARP_STOCK_PATIENCE_MS 200
#define WARP_LEAST_PATIENCE_MS 12
/* A needless timeout resends a whole flight, so only flights up to this size risk one. */
#define WARP_SMALL_FLIGHT_PACKETS 32
/* A peer delays its ACKs if more than one in so many is this late. Its timer is 40 ms or more. */
#define WARP_LATE_ACK_US 25000
#define WARP_LATE_ONE_IN 64
#define WARP_FULL_FLIGHT 255
/* The unit in which waking flows are counted. */
#define WARP_ONE_FLOW 256
#define WARP_UNPACED (~0ULL)

/* A socket's running totals. They wrap. */
struct warp_totals {
	u32 sent_bytes;
	u32 delivered_bytes;
	u32 lost_packets;
	u32 duplicate_packets;
	u32 marked_packets;
	u32 retransmitted_packets;
	u32 reordered_packets;
};

/* What the law reads from a socket, and the three things that it sets. */
struct warp_socket {
	u64 now_us;
	u64 peer[2];
	struct warp_totals totals;
	u32 in_flight_packets;
	u32 in_flight_bytes;
	u32 unrepaired_packets;
	u32 sacked_packets;
	u32 segment_bytes;
	u32 srtt_us;
	u32 patience_us; /* the timeout less the RTT */
	u32 flags; /* warp_report_flag */
	u32 interface;
	u32 window_packets;
	u32 least_patience_ms; /* 0 leaves it as it is */
	u64 rate;
};

/* Kept in the socket, which has 104 bytes for it. */
struct warp_flow {
	u32 id;
	u32 path_id;
	struct warp_totals reported;
	u32 reported_at_us;
	u32 rtt_samples;
	u32 rtt_last_us;
	u64 rtt_sum_us;
	u32 rtt_min_us;
	u32 rtt_max_us;
	u32 forward_min_us;
	u32 seen_delivered_bytes;
	u32 seen_signals; /* losses and marks */
	u32 round_start_us;
	u32 round_delivered_bytes;
	u32 round_lost_packets;
	u32 backed_off_at_us;
	u32 growth_credit;
	u32 portion_id;
	u8 burst_packets; /* the largest flight since it woke, up to WARP_FULL_FLIGHT */
	u8 lateness;
	u8 least_patience_ms;
	u8 past_slow_start : 1;
	u8 was_directed : 1;
	u8 was_hungry : 1;
	u8 opened : 1;
	u8 woke : 1;
};

WARP_INLINE u64 warp_min(u64 a, u64 b)
{
	return a < b ? a : b;
}

WARP_INLINE u64 warp_max(u64 a, u64 b)
{
	return a > b ? a : b;
}

WARP_INLINE struct warp_portion *warp_portion_of(const struct warp_flow *flow,
						 struct warp_board *board)
{
	struct warp_portion *portion = &board->portions[flow->portion_id & (WARP_SLOTS - 1)];

	return flow->portion_id && portion->id == flow->portion_id ? portion : 0;
}

WARP_INLINE void warp_read_assignment(struct warp_flow *flow, struct warp_board *board)
{
	struct warp_assignment *letter = &board->assignments[flow->id & (WARP_BINDING_SLOTS - 1)];

	if (board->is_divided && flow->id && letter->flow_id == flow->id)
		flow->portion_id = letter->portion_id;
}

/* In bytes a second, for the moment in which a flow waits to hear its group. A spliced flow has
 * data from its first instant, and on a short path would send megabytes past its cap. */
#define WARP_STRANGER_RATE 1000000

/* There are groups, and the flow does not know its own. */
WARP_INLINE int warp_is_stranger(const struct warp_flow *flow, struct warp_board *board)
{
	return board->is_divided && flow->portion_id != WARP_EXEMPT && !warp_portion_of(flow, board);
}

/* Zero is none. */
WARP_INLINE u64 warp_group_cap(const struct warp_flow *flow, struct warp_board *board)
{
	const struct warp_portion *portion = warp_portion_of(flow, board);

	if (portion)
		return portion->flow_cap;
	return warp_is_stranger(flow, board) ? WARP_STRANGER_RATE : 0;
}

WARP_INLINE u64 warp_within_group_cap(const struct warp_flow *flow, struct warp_board *board,
				      u64 rate)
{
	u64 cap = warp_group_cap(flow, board);

	return cap ? warp_min(rate, cap) : rate;
}

/* The path that the flow was given, or else the last one to its peer. */
WARP_INLINE struct warp_path *warp_find_path(struct warp_flow *flow,
					     const struct warp_socket *socket,
					     struct warp_board *board)
{
	struct warp_binding *binding = &board->bindings[flow->id & (WARP_BINDING_SLOTS - 1)];
	struct warp_path *path;

	if (flow->id && binding->flow_id == flow->id)
		flow->path_id = binding->path_id;
	if (!flow->path_id)
		flow->path_id = board->path_of_peer[warp_peer_slot(socket->peer)];
	path = &board->paths[flow->path_id & (WARP_SLOTS - 1)];
	if (flow->path_id && path->id == flow->path_id && path->peer[0] == socket->peer[0] &&
	    path->peer[1] == socket->peer[1])
		return path;
	flow->path_id = 0;
	return 0;
}

WARP_INLINE struct warp_directive *warp_directive_of(const struct warp_path *path,
						     struct warp_board *board)
{
	return &board->directives[path->bottleneck_id & (WARP_SLOTS - 1)];
}

WARP_INLINE int warp_is_directed(const struct warp_path *path, struct warp_board *board, u64 now_us)
{
	u64 unread_since_us = board->unread_since_us;

	return warp_directive_of(path, board)->mode == WARP_DIRECTED &&
	       !(unread_since_us && now_us > unread_since_us + WARP_STALE_US);
}

WARP_INLINE int warp_is_local(const struct warp_flow *flow, const struct warp_path *path,
			      const struct warp_socket *socket, struct warp_board *board)
{
	if (warp_group_cap(flow, board))
		return 0;
	if (path)
		return warp_directive_of(path, board)->mode == WARP_LOCAL;
	return (socket->flags & WARP_NEAR) && !board->unknown_path_rate;
}

WARP_INLINE u64 warp_rate_of_window(const struct warp_socket *socket, u64 packets)
{
	return packets * socket->segment_bytes * 1000000 / warp_max(socket->srtt_us, 1);
}

/* Zero would mean "unpaced" to the kernel. */
WARP_INLINE void warp_pace(struct warp_socket *socket, u64 rate)
{
	socket->rate = warp_max(rate, socket->segment_bytes);
}

WARP_INLINE u64 warp_share(const struct warp_flow *flow, const struct warp_path *path,
			   struct warp_board *board)
{
	const struct warp_directive *directive = warp_directive_of(path, board);
	const struct warp_portion *portion = warp_portion_of(flow, board);
	u64 rate = directive->flow_rate, path_cap = path->flow_cap;

	if (portion && rate && portion->bottleneck_id == path->bottleneck_id) {
		u64 part = portion->flow_part;

		rate = (directive->rate * part >> WARP_PART_BITS) + 1;
		/* A new path's cap is meant for even shares, and this flow may be due several. */
		if (!path->is_limited)
			path_cap *= (part * directive->hungry_flows >> WARP_PART_BITS) + 1;
	}
	return warp_min(rate, path_cap);
}

WARP_INLINE void warp_obey(const struct warp_flow *flow, struct warp_socket *socket,
			   const struct warp_path *path, struct warp_board *board, u64 rate)
{
	const struct warp_directive *directive = warp_directive_of(path, board);
	s64 flight_us = (s64)directive->flight_us + path->extra_flight_us;
	u64 window_bytes = flight_us > 0 ? rate * flight_us / 1000000 : 0;
	u64 packets = window_bytes / warp_max(socket->segment_bytes, 1) + 2;

	socket->window_packets = warp_min(warp_max(packets, WARP_MIN_WINDOW), WARP_MAX_WINDOW);
	rate = warp_within_group_cap(flow, board, rate);
	/* Flows at one rate would stay in step, and the same ones would always meet a full buffer.
	 * So each strays at random, by up to an eighth. */
	if (directive->hungry_flows > 1) {
		u32 random = (u32)(socket->now_us + socket->totals.sent_bytes) * 0x9e3779b1U;

		rate = rate * (900 + ((random ^ random >> 15) * 0x85ebca6bU >> 24)) / 1024;
	}
	warp_pace(socket, rate);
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

/* When Linux undoes a timeout, RACK forgets the holes that it had found. Each later timeout mends
 * one, and is undone by the ACKs of newer data. With none in flight, it mends them all. */
WARP_INLINE void warp_await_timeout(struct warp_socket *socket)
{
	u32 repairs_only = warp_max(socket->in_flight_packets + socket->unrepaired_packets, 1);

	if (socket->sacked_packets > WARP_STRANDED_WINDOWS * socket->window_packets)
		socket->window_packets = warp_min(socket->window_packets, repairs_only);
}

/* No later packet reveals the loss of a lone one, so it waits for the timeout, whose floor we lower.
 * That cannot be undone: a floor above Linux's present patience does not raise it, and hides the
 * RTT's variation from it. So we lower it only on a path that loses packets. Linux then takes ten
 * rounds to come down, and we stop it if the peer shows meanwhile that it delays its ACKs. */
WARP_INLINE void warp_set_patience(struct warp_flow *flow, struct warp_socket *socket,
				   const struct warp_directive *directive)
{
	u32 least_ms = warp_min(socket->patience_us / 1000, WARP_STOCK_PATIENCE_MS);

	flow->lateness -= flow->lateness > 0;
	if (directive->least_patience_us && flow->burst_packets <= WARP_SMALL_FLIGHT_PACKETS &&
	    flow->lateness <= WARP_LATE_ONE_IN)
		least_ms = warp_min(least_ms, warp_max(directive->least_patience_us / 1000,
						       WARP_LEAST_PATIENCE_MS));
	if (least_ms >= WARP_LEAST_PATIENCE_MS && least_ms != flow->least_patience_ms)
		socket->least_patience_ms = flow->least_patience_ms = least_ms;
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
				const struct warp_path *path, struct warp_board *board)
{
	u64 rate, limit = board->unknown_path_rate;

	if (warp_is_local(flow, path, socket, board)) {
		socket->rate = WARP_UNPACED;
		return;
	}
	rate = warp_rate_of_window(socket, socket->window_packets);
	rate = flow->past_slow_start ? rate + rate / 4 : rate * 3;
	if (path && warp_share(flow, path, board))
		limit = warp_share(flow, path, board);
	rate = warp_within_group_cap(flow, board, rate);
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
	flow->burst_packets = WARP_FULL_FLIGHT;
	flow->least_patience_ms = WARP_STOCK_PATIENCE_MS;
	flow->reported = socket->totals;
	flow->seen_delivered_bytes = socket->totals.delivered_bytes;
	flow->seen_signals = socket->totals.lost_packets + socket->totals.marked_packets;
	warp_begin_span(flow, socket->now_us);
	warp_reno_rate(flow, socket, warp_find_path(flow, socket, board), board);
}

/* Data is about to leave with none in flight. No ACK will correct the rate for a round trip, so
 * the k-th flow to wake in that time takes 1/k of an even share: together under twice the rate.
 * A flow whose last burst filled only part of the pipe counts as that part of a flow. */
WARP_INLINE void warp_on_wake(struct warp_flow *flow, struct warp_socket *socket,
			      struct warp_board *board)
{
	struct warp_path *path = warp_find_path(flow, socket, board);
	struct warp_directive *directive;
	u64 rank, hungry, share, cold_rate, last_packets = flow->burst_packets;

	warp_read_assignment(flow, board);
	/* A slow pace also empties the flight between bursts, and that is no pause. */
	if (flow->was_hungry || warp_is_local(flow, path, socket, board))
		return;
	warp_begin_span(flow, socket->now_us);
	flow->woke = 1;
	flow->burst_packets = 0;
	if (!path || !warp_is_directed(path, board, socket->now_us) ||
	    warp_is_stranger(flow, board)) {
		socket->window_packets = warp_min(socket->window_packets, WARP_INITIAL_WINDOW);
		flow->past_slow_start = flow->was_directed = 0;
		warp_reno_rate(flow, socket, path, board);
		return;
	}
	directive = warp_directive_of(path, board);
	if ((u32)socket->now_us - directive->woken_at_us > socket->srtt_us) {
		directive->woken_at_us = socket->now_us;
		directive->woken_flows = 0;
	}
	share = warp_share(flow, path, board);
	rank = WARP_ONE_FLOW + directive->woken_flows;
	directive->woken_flows += last_packets == WARP_FULL_FLIGHT
		? WARP_ONE_FLOW
		: warp_min(WARP_ONE_FLOW * warp_rate_of_window(socket, last_packets) / (share + 1),
			   WARP_ONE_FLOW);
	hungry = (u64)directive->hungry_flows * WARP_ONE_FLOW;
	share = share * warp_max(hungry, WARP_ONE_FLOW) / (hungry + rank);
	warp_obey(flow, socket, path, board, share * WARP_ONE_FLOW / rank);
	/* No worse off than a flow to a peer that we know nothing of. */
	cold_rate = path->is_limited ? 0 : warp_rate_of_window(socket, WARP_INITIAL_WINDOW);
	cold_rate = warp_within_group_cap(flow, board, cold_rate);
	socket->window_packets = warp_max(socket->window_packets, WARP_INITIAL_WINDOW);
	warp_pace(socket, warp_max(socket->rate, warp_min(cold_rate, directive->flow_rate)));
	flow->was_directed = 1;
}

/* The peer's timestamp is taken to count milliseconds, and user space checks that. Zero is none. */
WARP_INLINE void warp_on_rtt(struct warp_flow *flow, u32 now_us, u32 rtt_us, u32 srtt_us,
			     u32 peer_stamp_ms)
{
	u32 forward_us = peer_stamp_ms ? (peer_stamp_ms * 1000 - (now_us - rtt_us)) | 1 : 0;

	if (rtt_us > srtt_us + WARP_LATE_ACK_US)
		flow->lateness = warp_min(flow->lateness + WARP_LATE_ONE_IN, 255);
	/* One ACK without a timestamp spoils the span, whose two minima are compared. */
	if (!flow->rtt_samples || !forward_us ||
	    (flow->forward_min_us && (s32)(forward_us - flow->forward_min_us) < 0))
		flow->forward_min_us = forward_us;
	flow->rtt_samples++;
	flow->rtt_sum_us += rtt_us;
	flow->rtt_last_us = rtt_us;
	flow->rtt_min_us = warp_min(flow->rtt_min_us, rtt_us);
	flow->rtt_max_us = warp_max(flow->rtt_max_us, rtt_us);
}

/* Karn's rule leaves repairs untimed, just when the queue matters most. RACK times them, and is
 * right unless the original was only late: overtaken, or stalled until a timeout. */
WARP_INLINE int warp_can_time_repairs(u32 reordered_packets, u32 delivered_packets, int timed_out)
{
	return !timed_out && reordered_packets <= delivered_packets / (4 * WARP_REORDERED_ONE_IN);
}

/* Sets the socket's window and rate. True when a report is due. */
WARP_INLINE int warp_on_ack(struct warp_flow *flow, struct warp_socket *socket,
			    struct warp_board *board)
{
	struct warp_path *path = warp_find_path(flow, socket, board);
	u32 report_every_us = path ? warp_directive_of(path, board)->report_every_us : 0;
	const struct warp_totals *totals = &socket->totals;
	u32 span_us = (u32)socket->now_us - flow->reported_at_us;
	u32 signals = totals->lost_packets + totals->marked_packets;
	s32 acked_bytes = totals->delivered_bytes - flow->seen_delivered_bytes;
	int congested = signals != flow->seen_signals;
	u32 acked_packets = 0;

	warp_read_assignment(flow, board);
	/* The total steps back when a peer takes back what it had SACKed. */
	if (acked_bytes > 0) {
		acked_packets = (u32)(acked_bytes - 1) / warp_max(socket->segment_bytes, 1) + 1;
		flow->seen_delivered_bytes = totals->delivered_bytes;
	}
	flow->seen_signals = signals;
	flow->was_hungry = !!(socket->flags & WARP_HUNGRY);
	flow->burst_packets = warp_min(
		warp_max(flow->burst_packets, flow->was_hungry ? WARP_FULL_FLIGHT
							       : socket->in_flight_packets + acked_packets),
		WARP_FULL_FLIGHT);

	if (path && warp_is_directed(path, board, socket->now_us)) {
		warp_obey(flow, socket, path, board, warp_share(flow, path, board));
		warp_brake(flow, socket, acked_packets);
		warp_await_timeout(socket);
		warp_set_patience(flow, socket, warp_directive_of(path, board));
		flow->was_directed = 1;
	} else {
		warp_reno_window(flow, socket, acked_packets, congested);
		warp_reno_rate(flow, socket, path, board);
	}

	if (warp_is_local(flow, path, socket, board)) {
		if (congested && span_us >= WARP_URGENT_REPORT_US)
			return 1;
		return span_us >= (path ? report_every_us : WARP_FIRST_LOCAL_REPORT_US);
	}
	if (!path)
		return !flow->id || span_us >= WARP_URGENT_REPORT_US;
	/* The others must make room for a flow that woke hungry. And the last ACK of a burst ends
	 * its span, since no later one may come. A slow pace makes no bursts in that sense. */
	return span_us >= report_every_us || (flow->woke && flow->was_hungry) ||
	       (!socket->in_flight_packets && !flow->was_hungry &&
		flow->seen_delivered_bytes - flow->reported.delivered_bytes > 2 * socket->segment_bytes);
}

WARP_INLINE u32 warp_id_of(struct warp_flow *flow, struct warp_board *board)
{
	if (!flow->id)
		flow->id = __sync_fetch_and_add(&board->last_flow_id, 1) + 1;
	return flow->id;
}

WARP_INLINE void warp_write_report(struct warp_flow *flow, const struct warp_socket *socket,
				   struct warp_board *board, struct warp_report *report)
{
	const struct warp_totals *totals = &socket->totals;
	struct warp_totals *before = &flow->reported;
	u64 reordered = totals->reordered_packets - before->reordered_packets;

	report->time_us = socket->now_us;
	report->peer[0] = socket->peer[0];
	report->peer[1] = socket->peer[1];
	report->flow_id = warp_id_of(flow, board);
	report->path_id = flow->path_id;
	report->portion_id = flow->portion_id;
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
	report->rtt_last_us = flow->rtt_samples ? flow->rtt_last_us : 0;
	report->forward_min_us = flow->rtt_samples ? flow->forward_min_us : 0;
	report->unrepaired_packets = socket->unrepaired_packets;
	report->interface = socket->interface;
	report->wall_offset_us = report->decision = 0;
	/* A timeout or a change of route also counts as a reordering or two. */
	if (reordered > 1 &&
	    reordered * WARP_REORDERED_ONE_IN * socket->segment_bytes > report->delivered_bytes)
		report->flags |= WARP_REORDERED;
	report->in_flight_bytes = socket->in_flight_bytes;
	report->segment_bytes = socket->segment_bytes;

	flow->woke = 0;
	*before = *totals;
	before->delivered_bytes = flow->seen_delivered_bytes;
	warp_begin_span(flow, socket->now_us);
	if (!board->unread_since_us)
		board->unread_since_us = socket->now_us;
}

#endif
