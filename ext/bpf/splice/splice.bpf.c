/* Splices the proxy into an interface, below the host's stack. flow.h has the picture.
 *
 * Two programs at each interface take the ends' packets, and one at lo sends the legs'. They are
 * tc filters, which outlive the process, so that a crash can be told to the ends that it harms. */
#include "icmp.h"
#include "join.h"
#include "send.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

INLINE struct flow *find_flow(struct arrival *arrival)
{
	u32 *found = bpf_map_lookup_elem(&splice_slots, &arrival->key);

	if (!found)
		return 0;
	arrival->slot = *found;
	struct flow *flow = flow_in(arrival->slot);

	return flow && flow->state != GONE && flow->state != FREE ? flow : 0;
}

/* A SYN always passes: only the ends know whether it starts a new connection. */
INLINE int passes_as_syn(struct __sk_buff *skb, const struct arrival *arrival, struct flow *flow,
			 u32 side)
{
	if (!(arrival->packet.tcp.flags & TCP_ACK)) {
		if (arrival->interface->is_wanted)
			on_syn(skb, arrival, side);
		/* The answer of an end that still has the old connection. */
		if (flow)
			flow->legs[!side].owes_answer = 1;
		return 1;
	}
	/* The server has missed the handshake's last ACK, and the leg sends another. */
	if (flow && arrival->packet.sequence + 1 == flow->connection.ends[side].first_sequence)
		return 0;
	if (on_syn_ack(skb, arrival, side) && flow &&
	    (!arrival->key.is_tunnelled || arrival->tunnel.id == flow->connection.ends[side].tunnel.id)) {
		/* Both ends have forgotten the old one. */
		u32 state = *(volatile u32 *)&flow->state;

		if (state >= JOINING)
			change_state(flow, state, GONE);
	}
	return 1;
}

/* A segment that no flow takes. Returns whether one does now. */
INLINE int may_have_joined(struct __sk_buff *skb, struct arrival *arrival, u32 side, u32 *outcome)
{
	const struct packet *packet = &arrival->packet;
	struct connection *connection = bpf_map_lookup_elem(&splice_open, &arrival->key);

	if (!(packet->tcp.flags & TCP_ACK) || packet->tcp.flags & TCP_RST) {
		*outcome = NOT_OURS;
		return 0;
	}
	if (!connection) {
		connection = bpf_map_lookup_elem(&splice_opening, &arrival->key);
		/* The last ACK may have moved it just now, on another core than the first data's. */
		connection = connection ? complete(arrival, connection, side)
					: bpf_map_lookup_elem(&splice_open, &arrival->key);
		/* Or the first data has overtaken it, and we have just opened it a second time. */
		if (connection && find_flow(arrival)) {
			bpf_map_delete_elem(&splice_open, &arrival->key);
			return 1;
		}
	}
	/* Another core may have joined it since we looked. */
	if (!connection) {
		*outcome = MID_STREAM;
		return 1;
	}
	if (connection->outcome == CARRIED && on_open_connection(skb, arrival, connection, side))
		return 1;
	*outcome = connection->outcome;
	return 0;
}

INLINE int on_interface(struct __sk_buff *skb, u32 side)
{
	struct arrival arrival = {};
	struct packet *packet = &arrival.packet;
	u32 ifindex = skb->ifindex, version = version_of(skb), outcome = CARRIED;

	if (skb->tc_index == SENT_BY_US) {
		skb->tc_index = 0;
		return NEXT;
	}
	if (!version)
		return NEXT;
	struct settings *settings = arrival.settings = only_entry(&splice_settings);
	struct interface *interface = arrival.interface = bpf_map_lookup_elem(&splice_links, &ifindex);

	if (!settings || !interface || !read_ip(skb, interface->link_bytes, version, &packet->ip))
		return NEXT;
	if (skb->vlan_present) {
		/* A sidecar meets it again, untagged, at the VLAN's own interface. */
		if (settings->is_sidecar && skb->vlan_tci & 0xfff)
			return NEXT;
		arrival.key.vlan = skb->vlan_tci & 0xfff;
	}
	if (packet->ip.protocol == PROTOCOL_UDP) {
		u32 at = settings->unwraps_gtp ? read_tunnel(skb, &packet->ip, &arrival.tunnel) : 0;

		if (!at || !read_ip(skb, at, packet->ip.version, &packet->ip))
			return NEXT;
		arrival.key.is_tunnelled = 1;
	}
	if (packet->ip.protocol == PROTOCOL_ICMP || packet->ip.protocol == PROTOCOL_ICMPV6)
		return on_icmp(skb, &arrival, side);
	/* A leg's packet passes each interface that lies beneath its flow's. */
	if (!read_tcp(skb, packet) || (side == INNER && !skb->ingress_ifindex && is_a_leg(skb, settings)))
		return NEXT;
	arrival.key.version = packet->ip.version;
	arrival.key.addresses[side] = packet->ip.source;
	arrival.key.addresses[!side] = packet->ip.destination;
	arrival.key.ports[side] = packet->tcp.source_port;
	arrival.key.ports[!side] = packet->tcp.destination_port;

	struct flow *flow = find_flow(&arrival);

	if (packet->tcp.flags & TCP_SYN && passes_as_syn(skb, &arrival, flow, side))
		return NEXT;
	if (!flow && may_have_joined(skb, &arrival, side, &outcome)) {
		flow = find_flow(&arrival);
		if (!flow && outcome == CARRIED)
			return DROP;
	}
	if (flow)
		return take(skb, &arrival, flow, side);
	if (packet->payload_bytes)
		count(outcome, 0, packet->payload_bytes);
	return NEXT;
}

SEC("tc")
int splice_ingress(struct __sk_buff *skb)
{
	return on_interface(skb, OUTER);
}

SEC("tc")
int splice_egress(struct __sk_buff *skb)
{
	return on_interface(skb, INNER);
}

/* At lo's egress. */
SEC("tc")
int splice_send(struct __sk_buff *skb)
{
	struct packet packet = {};

	if (version_of(skb) != 4 || !read_ip(skb, ETHERNET_BYTES, 4, &packet.ip))
		return NEXT;
	u32 address = packet.ip.source.words[3];
	struct settings *settings = only_entry(&splice_settings);

	if (!is_leg_address(address) || !settings || !read_tcp(skb, &packet) ||
	    swap16(packet.tcp.source_port) != settings->leg_port)
		return NEXT;
	struct flow *flow = flow_in(slot_of_leg(address));

	return flow ? send(skb, &packet, flow, side_of_leg(address), settings) : DROP;
}

/* At lo's ingress, and only with GTP-U. */
SEC("tc")
int splice_wrapped(struct __sk_buff *skb)
{
	struct settings *settings = only_entry(&splice_settings);
	u32 leg_port = 0;

	if (skb->tc_index != WRAPPED_BY_US || !settings)
		return NEXT;
	bpf_skb_load_bytes(skb, 4, &leg_port, sizeof leg_port);
	return leg_port == settings->leg_port ? finish_wrapping(skb) : NEXT;
}
