/* The few kernel fields and helpers that the program uses. libbpf finds each field's real offset
 * in the running kernel's BTF, so the build needs no kernel headers. */
#ifndef WARP_KERNEL_H
#define WARP_KERNEL_H

#include "helpers.h"
#include "protocol.h"

enum { BPF_RB_NO_WAKEUP = 1, BPF_RB_FORCE_WAKEUP = 2 };
enum { AF_INET6 = 10, TCP_CA_LOSS = 4, CA_EVENT_TX_START = 0, TCP_ECN_OK = 1 };
enum { SOL_TCP = 6, TCP_BPF_RTO_MIN = 1004 };
enum { SK_PACING_NONE, SK_PACING_NEEDED };

/* Reads a bit field of at most 32 bits' storage, wherever this kernel keeps it. */
#define READ_BITS(object, field)                                                                 \
	({                                                                                       \
		const void *at = (const char *)(object) +                                        \
				 __builtin_preserve_field_info((object)->field, FIELD_BYTE_OFFSET); \
		u32 size = __builtin_preserve_field_info((object)->field, FIELD_BYTE_SIZE);      \
		u64 bits;                                                                        \
		/* Keeps the compiler from folding the offset into loads of every size. */       \
		__asm__ volatile("" : "+r"(at));                                                 \
		bits = size == 1 ? *(const u8 *)at : size == 2 ? *(const u16 *)at : *(const u32 *)at; \
		bits <<= __builtin_preserve_field_info((object)->field, FIELD_LEFT);             \
		bits >> __builtin_preserve_field_info((object)->field, FIELD_RIGHT);             \
	})

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct in6_addr {
	union {
		u32 u6_addr32[4];
	} in6_u;
};

struct sock_common {
	u32 skc_daddr;
	u32 skc_rcv_saddr;
	u16 skc_dport;
	u16 skc_num;
	u16 skc_family;
	struct in6_addr skc_v6_daddr;
	struct in6_addr skc_v6_rcv_saddr;
};

struct sock {
	struct sock_common __sk_common;
	unsigned long sk_pacing_rate;
	unsigned long sk_max_pacing_rate;
	u32 sk_pacing_status;
	int sk_rx_dst_ifindex;
};

struct inet_connection_sock {
	u8 icsk_ca_state : 5;
	u64 icsk_ca_priv[13];
};

struct minmax_sample {
	u32 t;
	u32 v;
};

struct minmax {
	struct minmax_sample s[3];
};

struct tcp_options_received {
	u32 rcv_tsval;
	u16 saw_tstamp : 1;
};

struct tcp_rack {
	u64 mstamp;
	u32 rtt_us;
};

struct tcp_sock {
	u64 tcp_mstamp;
	u64 bytes_sent;
	u64 bytes_acked;
	u32 snd_una;
	u32 snd_nxt;
	u32 write_seq;
	u32 snd_wnd;
	u32 snd_cwnd;
	u32 snd_ssthresh;
	u32 prior_cwnd;
	u32 mss_cache;
	u32 srtt_us; /* times eight */
	u32 rttvar_us;
	u32 packets_out;
	u32 sacked_out;
	u32 lost_out;
	u32 retrans_out;
	u32 lost;
	u32 dsack_dups;
	u32 delivered;
	u32 delivered_ce;
	u32 total_retrans;
	u32 reord_seen;
	u8 ecn_flags;
	struct tcp_rack rack;
	struct minmax rtt_min;
	struct tcp_options_received rx_opt;
};

struct ack_sample {
	s32 rtt_us;
};

#pragma clang attribute pop

/* libbpf matches these members by name, and refuses one that the kernel lacks. */
struct tcp_congestion_ops {
	void (*init)(void);
	void (*release)(void);
	void (*ssthresh)(void);
	void (*undo_cwnd)(void);
	void (*sndbuf_expand)(void);
	void (*pkts_acked)(void);
	void (*cong_control)(void);
#ifdef WARP_TX_START_HOOK
	void (*cwnd_event_tx_start)(void);
#else
	void (*cwnd_event)(void);
#endif
	char name[16];
};

#endif
