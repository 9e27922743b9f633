/* Two things that no system call does. Neither program is attached anywhere: user space runs one
 * with BPF_PROG_TEST_RUN, on a packet of its own making. */
typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SEC(name) __attribute__((section(name), used))

char inspect_license[] SEC("license") = "Dual MIT/GPL";

enum { ETHERNET_BYTES = 14, CURRENT_NETNS = -1, TO_INGRESS = 1 };
enum { STATE_LISTEN = 10, FLAG_KEEPALIVE = 1 << 3, BOUND_PORT_BIT = 3 };
enum { FIELD_OFFSET = 0, FIELD_LEFT_SHIFT = 4, FIELD_RIGHT_SHIFT = 5 };

static long (*const store_bytes)(void *skb, u32 at, const void *from, u32 size, u64 flags) = (void *)9;
static long (*const clone_redirect)(void *skb, u32 device, u64 flags) = (void *)13;
static long (*const load_bytes)(void *skb, u32 at, void *to, u32 size) = (void *)26;
static void *(*const lookup_tcp)(void *skb, void *tuple, u32 size, u64 netns, u64 flags) = (void *)84;
static long (*const release_socket)(void *sk) = (void *)86;
static void *(*const as_tcp_sock)(void *sk) = (void *)137;

/* libbpf finds each field's real offset in the running kernel's BTF. */
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct sock_common {
	volatile unsigned char skc_state;
	unsigned long skc_flags;
};

struct sock {
	u8 sk_userlocks : 4;
};

struct inet_connection_sock {
	u32 icsk_user_timeout;
};

struct tcp_sock {
	unsigned int keepalive_time;
	unsigned int keepalive_intvl;
	u8 keepalive_probes;
};

#pragma clang attribute pop

/* The start of struct __sk_buff. */
struct packet {
	u32 length;
	u32 type;
	u32 mark;
};

struct question {
	u32 is_ipv6;
	u32 tuple[9];
};

struct options {
	u32 user_timeout_ms;
	u32 has_keepalive;
	u32 keepalive_idle_jiffies;
	u32 keepalive_interval_jiffies;
	u32 keepalive_probes;
	u32 has_bound_port;
};

/* sk_userlocks is a bit field in some kernels and a byte in others. */
static inline __attribute__((always_inline)) u32 has_bound_port(const struct sock *sk)
{
	u32 bit = 8 * __builtin_preserve_field_info(sk->sk_userlocks, FIELD_OFFSET) +
		  __builtin_preserve_field_info(sk->sk_userlocks, FIELD_RIGHT_SHIFT) -
		  __builtin_preserve_field_info(sk->sk_userlocks, FIELD_LEFT_SHIFT) + BOUND_PORT_BIT;

	return ((const u8 *)sk)[bit / 8] >> bit % 8 & 1;
}

/* Answers in the packet, and returns 1, if the tuple names a connection. */
SEC("tc")
int read_options(struct packet *packet)
{
	struct question question;
	struct options options = {};
	int is_found = 0;

	if (load_bytes(packet, ETHERNET_BYTES, &question, sizeof(question)))
		return 0;
	void *found = question.is_ipv6 ? lookup_tcp(packet, question.tuple, 36, CURRENT_NETNS, 0) :
					 lookup_tcp(packet, question.tuple, 12, CURRENT_NETNS, 0);
	if (!found)
		return 0;
	void *sk = as_tcp_sock(found);
	const struct sock_common *common = sk;
	const struct inet_connection_sock *connection = sk;
	const struct tcp_sock *tp = sk;

	if (sk && common->skc_state != STATE_LISTEN) {
		is_found = 1;
		options.user_timeout_ms = connection->icsk_user_timeout;
		options.has_keepalive = common->skc_flags & FLAG_KEEPALIVE;
		options.keepalive_idle_jiffies = tp->keepalive_time;
		options.keepalive_interval_jiffies = tp->keepalive_intvl;
		options.keepalive_probes = tp->keepalive_probes;
		options.has_bound_port = has_bound_port(sk);
	}
	release_socket(found);
	return is_found && !store_bytes(packet, ETHERNET_BYTES, &options, sizeof(options), 0);
}

/* Makes a frame arrive at the interface whose index is in its last four bytes, past the packet. */
SEC("tc")
int receive_frame(struct packet *packet)
{
	u32 device;

	return !load_bytes(packet, packet->length - sizeof(device), &device, sizeof(device)) &&
	       !clone_redirect(packet, device, TO_INGRESS);
}
