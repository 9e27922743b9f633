"""The constants that several parts of the controller share. The others stand where they are used.

A round is one round trip. A lag is the time from an order to the sight of its effect: a round and
the window over which jitter is filtered out. Rates are bytes a second.
"""

from math import log

#: TCP's initial window, RFC 6928.
INITIAL_PACKETS = 10
#: The least gain that doubles delivery in each round.
STARTUP_GAIN = 2 / log(2)
#: The least part of the capacity that we send: a queue drains in twice its length.
DRAIN_GAIN = 0.5
#: Every proxy drains at multiples of this on the wall clock.
DRAIN_EVERY_S = 2
#: The control thread wakes no faster than this.
SHORTEST_SAMPLE_S = 0.002
#: What the hosts add to any delay by their scheduling and their bursts.
HOST_NOISE_S = 0.002
#: No rate is worked out from a shorter RTT, which may be a freak.
LEAST_RTT_S = 0.002
#: Linux sends a peer this near bursts of up to 64 KB at any pace.
BURSTY_RTT_S = 0.004
#: A delay this many peak jitters from the level is no jitter.
BEYOND_JITTERS = 1.5
#: The window's room for jitter, in peak jitters, since both directions can stall in turn.
ROOM_JITTERS = 2
#: The window's room for a queue, as a part of the base RTT.
ROOM_OF_BASE = 0.25
#: A queue above this part of the base RTT is congestion.
CONGESTED_OF_BASE = 0.25
#: Under this part of the target queue or loss, the link may have room.
EMPTY_OF_TARGET = 0.35
#: The most that the background loss may be, unless the operator says otherwise.
DEFAULT_MAX_LOSS = 0.1
#: No link loses this many times `max_loss` of its own.
FLOOD_OF_MAX_LOSS = 1.5
#: What we accept where a queue cannot guide us, a little less than BBRv3 does.
TOLERATED_LOSS = 0.015
#: An ECN mark costs nothing to repair, and a step marker marks whole rounds.
MARK_WEIGHT = 0.1
