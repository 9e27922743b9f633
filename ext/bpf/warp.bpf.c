/* Binds the law of law.h to Linux TCP. Every hook reads its first arguments alone, so one program
 * serves kernels before and after 6.10, where cong_control gained two. */
#include "kernel.h"
#include "law.h"
#include "splice/flows.h"

char warp_license[] SEC("license") = "Dual MIT/GPL";

_Static_assert(sizeof(struct warp_flow) <= 104, "the socket has no more room");

struct {
	MAP_NUMBER(type, MAP_ARRAY);
	MAP_NUMBER(map_flags, MAP_MMAPABLE);
	MAP_NUMBER(max_entries, 1);
	MAP_TYPE(key, u32);
	MAP_TYPE(value, struct warp_board);
} warp_board SEC(".maps");

struct {
	MAP_NUMBER(type, MAP_RINGBUF);
	MAP_NUMBER(max_entries, 1 << 21); /* 20,000 reports: half a second at the highest rate */
} warp_reports SEC(".maps");

WARP_INLINE struct warp_board *find_board(void)
{
	return only_entry(&warp_board);
}

WARP_INLINE struct warp_flow *flow_of(struct sock *sk)
{
	return (void *)((struct inet_connection_sock *)sk)->icsk_ca_priv;
}

WARP_INLINE void read_peer(const struct sock *sk, u64 *peer)
{
	const struct sock_common *common = &sk->__sk_common;

	if (__builtin_preserve_field_info(common->skc_v6_daddr, FIELD_EXISTS) &&
	    common->skc_family == AF_INET6) {
		peer[0] = common->skc_v6_daddr.in6_u.u6_addr32[0] |
			  (u64)common->skc_v6_daddr.in6_u.u6_addr32[1] << 32;
		peer[1] = common->skc_v6_daddr.in6_u.u6_addr32[2] |
			  (u64)common->skc_v6_daddr.in6_u.u6_addr32[3] << 32;
	} else {
		peer[0] = 0;
		peer[1] = 0xffff0000 | (u64)common->skc_daddr << 32;
	}
}

WARP_INLINE void read_local(const struct sock *sk, u64 *local)
{
	const struct sock_common *common = &sk->__sk_common;

	if (__builtin_preserve_field_info(common->skc_v6_rcv_saddr, FIELD_EXISTS) &&
	    common->skc_family == AF_INET6) {
		local[0] = common->skc_v6_rcv_saddr.in6_u.u6_addr32[0] |
			   (u64)common->skc_v6_rcv_saddr.in6_u.u6_addr32[1] << 32;
		local[1] = common->skc_v6_rcv_saddr.in6_u.u6_addr32[2] |
			   (u64)common->skc_v6_rcv_saddr.in6_u.u6_addr32[3] << 32;
	} else {
		local[0] = 0;
		local[1] = 0xffff0000 | (u64)common->skc_rcv_saddr << 32;
	}
}

/* The flow in which the socket is a leg, if it is one. Its own addresses then mean nothing. */
WARP_INLINE struct flow *spliced_flow(const struct sock *sk, u32 *side)
{
	u32 address = sk->__sk_common.skc_rcv_saddr;

	*side = side_of_leg(address);
	if (!is_leg_address(address) || sk->__sk_common.skc_num - FIRST_LEG_PORT >= (u32)MOST_INSTANCES)
		return 0;
	return flow_in(slot_of_leg(address));
}

WARP_INLINE void read_address(const struct address *address, u64 *halves)
{
	halves[0] = address->words[0] | (u64)address->words[1] << 32;
	halves[1] = address->words[2] | (u64)address->words[3] << 32;
}

WARP_INLINE void read_real_path(const struct sock *sk, struct warp_socket *socket)
{
	u32 side;
	const struct flow *spliced = spliced_flow(sk, &side);

	if (!spliced)
		return;
	const struct connection *connection = &spliced->connection;

	read_address(&spliced->key.addresses[side], socket->peer);
	socket->interface = side == OUTER ? connection->ifindex : connection->inner_ifindex;
	/* The leg's first RTT is in whole milliseconds. */
	if (connection->ends[side].rtt_us < WARP_NEAR_RTT_US)
		socket->flags |= WARP_NEAR;
}

WARP_INLINE int has_timed_out(struct sock *sk)
{
	return READ_BITS((struct inet_connection_sock *)sk, icsk_ca_state) == TCP_CA_LOSS;
}

WARP_INLINE void read_socket(struct sock *sk, struct warp_socket *socket)
{
	struct tcp_sock *tp = (void *)sk;
	u32 segment_bytes = tp->mss_cache;
	u32 in_flight = tp->packets_out - tp->sacked_out - tp->lost_out + tp->retrans_out;
	s32 peer_room_bytes = tp->snd_una + tp->snd_wnd - tp->snd_nxt;
	/* Counted down from the bytes, since packets need not be full. */
	s32 in_flight_bytes = tp->snd_nxt - tp->snd_una - tp->sacked_out * segment_bytes;
	u32 flags = 0;

	/* This ACK has just made some room, even in a window that is always full. */
	if (tp->write_seq - tp->snd_nxt >= segment_bytes)
		flags = peer_room_bytes < (s32)(tp->snd_wnd / 8 + 4 * segment_bytes)
				? WARP_RECEIVER_LIMITED
				: WARP_HUNGRY;
	if (tp->lost_out > tp->retrans_out + tp->snd_cwnd / 8)
		flags = WARP_HUNGRY;
	if (in_flight + in_flight / 16 + WARP_MIN_WINDOW >= tp->snd_cwnd)
		flags |= WARP_WINDOW_LIMITED;
	if (has_timed_out(sk))
		flags |= WARP_TIMED_OUT;
	if (tp->rtt_min.s[0].v < WARP_NEAR_RTT_US)
		flags |= WARP_NEAR;

	socket->now_us = tp->tcp_mstamp;
	read_peer(sk, socket->peer);
	socket->totals.sent_bytes = tp->bytes_sent;
	/* tp->delivered misses what is SACKed by an ACK that a later one has overtaken. */
	socket->totals.delivered_bytes =
		tp->bytes_acked + (tp->sacked_out + tp->dsack_dups) * segment_bytes;
	socket->totals.lost_packets = tp->lost;
	socket->totals.duplicate_packets = tp->dsack_dups;
	socket->totals.marked_packets = tp->delivered_ce;
	socket->totals.retransmitted_packets = tp->total_retrans;
	socket->totals.reordered_packets = tp->reord_seen;
	socket->in_flight_packets = in_flight;
	socket->in_flight_bytes = in_flight_bytes > 0 ? in_flight_bytes : 0;
	socket->unrepaired_packets = tp->lost_out > tp->retrans_out ? tp->lost_out - tp->retrans_out : 0;
	socket->sacked_packets = tp->sacked_out;
	socket->segment_bytes = segment_bytes;
	socket->srtt_us = tp->srtt_us ? tp->srtt_us >> 3 : WARP_NEAR_RTT_US;
	socket->patience_us = tp->rttvar_us;
	socket->least_patience_ms = 0;
	socket->flags = flags;
	socket->interface = sk->sk_rx_dst_ifindex;
	read_real_path(sk, socket);
	socket->window_packets = tp->snd_cwnd;
	socket->rate = sk->sk_pacing_rate;
}

WARP_INLINE void write_socket(struct sock *sk, const struct warp_socket *socket)
{
	u32 status = socket->rate == WARP_UNPACED ? SK_PACING_NONE : SK_PACING_NEEDED;

	((struct tcp_sock *)sk)->snd_cwnd = socket->window_packets;
	sk->sk_pacing_rate = warp_min(socket->rate, sk->sk_max_pacing_rate);
	/* A higher status means that the fq qdisc does the pacing. */
	if (sk->sk_pacing_status <= SK_PACING_NEEDED)
		sk->sk_pacing_status = status;
}

WARP_INLINE void submit(void *record, const struct warp_board *board)
{
	bpf_ringbuf_submit(record, board->reader_sleeps ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}

/* Sent as the flow opens, so the answer is usually there before its first byte. */
WARP_INLINE void introduce(struct sock *sk, const struct warp_socket *socket,
			   struct warp_board *board)
{
	struct warp_introduction *record;
	const struct flow *spliced;
	u32 side;

	if (!warp_is_stranger(flow_of(sk), board))
		return;
	record = bpf_ringbuf_reserve(&warp_reports, sizeof(*record), 0);
	if (!record)
		return;
	record->time_us = socket->now_us;
	record->peer[0] = socket->peer[0];
	record->peer[1] = socket->peer[1];
	read_local(sk, record->local);
	record->flow_id = warp_id_of(flow_of(sk), board);
	record->peer_port = __builtin_bswap16(sk->__sk_common.skc_dport);
	record->local_port = sk->__sk_common.skc_num;
	spliced = spliced_flow(sk, &side);
	if (spliced) {
		read_address(&spliced->key.addresses[side ^ 1], record->local);
		record->local_port = swap16(spliced->key.ports[side ^ 1]);
	}
	record->is_near = socket->flags & WARP_NEAR;
	submit(record, board);
}

/* When the ring is full the span grows, and the next ACK tries again. */
WARP_INLINE void send_report(struct warp_flow *flow, const struct warp_socket *socket,
			     struct warp_board *board)
{
	struct warp_report *report = bpf_ringbuf_reserve(&warp_reports, sizeof(*report), 0);

	if (!report)
		return;
	warp_write_report(flow, socket, board, report);
	submit(report, board);
}

SEC("struct_ops/warp_init")
int warp_init(u64 *arguments)
{
	struct sock *sk = (void *)arguments[0];
	struct warp_board *board = find_board();
	struct warp_socket socket;
	u32 side;
	const struct flow *spliced = spliced_flow(sk, &side);

	if (!board)
		return 0;
	/* Repair mode cannot restore that the ends have agreed on ECN. */
	if (spliced && spliced->connection.features & HAS_ECN)
		((struct tcp_sock *)sk)->ecn_flags = TCP_ECN_OK;
	read_socket(sk, &socket);
	warp_on_open(flow_of(sk), &socket, board);
	introduce(sk, &socket, board);
	write_socket(sk, &socket);
	return 0;
}

SEC("struct_ops/warp_release")
int warp_release(u64 *arguments)
{
	struct sock *sk = (void *)arguments[0];
	struct warp_flow *flow = flow_of(sk);
	struct warp_board *board = find_board();
	struct warp_socket socket;

	if (!board || !flow->id)
		return 0;
	read_socket(sk, &socket);
	socket.flags = WARP_CLOSED;
	send_report(flow, &socket, board);
	flow->id = 0;
	return 0;
}

SEC("struct_ops/warp_wake")
int warp_wake(u64 *arguments)
{
	struct sock *sk = (void *)arguments[0];
	struct warp_board *board;
	struct warp_socket socket;

#ifndef WARP_TX_START_HOOK
	if ((u32)arguments[1] != CA_EVENT_TX_START)
		return 0;
#endif
	/* A local request and its reply pay for nothing more. */
	if (sk->sk_pacing_status == SK_PACING_NONE)
		return 0;
	board = find_board();
	/* After a timeout nothing is in flight either, and the kernel sends one packet. */
	if (!board || ((struct tcp_sock *)sk)->packets_out)
		return 0;
	read_socket(sk, &socket);
	warp_on_wake(flow_of(sk), &socket, board);
	write_socket(sk, &socket);
	return 0;
}

SEC("struct_ops/warp_rtt")
int warp_rtt(u64 *arguments)
{
	struct tcp_sock *tp = (void *)arguments[0];
	s32 rtt_us = ((const struct ack_sample *)arguments[1])->rtt_us;

	/* RACK's newest packet was delivered by this very ACK. */
	if (rtt_us < 0 && tp->rack.mstamp + tp->rack.rtt_us == tp->tcp_mstamp &&
	    warp_can_time_repairs(tp->reord_seen, tp->delivered, has_timed_out((void *)tp)))
		rtt_us = tp->rack.rtt_us;
	if (rtt_us >= 0)
		warp_on_rtt(flow_of((void *)tp), tp->tcp_mstamp, rtt_us, tp->srtt_us >> 3,
			    READ_BITS(tp, rx_opt.saw_tstamp) ? tp->rx_opt.rcv_tsval : 0);
	return 0;
}

SEC("struct_ops/warp_ack")
int warp_ack(u64 *arguments)
{
	struct sock *sk = (void *)arguments[0];
	struct warp_flow *flow = flow_of(sk);
	struct warp_board *board = find_board();
	struct warp_socket socket;

	/* The ACK that completes a handshake comes before init. */
	if (!board || !flow->opened)
		return 0;
	read_socket(sk, &socket);
	if (warp_on_ack(flow, &socket, board)) {
		introduce(sk, &socket, board);
		send_report(flow, &socket, board);
	}
	write_socket(sk, &socket);
	if (socket.least_patience_ms) {
		int least_us = socket.least_patience_ms * 1000;

		bpf_setsockopt(sk, SOL_TCP, TCP_BPF_RTO_MIN, &least_us, sizeof(least_us));
	}
	return 0;
}

/* The law sets the window on every ACK, so the kernel's own reductions have no say. */
SEC("struct_ops/warp_ssthresh")
u32 warp_ssthresh(u64 *arguments)
{
	return ((struct tcp_sock *)arguments[0])->snd_ssthresh;
}

SEC("struct_ops/warp_undo")
u32 warp_undo(u64 *arguments)
{
	struct tcp_sock *tp = (void *)arguments[0];

	return warp_max(tp->snd_cwnd, tp->prior_cwnd);
}

/* A window in flight, one held behind a loss, and one queued. */
SEC("struct_ops/warp_sndbuf")
u32 warp_sndbuf(u64 *arguments)
{
	return 3;
}

SEC(".struct_ops")
struct tcp_congestion_ops warp = {
	.init = (void *)warp_init,
	.release = (void *)warp_release,
	.ssthresh = (void *)warp_ssthresh,
	.undo_cwnd = (void *)warp_undo,
	.sndbuf_expand = (void *)warp_sndbuf,
	.pkts_acked = (void *)warp_rtt,
	.cong_control = (void *)warp_ack,
#ifdef WARP_TX_START_HOOK
	.cwnd_event_tx_start = (void *)warp_wake,
#else
	.cwnd_event = (void *)warp_wake,
#endif
	.name = "warp_unnamed___", /* the loader writes a name of its own here */
};
