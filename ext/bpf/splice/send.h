/* A packet of a leg, on its way to the end that it faces. */
#ifndef SPLICE_SEND_H
#define SPLICE_SEND_H

#include "gtp.h"
#include "take.h"

/* A leg resets its peer when the proxy dies. The ends need hear of that only if bytes are lost. */
INLINE u32 on_death(struct flow *flow, u32 state)
{
	change_state(flow, state, LEAVING);
	change_state(flow, LEAVING, is_settled(flow) ? GONE : BROKEN);
	return *(volatile u32 *)&flow->state;
}

/* Lowers an ACK to what we may promise. False if the packet must not leave. */
INLINE int limit_promise(struct flow *flow, u32 side, u32 state, struct tcp_header *tcp)
{
	struct leg *leg = &flow->legs[side];
	const struct end *spoken = &flow->connection.ends[!side];
	u32 offered = swap32(tcp->acknowledged), promised = leg->promised, most = offered;

	leg->received = offered;
	if (state >= LEAVING) {
		most = last_promise(flow, side);
		/* An end numbers its ACKs by this window. With any other, its peer could refuse them
		 * when the two meet again. */
		tcp->window = swap16(spoken->window);
	} else if (leg->has_fin && offered == leg->fin_sequence + 1 && offered != spoken->acknowledged) {
		most = leg->fin_sequence;
	}
	if (is_before(most, offered)) {
		tcp->acknowledged = swap32(most);
		/* Ends the options before any SACK, which would acknowledge the rest after all. */
		tcp->next_option = 0;
	}
	if (state >= LEAVING || !is_before(promised, most))
		return 1;
	/* Whoever sets LEAVING then reads `promised`. Either they see this, or we see them. */
	__sync_lock_test_and_set(&leg->promised, most);
	if (*(volatile u32 *)&flow->state < LEAVING)
		return 1;
	leg->promised = promised;
	return 0;
}

INLINE void note_sent(struct flow *flow, u32 side, const struct packet *packet)
{
	struct leg *leg = &flow->legs[side];
	u32 end = packet->sequence + packet->payload_bytes + (packet->tcp.flags & TCP_FIN);

	if (end != packet->sequence && is_before(packet->sequence, leg->sent))
		note_resend(flow, side, packet);
	if (is_before(leg->sent, end))
		leg->sent = end;
}

/* Nobody repeats a reset, and an end takes only one with the very number that it expects. */
INLINE void repeat_reset(struct __sk_buff *skb, const struct flow *flow, u32 side, u32 sequence)
{
	u32 at = ETHERNET_BYTES + ip_header_bytes(flow->key.version);
	u32 expected = swap32(flow->connection.ends[side].acknowledged);

	bpf_clone_redirect(skb, flow->connection.ifindex, onward_from(!side));
	bpf_clone_redirect(skb, flow->connection.ifindex, onward_from(!side));
	bpf_skb_store_bytes(skb, at + 4, &expected, sizeof expected, 0);
	bpf_l4_csum_replace(skb, at + TCP_CHECKSUM_AT, sequence, expected, sizeof expected);
	bpf_clone_redirect(skb, flow->connection.ifindex, onward_from(!side));
}

INLINE int send(struct __sk_buff *skb, struct packet *packet, struct flow *flow, u32 side,
		const struct settings *settings)
{
	int is_from_socket = is_a_leg(skb, settings);
	const struct end *spoken = &flow->connection.ends[!side];
	struct leg *leg = &flow->legs[side];
	struct tcp_header *tcp = &packet->tcp;
	struct ip *ip = &packet->ip;
	struct sums before = sums_before(packet);
	u32 leg_address = ip->source.words[3], leg_port = swap16(tcp->source_port);
	u32 state = *(volatile u32 *)&flow->state, version = flow->key.version;

	if (state < REPLAYING || tcp->flags & TCP_SYN || ip->destination.words[3] != leg->peer)
		return DROP;
	if (tcp->flags & TCP_RST && state < GONE && is_from_socket)
		state = on_death(flow, state);
	if (state == BROKEN) {
		/* What a leg in TIME_WAIT still says. */
		if (packet->payload_bytes)
			return DROP;
		tcp->flags = (tcp->flags & TCP_ACK) | TCP_RST;
	} else if (tcp->flags & TCP_RST || (state == GONE && is_from_socket) ||
		   !limit_promise(flow, side, state, tcp)) {
		return DROP;
	} else {
		note_sent(flow, side, packet);
	}
	if (leg->owes_ece)
		tcp->flags |= TCP_ECE;
	tcp->source_port = flow->key.ports[!side];
	stamp_outgoing(flow, side, tcp);
	if (state < LEAVING && side == far_side(settings))
		offer_window(settings, flow, side, tcp);
	ip->source = flow->key.addresses[!side];
	ip->destination = flow->key.addresses[side];
	ip->label = spoken->label;
	ip->service = spoken->service | (ip->service & ECN_BITS);
	ip->hops = spoken->hops;
	/* The kernel clears it on a path that is too narrow for discovery. */
	ip->fragment &= spoken->fragment;
	if ((version == 6 && bpf_skb_change_proto(skb, ethertype_of(6), 0)) ||
	    rewrite(skb, packet, version, before, 0))
		return DROP;
	if (flow->key.is_tunnelled)
		return wrap(skb, &spoken->tunnel, leg_address, leg_port, ip);
	if (fit_for_interface(skb, &flow->connection, !side, version))
		return DROP;
	if (state == BROKEN && is_from_socket && owes_bytes(flow))
		repeat_reset(skb, flow, side, tcp->sequence);
	return bpf_redirect(flow->connection.ifindex, onward_from(!side));
}

#endif
