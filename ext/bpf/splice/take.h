/* A packet of an end, on its way to the leg that faces it. */
#ifndef SPLICE_TAKE_H
#define SPLICE_TAKE_H

#include "download.h"
#include "handshake.h"
#include "rewrite.h"
#include "stamps.h"

/* Under the least retransmission timeout, so that the first copy of a held packet goes direct. */
enum { LONGEST_JOIN_MS = 190 };
/* A proxy that has been silent for this long is not waited for. */
enum { GIVEN_UP_MS = 3000 };

struct inet_connection_sock {
	u32 icsk_user_timeout;
} __attribute__((preserve_access_index));

INLINE int is_a_leg(struct __sk_buff *skb, const struct settings *settings)
{
	struct bpf_sock *sk = skb->sk;

	return sk && sk->src_port == settings->leg_port && is_leg_address(sk->src_ip4);
}

/* Whether a number is no further from `mark` than the receiver on `side` lets a window be. */
INLINE int is_near(u32 number, u32 mark, const struct flow *flow, u32 side)
{
	u32 window_bytes = 0xffffu << flow->connection.ends[side].window_scale;

	return number - mark + window_bytes <= 2 * window_bytes;
}

/* The leg checks each packet for itself. This keeps a blind forgery out of what we learn. */
INLINE int is_plausible(const struct flow *flow, const struct packet *packet, u32 side)
{
	const struct leg *leg = &flow->legs[side];

	return packet->tcp.flags & TCP_ACK && is_near(packet->sequence, leg->promised, flow, !side) &&
	       is_near(packet->acknowledged, leg->sent, flow, side);
}

INLINE void follow_route(struct __sk_buff *skb, const struct arrival *arrival,
			 struct connection *connection, u32 side)
{
	u32 ifindex = connection->ifindex;

	if (ifindex != skb->ifindex && ((side == INNER && arrival->packet.payload_bytes) ||
					!bpf_map_lookup_elem(&splice_links, &ifindex)))
		move_here(skb, arrival, connection, side);
}

INLINE void learn(struct __sk_buff *skb, const struct arrival *arrival, struct flow *flow, u32 side)
{
	const struct packet *packet = &arrival->packet;
	struct end *end = &flow->connection.ends[side];
	struct leg *leg = &flow->legs[side];

	follow_route(skb, arrival, &flow->connection, side);
	learn_looks(skb, arrival, &flow->connection, side);
	learn_stamp(end, &packet->tcp);
	if (packet->payload_bytes && side == far_side(arrival->settings))
		note_download(arrival, flow, side);
	leg->heard++;
	leg->heard_acks += !packet->payload_bytes;
	if (!is_before(packet->acknowledged, end->acknowledged)) {
		end->acknowledged = packet->acknowledged;
		end->window = swap16(packet->tcp.window);
		if (packet->acknowledged == leg->sent)
			leg->is_resending = 0;
	}
	/* It has had data that we did not send: the connection has found a way around us. */
	if (is_before(leg->sent, packet->acknowledged))
		change_state(flow, JOINED, LEAVING);
	if (packet->tcp.flags & TCP_FIN) {
		leg->fin_sequence = packet->sequence + packet->payload_bytes;
		leg->has_fin = 1;
	}
	/* Repair mode cannot turn on a leg's ECN, so marks are echoed here. */
	if (packet->tcp.flags & TCP_CWR)
		leg->owes_ece = 0;
	if ((packet->ip.service & ECN_BITS) == ECN_BITS && flow->connection.features & HAS_ECN)
		leg->owes_ece = 1;
	if (side == INNER && packet->payload_bytes && arrival->settings->is_sidecar) {
		struct bpf_sock *sk = skb->sk;
		struct inet_connection_sock *application = sk ? bpf_skc_to_tcp_sock(sk) : 0;

		if (application)
			flow->user_timeout_ms = application->icsk_user_timeout;
	}
}

/* The other end is about to see this end's own timestamp, so ours must not be older. */
INLINE void show_directly(struct flow *flow, u32 side)
{
	flow->legs[!side].shown_tsval = flow->connection.ends[side].tsval;
}

INLINE int is_keepalive(const struct flow *flow, const struct packet *packet, u32 side)
{
	return packet->sequence + 1 == flow->legs[side].promised && packet->payload_bytes <= 1 &&
	       !(packet->tcp.flags & (TCP_FIN | TCP_RST | TCP_SYN));
}

/* Whether the other end waits for this very ACK: of its keepalive, or of its FIN. */
INLINE int is_awaited(struct flow *flow, const struct packet *packet, u32 side, u32 acknowledged)
{
	struct leg *leg = &flow->legs[side], *other = &flow->legs[!side];
	int is_answer = leg->owes_answer && is_settled(flow);

	leg->owes_answer = 0;
	if (packet->payload_bytes || packet->tcp.flags & (TCP_FIN | TCP_RST | TCP_SYN))
		return 0;
	return is_answer || (other->has_fin && packet->acknowledged == other->fin_sequence + 1 &&
			     packet->acknowledged != acknowledged);
}

INLINE int is_still_wanted(const struct arrival *arrival, struct flow *flow)
{
	const struct settings *settings = arrival->settings;

	if (flow->policy_number != settings->policy_number) {
		flow->policy_number = settings->policy_number;
		if (listed_as(arrival, flow->connection.client) != CARRIED)
			return 0;
	}
	return lease_age_ms(settings) <= GIVEN_UP_MS;
}

/* Returns the state after what time, the policy and this packet have settled. */
INLINE u32 advance(const struct arrival *arrival, struct flow *flow)
{
	u32 state = *(volatile u32 *)&flow->state;

	if (state < JOINED && (s32)(clock_ms() - flow->asked_ms) > LONGEST_JOIN_MS)
		change_state(flow, state, state == JOINING ? GONE : JOINED);
	if (state == JOINED && !is_still_wanted(arrival, flow))
		change_state(flow, JOINED, LEAVING);
	if (*(volatile u32 *)&flow->state == LEAVING && is_settled(flow))
		change_state(flow, LEAVING, GONE);
	return *(volatile u32 *)&flow->state;
}

/* The most that a leaving flow acknowledges: what it has promised, or the far end has. */
INLINE u32 last_promise(const struct flow *flow, u32 side)
{
	u32 promised = flow->legs[side].promised, far = flow->connection.ends[!side].acknowledged;

	return is_before(promised, far) ? far : promised;
}

/* The end of a leaving flow sees its peer's window, so its ACKs may lie outside the leg's.
 * A probe lies before both windows, and stays there to be answered. */
INLINE void fit_ack_to_leg(const struct flow *flow, u32 side, struct packet *packet)
{
	if (!packet->payload_bytes && !(packet->tcp.flags & (TCP_FIN | TCP_RST)) &&
	    !is_before(packet->sequence, last_promise(flow, side)))
		packet->sequence = flow->legs[side].received;
}

/* `leg_number` is the host's part of the leg's address. */
CHECKED_ONCE int hand_to_leg(struct __sk_buff *skb, struct packet *packet, u32 leg_number,
			     u32 link_bytes, int is_held)
{
	struct flow *flow = flow_in(leg_number >> 1);
	const struct settings *settings = only_entry(&splice_settings);

	if (!packet || !flow || !settings)
		return DROP;
	struct sums before = sums_before(packet);
	struct notice notice = {};
	u32 version = version_of(skb), side = leg_number & 1;
	s32 surplus_bytes = packet->ip.payload_at - link_bytes - ip_header_bytes(version);

	packet->ip.source = mapped(flow->legs[side].peer);
	packet->ip.destination = mapped(swap32(LEG_NETWORK | leg_number));
	packet->tcp.destination_port = swap16(settings->leg_port);
	packet->tcp.sequence = swap32(packet->sequence);
	stamp_incoming(flow, side, packet);
	if (is_held) {
		notice = (struct notice){ .slot = leg_number >> 1, .leg_port = settings->leg_port };
		__sync_fetch_and_add(&flow->held_packets, 1);
	}
	if (fit_for_loopback(skb, link_bytes) ||
	    (version == 6 && bpf_skb_change_proto(skb, ethertype_of(4), 0)) ||
	    (surplus_bytes && bpf_skb_adjust_room(skb, -surplus_bytes, AFTER_IP_HEADER, 0)) ||
	    rewrite(skb, packet, 4, before, surplus_bytes) ||
	    write_ethernet(skb, &notice, is_held ? swap16(ETHERTYPE_HELD) : ethertype_of(4)))
		return DROP;
	return bpf_redirect(LOOPBACK_DEVICE, TO_INGRESS);
}

INLINE int take(struct __sk_buff *skb, struct arrival *arrival, struct flow *flow, u32 side)
{
	struct packet *packet = &arrival->packet;
	u32 acknowledged = flow->connection.ends[side].acknowledged;
	int is_believed = !(packet->tcp.flags & TCP_SYN) && is_plausible(flow, packet, side);

	/* Two tunnels may hold the same addresses and ports. After a handover, the numbers fit. */
	if (arrival->key.is_tunnelled && !is_believed &&
	    arrival->tunnel.id != flow->connection.ends[side].tunnel.id)
		return NEXT;
	if (is_believed)
		learn(skb, arrival, flow, side);
	if (packet->tcp.flags & TCP_RST ? is_near(packet->sequence, flow->legs[side].promised, flow, !side)
					: is_believed && flow->has_reset)
		flow->has_reset = packet->tcp.flags & TCP_RST;
	u32 state = advance(arrival, flow);

	if (state == GONE)
		return NEXT;
	if (is_believed && state == JOINED && is_keepalive(flow, packet, side) && is_settled(flow)) {
		flow->legs[!side].owes_answer = 1;
		show_directly(flow, side);
		return NEXT;
	}
	if (is_believed && state != BROKEN && is_awaited(flow, packet, side, acknowledged)) {
		show_directly(flow, side);
		skb->tc_index = SENT_BY_US;
		bpf_clone_redirect(skb, skb->ifindex, onward_from(side));
		skb->tc_index = 0;
	}
	if (is_believed && state == LEAVING)
		fit_ack_to_leg(flow, side, packet);
	if (packet->payload_bytes)
		count(CARRIED, 0, packet->payload_bytes);
	return hand_to_leg(skb, packet, arrival->slot << 1 | side, arrival->interface->link_bytes,
			   state < JOINED);
}

#endif
