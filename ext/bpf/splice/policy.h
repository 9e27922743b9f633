/* Which connections to carry. warpproxy/capture/policy.py writes the rules. */
#ifndef SPLICE_POLICY_H
#define SPLICE_POLICY_H

#include "maps.h"
#include "rule.h"

struct search {
	const struct addresses *addresses;
	u32 first, traits, sides, found;
};

static long try_rule(u32 turn, struct search *search)
{
	u32 index = search->first + turn;
	struct rule *rule = bpf_map_lookup_elem(&splice_rules, &index);

	if (!rule)
		return 1;
	if (!matches(rule, search->addresses, search->traits, search->sides))
		return 0;
	if (!rule->has_matched)
		rule->has_matched = 1;
	search->found = rule->stamping + 1;
	return 1;
}

/* 0 if no rule of the section matches, or else one more than the first one's `stamping`. */
CHECKED_ONCE int find_rule(u64 section, const struct addresses *addresses, u32 traits, u32 sides)
{
	const struct settings *settings = only_entry(&splice_settings);

	if (!settings || !addresses || section >= SECTIONS)
		return 0;
	const u32 *starts = settings->starts[settings->policy_number & 1];
	struct search search = { addresses, starts[section], traits, sides };

	bpf_loop(starts[section + 1] - search.first, try_rule, &search, 0);
	return search.found;
}

INLINE int find_for(enum section section, const struct flow_key *key, u32 client, u32 sides)
{
	u32 traits = key->version << VERSION_SHIFT;

	traits |= client == OUTER ? swap16(key->ports[INNER]) | IS_INBOUND : swap16(key->ports[OUTER]);
	return find_rule(section, (const struct addresses *)key->addresses, traits, sides);
}

/* By the rules alone, so the answer is the same until they change. */
INLINE enum outcome listed_as(const struct arrival *arrival, u32 client)
{
	const struct flow_key *key = &arrival->key;
	const struct tunnel *tunnel = &arrival->tunnel;

	if (find_for(BYPASS, key, client, BOTH_SIDES))
		return BYPASSED;
	if (key->is_tunnelled && find_rule(BYPASS, (const struct addresses *)&tunnel->source,
					   tunnel->version << VERSION_SHIFT, BOTH_SIDES))
		return BYPASSED;
	if (!find_for(ACCELERATE, key, client, BOTH_SIDES))
		return NOT_LISTED;
	if (find_for(SLOW, key, client, BOTH_SIDES) && !find_for(LIMITED, key, client, BOTH_SIDES))
		return SLOWER;
	return CARRIED;
}

/* At the SYN. Nothing that the operator has limited is held out. */
INLINE void choose(const struct arrival *arrival, struct connection *connection, u32 client)
{
	const struct settings *settings = arrival->settings;
	const struct flow_key *key = &arrival->key;

	connection->outcome = is_capturing(settings) ? listed_as(arrival, client) : NOT_CAPTURING;
	if (connection->outcome != CARRIED)
		return;
	if (settings->held_out_share && !find_for(LIMITED, key, client, BOTH_SIDES)) {
		connection->is_measured = 1;
		if (bpf_get_prandom_u32() >> 16 < settings->held_out_share)
			connection->outcome = HELD_OUT;
	}
	connection->ends[OUTER].stamping = find_for(STAMPING, key, client, 1 << OUTER) - 1;
	connection->ends[INNER].stamping = find_for(STAMPING, key, client, 1 << INNER) - 1;
}

#endif
