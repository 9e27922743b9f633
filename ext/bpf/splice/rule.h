/* Whether a rule covers a connection. The splice and the passive watcher both ask. */
#ifndef SPLICE_RULE_H
#define SPLICE_RULE_H

#include "flow.h"

enum { BOTH_SIDES = 1 << OUTER | 1 << INNER };

struct addresses {
	struct address of[2];
};

/* A connection's traits are these and the server's port, or 0, which only a rule
 * without ports matches. */
enum { VERSION_SHIFT = 16, IS_INBOUND = 1 << 24 };

INLINE int holds(const struct rule *rule, const struct address *address)
{
	u32 difference = 0;

#pragma unroll
	for (int word = 0; word < 4; word++) {
		difference |= (address->words[word] & rule->mask.words[word]) ^ rule->network.words[word];
		/* Else the compiler makes a branch of each word. */
		__asm__ volatile("" : "+r"(difference));
	}
	return !difference;
}

INLINE int matches(const struct rule *rule, const struct addresses *addresses, u32 traits, u32 sides)
{
	if ((u16)traits < rule->first_port || (u16)traits > rule->last_port ||
	    (rule->version && rule->version != (u8)(traits >> VERSION_SHIFT)) ||
	    (rule->is_inbound_only && !(traits & IS_INBOUND)))
		return 0;
	sides &= rule->sides;
	return (sides & 1 << OUTER && holds(rule, &addresses->of[OUTER])) ||
	       (sides & 1 << INNER && holds(rule, &addresses->of[INNER]));
}

#endif
