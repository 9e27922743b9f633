/* The part of the kernel's stable eBPF interface that our programs use. */
#ifndef WARP_HELPERS_H
#define WARP_HELPERS_H

#include "types.h"

#define SEC(name) __attribute__((section(name), used))
#define MAP_NUMBER(name, value) int(*name)[value]
#define MAP_TYPE(name, type) type *name
#define MAP(name, kind, flags, entries, key_type, value_type) \
	struct {                                              \
		MAP_NUMBER(type, kind);                       \
		MAP_NUMBER(map_flags, flags);                 \
		MAP_NUMBER(max_entries, entries);             \
		MAP_TYPE(key, key_type);                      \
		MAP_TYPE(value, value_type);                  \
	} name SEC(".maps")
/* The verifier checks such a function once, not for each call, and its stack is its own. Linux 6.1
 * needs both. Its arguments are numbers, the packet, or pointers to numbers that may be null. */
#define CHECKED_ONCE __attribute__((noinline))
#define swap16 __builtin_bswap16
#define swap32 __builtin_bswap32

enum { MAP_HASH = 1, MAP_ARRAY, MAP_PERCPU_ARRAY = 6, MAP_LRU_HASH = 9, MAP_QUEUE = 22 };
enum { MAP_RINGBUF = 27, MAP_NO_PREALLOC = 1, MAP_MMAPABLE = 1 << 10, ONLY_IF_NEW = 1 };
enum { FIELD_BYTE_OFFSET, FIELD_BYTE_SIZE, FIELD_EXISTS, FIELD_SIGNED, FIELD_LEFT, FIELD_RIGHT };

struct bpf_sock {
	u32 bound_dev_if, family, type, protocol, mark, priority, src_ip4, src_ip6[4], src_port;
};

struct __sk_buff {
	u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto;
	u32 priority, ingress_ifindex, ifindex, tc_index, hash, unused[29];
	struct bpf_sock *sk;
	u32 gso_size;
};

#define HELPER(number, result, name, ...) static result (*const bpf_##name)(__VA_ARGS__) = (void *)number

HELPER(1, void *, map_lookup_elem, void *map, const void *key);
HELPER(2, long, map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, map_delete_elem, void *map, const void *key);
HELPER(5, u64, ktime_get_ns, void);
HELPER(7, u32, get_prandom_u32, void);
HELPER(9, long, skb_store_bytes, void *skb, u32 offset, const void *from, u32 length, u64 flags);
HELPER(11, long, l4_csum_replace, void *skb, u32 offset, u64 from, u64 to, u64 flags);
HELPER(13, long, clone_redirect, void *skb, u32 ifindex, u64 flags);
HELPER(18, long, skb_vlan_push, void *skb, u16 protocol, u16 tag);
HELPER(19, long, skb_vlan_pop, void *skb);
HELPER(23, long, redirect, u32 ifindex, u64 flags);
HELPER(26, long, skb_load_bytes, const void *skb, u32 offset, void *to, u32 length);
HELPER(28, s64, csum_diff, const void *from, u32 from_size, const void *to, u32 to_size, u32 seed);
HELPER(31, long, skb_change_proto, void *skb, u16 protocol, u64 flags);
HELPER(41, void, set_hash_invalid, void *skb);
HELPER(43, long, skb_change_head, void *skb, u32 length, u64 flags);
HELPER(48, long, set_hash, void *skb, u32 hash);
HELPER(49, long, setsockopt, void *sk, int level, int name, void *value, int size);
HELPER(50, long, skb_adjust_room, void *skb, s32 change, u32 mode, u64 flags);
HELPER(87, long, map_push_elem, void *map, const void *value, u64 flags);
HELPER(131, void *, ringbuf_reserve, void *ring, u64 size, u64 flags);
HELPER(132, void, ringbuf_submit, void *record, u64 flags);
HELPER(137, void *, skc_to_tcp_sock, void *sk);
HELPER(160, u64, ktime_get_coarse_ns, void);
HELPER(164, long, for_each_map_elem, void *map, void *callback, void *context, u64 flags);
HELPER(181, long, loop, u32 count, void *callback, void *context, u64 flags);

INLINE void *only_entry(void *map)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(map, &zero);
}

INLINE u64 clock_us(void)
{
	return bpf_ktime_get_ns() / 1000;
}

#endif
