/* Counts each peer's loss, reordering and delay, as the filter of a packet socket that keeps nothing.
 *
 * It looks where the splice would be, so it sees the same addresses, and a routed packet once.
 * docs/watching.md has the method. */
#include "../splice/rule.h"
#include "stream.h"

#define MOST_CONNECTIONS 16384
#define MOST_PEERS 2048
#define MOST_DEVICES 4096
/* After this a stream may move to another device. Until then, one that shows it too is stacked. */
#define DEVICE_HOLD_US 1000000

enum { PACKET_HOST = 0, PACKET_OTHERHOST = 3, PACKET_OUTGOING = 4 };

struct ends {
	struct address near, far;
	u16 near_port, far_port;
};

struct watched {
	struct stream upload, download;
	struct round_trip trip;
	u32 first_sequence, policy_number;
	u8 is_inbound, is_listed;
	/* A gateway forwards it, or a sidecar's host is its end. Only a packet that leaves can tell. */
	u8 is_ours;
};

struct peer {
	struct counts upload, download;
};

/* warpproxy/watch/tap.py writes it. The rules of `bypass` come before those of `accelerate`. */
struct policy {
	u32 number, is_sidecar, bypass_rules, rules;
};

MAP(watch_flows, MAP_LRU_HASH, 0, MOST_CONNECTIONS, struct ends, struct watched);
/* The proxy empties it once a second. */
MAP(watch_peers, MAP_HASH, 0, MOST_PEERS, struct address, struct peer);
MAP(watch_devices, MAP_HASH, 0, MOST_DEVICES, u32, u8);
MAP(watch_policy, MAP_ARRAY, 0, 1, u32, struct policy);
MAP(watch_rules, MAP_ARRAY, 0, MOST_RULES, u32, struct rule);
/* Never written: zeros for a connection or a peer, which are too large for the stack. */
MAP(watch_blank, MAP_ARRAY, 0, 1, u32, struct watched);

struct search {
	struct addresses addresses;
	u32 traits, found;
};

static long try_rule(u32 index, struct search *search)
{
	u32 key = index;
	const struct rule *rule = bpf_map_lookup_elem(&watch_rules, &key);

	if (!rule || !matches(rule, &search->addresses, search->traits, BOTH_SIDES))
		return 0;
	search->found = index + 1;
	return 1;
}

CHECKED_ONCE int is_listed(const struct ends *ends, u32 version, u32 is_inbound)
{
	const struct policy *policy = only_entry(&watch_policy);

	if (!ends || !policy)
		return 0;
	struct search search = { .traits = version << VERSION_SHIFT };

	search.traits |= is_inbound ? swap16(ends->near_port) | IS_INBOUND : swap16(ends->far_port);
	/* As the splice sees them: a gateway's outer end is on its LAN. */
	search.addresses.of[OUTER] = *(policy->is_sidecar ? &ends->far : &ends->near);
	search.addresses.of[INNER] = *(policy->is_sidecar ? &ends->near : &ends->far);
	bpf_loop(policy->rules, try_rule, &search, 0);
	return search.found > policy->bypass_rules;
}

INLINE void *made(void *map, const void *key, u64 flags)
{
	const struct watched *blank = only_entry(&watch_blank);

	if (blank)
		bpf_map_update_elem(map, key, blank, flags);
	return bpf_map_lookup_elem(map, key);
}

/* False if another device has shown the packet already. */
CHECKED_ONCE int follow(struct stream *stream, const struct sighting *seen, u32 device)
{
	if (!stream || !seen)
		return 0;
	u32 is_syn = !!(seen->packet.tcp.flags & TCP_SYN), start = seen->packet.sequence + is_syn;

	if (stream->is_started && stream->device != device && seen->now_us - stream->seen_us < DEVICE_HOLD_US)
		return 0;
	if (is_syn) {
		/* The answer to a repeated one could be for either. */
		stream->is_timing = stream->is_ack_prompt = !stream->is_started;
		stream->timed_to = start;
		stream->timed_us = seen->now_us;
	}
	if (!stream->is_started || start - stream->next + LONGEST_GAP_BYTES > 2 * LONGEST_GAP_BYTES)
		stream->next = start;
	stream->is_started = 1;
	stream->device = device;
	stream->seen_us = seen->now_us;
	return 1;
}

INLINE void count(struct watched *flow, struct peer *peer, const struct sighting *seen, int is_upload)
{
	u32 has_data = seen->packet.payload_bytes && !(seen->packet.tcp.flags & TCP_SYN);
	u32 has_ack = seen->packet.tcp.flags & TCP_ACK;

	if (is_upload) {
		if (has_ack)
			on_ack(&flow->download, seen, &flow->trip, &peer->download, 0);
		if (has_data)
			on_data(&flow->upload, seen, &flow->trip, &peer->upload, 1);
		await_echo(&flow->download, seen);
		return;
	}
	if (has_ack)
		on_ack(&flow->upload, seen, &flow->trip, &peer->upload, 1);
	if (has_data) {
		on_echo(&flow->download, seen, &flow->trip, &peer->download);
		on_data(&flow->download, seen, &flow->trip, &peer->download, 0);
	}
}

CHECKED_ONCE int on_packet(const struct sighting *seen, u32 device, u32 is_upload, u32 is_leaving)
{
	const struct policy *policy = only_entry(&watch_policy);

	if (!seen || !policy)
		return 0;
	const struct packet *packet = &seen->packet;
	const struct ip *ip = &packet->ip;
	struct ends ends = { ip->source, ip->destination, packet->tcp.source_port, packet->tcp.destination_port };

	if (!is_upload)
		ends = (struct ends){ ip->destination, ip->source, packet->tcp.destination_port, packet->tcp.source_port };
	struct watched *flow = bpf_map_lookup_elem(&watch_flows, &ends);
	int is_opening = (packet->tcp.flags & (TCP_SYN | TCP_ACK)) == TCP_SYN;

	if (is_opening ? !flow || flow->first_sequence != packet->sequence : !flow && is_leaving) {
		if (!(flow = made(&watch_flows, &ends, 0)))
			return 0;
		flow->first_sequence = packet->sequence;
		/* Without the handshake, the lower port is taken for the server's. */
		flow->is_inbound = is_opening ? !is_upload : swap16(ends.near_port) < swap16(ends.far_port);
	}
	if (!flow)
		return 0;
	if (flow->policy_number != policy->number) {
		flow->policy_number = policy->number;
		flow->is_listed = is_listed(&ends, ip->version, flow->is_inbound);
	}
	if (is_leaving)
		flow->is_ours = 1;
	if (!follow(is_upload ? &flow->upload : &flow->download, seen, device) || !flow->is_listed || !flow->is_ours)
		return 0;
	struct peer *peer = bpf_map_lookup_elem(&watch_peers, &ends.far) ?: made(&watch_peers, &ends.far, ONLY_IF_NEW);

	if (peer)
		count(flow, peer, seen, is_upload);
	return 0;
}

SEC("socket")
int watch(struct __sk_buff *skb)
{
	const struct policy *policy = only_entry(&watch_policy);
	u32 device = skb->ifindex, is_leaving = skb->pkt_type == PACKET_OUTGOING;
	struct sighting seen = {};

	if (!policy || !bpf_map_lookup_elem(&watch_devices, &device))
		return 0;
	/* A sidecar leaves out what its host only routes, and a gateway what its host sends itself. */
	if (is_leaving ? (skb->ingress_ifindex == 0) != policy->is_sidecar :
			 skb->pkt_type != PACKET_HOST && skb->pkt_type != PACKET_OTHERHOST)
		return 0;
	if (!read_ip(skb, 0, version_of(skb), &seen.packet.ip) || !read_tcp(skb, &seen.packet) ||
	    seen.packet.tcp.flags & TCP_RST)
		return 0;
	read_sacks(skb, &seen);
	seen.now_us = clock_us();
	on_packet(&seen, device, is_leaving == policy->is_sidecar, is_leaving);
	return 0;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
