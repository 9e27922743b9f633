/* Times proxied and held-out connections alike, as the filter of a packet socket that keeps nothing.
 *
 * It believes only the two real ends: packets that come in, and those that go out where this host is
 * itself an end. Each is read relative to its own handshake, so it does not matter whether a proxy
 * splits the connection. The splice tells a connection's group by the priority of a SYN or SYN-ACK
 * that leaves. docs/gain.md has the method. */
#include "tags.h"
#include "transfer.h"

#define MOST_CONNECTIONS 16384
#define MOST_WAITING_SAMPLES 4096
#define LONGEST_HANDSHAKE_US 5000000
/* A connection gives one sample each way: of its first transfers, until a pause or this limit. */
#define LONGEST_SAMPLE_US 30000000
#define PAUSE_US 3000000
/* Another transfer runs beside this one if it has moved within this time. */
#define OVERLAP_US 100000

enum { PACKET_HOST = 0, PACKET_OTHERHOST = 3, PACKET_OUTGOING = 4, MOST_LANS = 16 };

/* Without the client's address, which NAT may change between the two sides. */
struct key {
	struct address server;
	u16 server_port, client_port;
};

struct connection {
	/* What the client sends, and what the server sends. */
	struct stream asked, answered;
	struct address client;
	u64 opened_us, last_syn_us, last_answer_us, reset_us;
	u32 client_first_sequence, client_as_server_sees_it, connect_us;
	u8 group, is_answered, is_answer_passed_on, is_established;
	u8 client_is_near, client_is_local, server_is_local;
};

/* warpproxy/gain/meter.py reads these two. */
struct sample {
	struct address peer;
	u64 bytes, busy_us, transfers, overlapped_bytes, began_us;
	u32 rtt_us, connect_us;
	u8 is_proxied, is_upload, padding[6];
};

struct settings {
	u32 leg_port, lan_devices[MOST_LANS];
};

struct activity {
	u64 proxied_us, direct_us;
};

MAP(gain_flows, MAP_LRU_HASH, 0, MOST_CONNECTIONS, struct key, struct connection);

struct {
	MAP_NUMBER(type, MAP_QUEUE);
	MAP_NUMBER(max_entries, MOST_WAITING_SAMPLES);
	MAP_TYPE(value, struct sample);
} gain_samples SEC(".maps");

MAP(gain_settings, MAP_ARRAY, 0, 1, u32, struct settings);

/* When each group last moved a download, and an upload. */
MAP(gain_activity, MAP_ARRAY, 0, 2, u32, struct activity);

/* Never written: a connection is too large to be made on the stack. */
MAP(gain_blank, MAP_ARRAY, 0, 1, u32, struct connection);

INLINE u32 digest(const struct address *address)
{
	return address->words[0] ^ address->words[1] ^ address->words[2] ^ address->words[3];
}

INLINE struct key key_from_client(const struct packet *packet)
{
	return (struct key){ packet->ip.destination, packet->tcp.destination_port, packet->tcp.source_port };
}

INLINE struct key key_from_server(const struct packet *packet)
{
	return (struct key){ packet->ip.source, packet->tcp.source_port, packet->tcp.destination_port };
}

INLINE void report(const struct key *key, struct connection *connection, struct stream *stream,
		   int is_upload, u64 now_us)
{
	struct tally tally = stream->finished;

	if (stream->is_reported)
		return;
	stream->is_reported = 1;
	add_transfer(stream, &tally, connection->reset_us ?: now_us);
	if (!tally.transfers)
		return;
	struct sample sample = {
		.bytes = tally.bytes,
		.busy_us = tally.busy_us,
		.transfers = tally.transfers,
		.overlapped_bytes = stream->overlapped_bytes,
		.began_us = stream->first_began_us,
		/* A download's queue is before this host, where we time nothing. */
		.rtt_us = is_upload && stream->rtt_count ? stream->rtt_sum_us / stream->rtt_count : 0,
		.connect_us = connection->connect_us,
		.is_proxied = connection->group == PROXIED,
		.is_upload = is_upload,
	};
	if (connection->client_is_near)
		sample.peer = key->server;
	else
		sample.peer = connection->client;
	bpf_map_push_elem(&gain_samples, &sample, 0);
}

INLINE struct connection *open_connection(const struct key *key, struct connection *old,
					  const struct packet *syn, u64 now_us)
{
	struct connection *blank = only_entry(&gain_blank), *connection;

	if (old) {
		report(key, old, &old->asked, old->client_is_near, now_us);
		report(key, old, &old->answered, !old->client_is_near, now_us);
	}
	if (!blank || bpf_map_update_elem(&gain_flows, key, blank, 0))
		return 0;
	connection = bpf_map_lookup_elem(&gain_flows, key);
	if (connection) {
		connection->client = syn->ip.source;
		connection->opened_us = now_us;
		connection->client_first_sequence = syn->sequence;
		connection->asked.next_sequence = syn->sequence + 1;
	}
	return connection;
}

INLINE void on_syn(const struct packet *syn, int is_outgoing, int is_on_lan, enum group group)
{
	struct key key = key_from_client(syn);
	struct connection *connection = bpf_map_lookup_elem(&gain_flows, &key);
	u64 now_us = clock_us();
	int is_new = !connection || connection->client_first_sequence != syn->sequence;

	if (connection && !is_outgoing && digest(&connection->client) != digest(&syn->ip.source))
		return; /* Two clients use one port to one server. The first keeps its place. */
	if (!is_outgoing && is_new) {
		connection = open_connection(&key, connection, syn, now_us);
	} else if (is_outgoing && is_new && (!connection || connection->client_is_local)) {
		/* No SYN came in for it, so as far as we can see this host is the client. */
		if (!group || is_on_lan)
			return;
		connection = open_connection(&key, connection, syn, now_us);
		if (connection)
			connection->client_is_local = connection->client_is_near = 1;
	}
	if (!connection || connection->is_answered)
		return;
	connection->last_syn_us = now_us;
	connection->client_is_near |= is_on_lan && !is_outgoing;
	if (group)
		connection->group = group;
}

INLINE void on_syn_ack(const struct packet *answer, int is_outgoing, enum group group)
{
	struct key key = key_from_server(answer);
	struct connection *connection = bpf_map_lookup_elem(&gain_flows, &key);
	u64 now_us = clock_us();

	if (!connection || connection->is_established)
		return;
	if (!connection->is_answered) {
		if (is_outgoing && connection->client_is_near)
			return;
		connection->server_is_local = is_outgoing;
		connection->client_as_server_sees_it = digest(&answer->ip.destination);
		connection->asked.acknowledged = answer->acknowledged;
		connection->answered.next_sequence = answer->sequence + 1;
		if (!is_outgoing && now_us > connection->last_syn_us)
			connection->answered.sender_rtt_us = now_us - connection->last_syn_us;
		connection->is_answered = 1;
	}
	connection->last_answer_us = now_us;
	if (is_outgoing || connection->client_is_local) {
		connection->answered.acknowledged = answer->sequence + 1;
		connection->is_answer_passed_on = 1;
	}
	if (group)
		connection->group = group;
}

INLINE void establish(struct connection *connection, const struct packet *ack)
{
	u64 now_us = clock_us();

	connection->is_established = 1;
	/* The SYN-ACK is not seen to leave if this host encrypts it. */
	if (!connection->is_answer_passed_on)
		connection->answered.acknowledged = ack->acknowledged;
	if (now_us > connection->last_answer_us && !connection->client_is_local)
		connection->asked.sender_rtt_us = now_us - connection->last_answer_us;
	/* What a sidecar adds to a handshake happens on lo, out of sight. */
	if (!connection->client_is_local && !connection->server_is_local)
		connection->connect_us = now_us - connection->opened_us;
}

INLINE void note_progress(struct stream *stream, u32 step, int is_proxied, u32 is_upload, u64 now_us)
{
	struct activity *activity = bpf_map_lookup_elem(&gain_activity, &is_upload);
	u64 *ours_us, others_us;

	if (!activity || !countable_bytes(stream))
		return;
	ours_us = is_proxied ? &activity->proxied_us : &activity->direct_us;
	others_us = is_proxied ? activity->direct_us : activity->proxied_us;
	/* Seldom, since all cores share the cache line. */
	if (now_us > *ours_us + OVERLAP_US / 16)
		*ours_us = now_us;
	if (others_us > stream->began_us && now_us < others_us + OVERLAP_US)
		stream->overlapped_bytes += step;
}

/* A packet of the end that sends `sent`, and receives `received`. */
INLINE void on_packet(struct connection *connection, const struct packet *packet,
		      struct stream *sent, struct stream *received, int is_from_near)
{
	u64 now_us = clock_us();
	u32 step;

	if (packet->tcp.flags & TCP_RST) {
		if (!connection->reset_us)
			connection->reset_us = now_us;
		return;
	}
	on_offered(sent, packet, now_us);
	if (packet->tcp.flags & TCP_FIN && packet->sequence + packet->payload_bytes == sent->next_sequence)
		sent->is_finished = 1;
	step = on_acknowledged(received, packet->acknowledged, now_us);
	if (step)
		note_progress(received, step, connection->group == PROXIED, !is_from_near, now_us);
}

INLINE void on_segment(const struct packet *packet, int is_outgoing, u32 device)
{
	struct key key = key_from_client(packet);
	struct connection *connection = bpf_map_lookup_elem(&gain_flows, &key);

	if (connection) {
		if (is_outgoing && connection->client_is_near)
			on_sent(&connection->asked, packet, device, clock_us());
		if (is_outgoing != connection->client_is_local || !connection->is_answered ||
		    digest(&packet->ip.source) != digest(&connection->client))
			return;
		if (!connection->group) {
			bpf_map_delete_elem(&gain_flows, &key);
			return;
		}
		if (!connection->is_established)
			establish(connection, packet);
		on_packet(connection, packet, &connection->asked, &connection->answered,
			  connection->client_is_near);
		return;
	}
	key = key_from_server(packet);
	connection = bpf_map_lookup_elem(&gain_flows, &key);
	if (!connection || !connection->is_answered)
		return;
	if (is_outgoing && !connection->client_is_near)
		on_sent(&connection->answered, packet, device, clock_us());
	if (is_outgoing == connection->server_is_local &&
	    digest(&packet->ip.destination) == connection->client_as_server_sees_it)
		on_packet(connection, packet, &connection->answered, &connection->asked,
			  !connection->client_is_near);
}

/* Inlined, each comparison would double the paths that the verifier follows through its caller. */
CHECKED_ONCE int is_lan(u32 device)
{
	const struct settings *settings = only_entry(&gain_settings);

	for (int index = 0; settings && index < MOST_LANS; index++) {
		if (settings->lan_devices[index] == device)
			return 1;
	}
	return 0;
}

SEC("socket")
int gain_watch(struct __sk_buff *skb)
{
	int is_outgoing = skb->pkt_type == PACKET_OUTGOING;
	struct packet packet = {};

	/* An inner leg's packet comes in as if from its end. A bridge's are for other hosts. */
	if (skb->ifindex == LOOPBACK_DEVICE || skb->tc_index == SENT_BY_US ||
	    (!is_outgoing && skb->pkt_type != PACKET_HOST && skb->pkt_type != PACKET_OTHERHOST) ||
	    !read_ip(skb, 0, version_of(skb), &packet.ip) || !read_tcp(skb, &packet))
		return 0;
	if (packet.tcp.flags & TCP_SYN) {
		struct settings *settings = only_entry(&gain_settings);
		enum group group = UNKNOWN;

		if (!settings)
			return 0;
		if (is_outgoing && skb->priority == gain_tag(settings->leg_port, PROXIED))
			group = PROXIED;
		if (is_outgoing && skb->priority == gain_tag(settings->leg_port, DIRECT))
			group = DIRECT;
		if (packet.tcp.flags & TCP_ACK)
			on_syn_ack(&packet, is_outgoing, group);
		else
			on_syn(&packet, is_outgoing, is_lan(skb->ifindex), group);
	} else if (packet.tcp.flags & (TCP_ACK | TCP_RST)) {
		on_segment(&packet, is_outgoing, skb->ifindex);
	}
	return 0;
}

INLINE int is_complete(const struct stream *stream, u64 now_us)
{
	u64 last_moved_us = countable_bytes(stream) ? stream->confirmed_us : stream->counted_us;

	if (stream->is_finished && is_confirmed(stream))
		return 1;
	if (!last_moved_us)
		return 0;
	return now_us > stream->first_began_us + LONGEST_SAMPLE_US ||
	       (is_confirmed(stream) && now_us > last_moved_us + PAUSE_US);
}

static long sweep_one(void *map, struct key *key, struct connection *connection, u64 *now_us)
{
	struct stream *asked = &connection->asked, *answered = &connection->answered;

	if (!connection->is_established) {
		if (*now_us > connection->opened_us + LONGEST_HANDSHAKE_US)
			bpf_map_delete_elem(map, key);
		return 0;
	}
	if (connection->reset_us || is_complete(asked, *now_us))
		report(key, connection, asked, connection->client_is_near, *now_us);
	if (connection->reset_us || is_complete(answered, *now_us))
		report(key, connection, answered, !connection->client_is_near, *now_us);
	if (asked->is_reported && answered->is_reported)
		bpf_map_delete_elem(map, key);
	return 0;
}

/* Attached to nothing: the proxy runs it about once a second. */
SEC("socket")
int gain_sweep(struct __sk_buff *skb)
{
	u64 now_us = clock_us();

	bpf_for_each_map_elem(&gain_flows, sweep_one, &now_us, 0);
	return 0;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
