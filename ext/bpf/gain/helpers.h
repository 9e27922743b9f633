/* What the meter needs of the kernel's stable interface, and the reading of a TCP packet. */
#ifndef GAIN_HELPERS_H
#define GAIN_HELPERS_H

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define MAP_NUMBER(name, value) int(*name)[value]
#define MAP_TYPE(name, type) type *name

enum { MAP_ARRAY = 2, MAP_LRU_HASH = 9, MAP_QUEUE = 22 };
enum { PACKET_HOST = 0, PACKET_OUTGOING = 4, LOOPBACK_DEVICE = 1, PROTOCOL_TCP = 6 };
enum { TCP_FIN = 1, TCP_SYN = 2, TCP_RST = 4, TCP_PSH = 8, TCP_ACK = 16 };

struct __sk_buff {
	u32 len, pkt_type, mark, queue_mapping, protocol, vlan[3], priority, ingress_ifindex, ifindex;
	u32 unused[33];
	u32 gso_size;
};

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_map_update_elem)(void *map, const void *key, const void *value,
					 u64 flags) = (void *)2;
static long (*const bpf_map_delete_elem)(void *map, const void *key) = (void *)3;
static u64 (*const bpf_ktime_get_ns)(void) = (void *)5;
static long (*const bpf_skb_load_bytes)(const void *skb, u32 offset, void *to,
					u32 length) = (void *)26;
static long (*const bpf_map_push_elem)(void *map, const void *value, u64 flags) = (void *)87;
static long (*const bpf_for_each_map_elem)(void *map, void *callback, void *context,
					   u64 flags) = (void *)164;

/* IPv4 is mapped into IPv6. */
struct address {
	u32 words[4];
};

struct packet {
	struct address source, destination;
	u16 source_port, destination_port;
	u32 sequence, acknowledged, payload_bytes;
	/* The size of the segments that this packet stands for, or 0 if it is one. */
	u32 segment_bytes;
	u8 flags;
};

/* Returns the length of the IP header, or 0 unless a whole TCP segment follows it. */
INLINE u32 read_ip(struct __sk_buff *skb, struct packet *packet, u32 *total_bytes)
{
	if (skb->protocol == __builtin_bswap16(0x0800)) {
		struct {
			u8 version_length, service;
			u16 total, id, fragment;
			u8 hops, protocol;
			u16 checksum;
			u32 source, destination;
		} ip;

		if (bpf_skb_load_bytes(skb, 0, &ip, sizeof ip) || ip.protocol != PROTOCOL_TCP ||
		    ip.fragment & __builtin_bswap16(0x3fff))
			return 0;
		packet->source = (struct address){ { 0, 0, __builtin_bswap32(0xffff), ip.source } };
		packet->destination = packet->source;
		packet->destination.words[3] = ip.destination;
		/* The field is 0 in a packet of over 64 KB. */
		*total_bytes = __builtin_bswap16(ip.total) ?: skb->len;
		return (ip.version_length & 15) * 4;
	}
	if (skb->protocol == __builtin_bswap16(0x86dd)) {
		struct {
			u32 flow;
			u16 payload;
			u8 next, hops;
			struct address source, destination;
		} ip;

		if (bpf_skb_load_bytes(skb, 0, &ip, sizeof ip) || ip.next != PROTOCOL_TCP)
			return 0;
		packet->source = ip.source;
		packet->destination = ip.destination;
		*total_bytes = ip.payload ? __builtin_bswap16(ip.payload) + sizeof ip : skb->len;
		return sizeof ip;
	}
	return 0;
}

INLINE int read_packet(struct __sk_buff *skb, struct packet *packet)
{
	struct {
		u16 source_port, destination_port;
		u32 sequence, acknowledged;
		u8 offset, flags;
		u16 window;
	} tcp;
	u32 total_bytes = 0, header_bytes = read_ip(skb, packet, &total_bytes);

	if (!header_bytes || bpf_skb_load_bytes(skb, header_bytes, &tcp, sizeof tcp))
		return 0;
	header_bytes += (tcp.offset >> 4) * 4;
	if (total_bytes < header_bytes)
		return 0;
	packet->source_port = tcp.source_port;
	packet->destination_port = tcp.destination_port;
	packet->sequence = __builtin_bswap32(tcp.sequence);
	packet->acknowledged = __builtin_bswap32(tcp.acknowledged);
	packet->flags = tcp.flags;
	packet->payload_bytes = total_bytes - header_bytes;
	packet->segment_bytes = skb->gso_size;
	return 1;
}

#endif
