"""Every tunable of the controller. docs/congestion.md explains the model that they belong to.

A round is one round trip. A lag is the time from an order to the sight of its effect: a round and
the window over which jitter is filtered out. Rates are bytes a second.
"""

from dataclasses import dataclass
from math import log

#: TCP's initial window, RFC 6928.
INITIAL_PACKETS = 10
#: CUBIC's C, in packets per second cubed, and its beta: RFC 9438.
CUBIC_C = 0.4
BACKOFF = 0.7
#: The least gain that doubles delivery in each round.
STARTUP_GAIN = 2 / log(2)
#: 100 Mbit/s, the rate for which the contract's targets are given.
REFERENCE_RATE = 12.5e6


@dataclass(frozen=True, slots=True)
class Params:
    # --- Sampling, and the delay's level.
    #: A rising queue is seen within a fraction of a round.
    samples_per_round: float = 5
    #: The control thread wakes no faster than this, and Linux sends bursts of half of it.
    shortest_sample_s: float = 0.002
    #: Long paths still see a capacity collapse before the buffer fills.
    longest_sample_s: float = 0.04
    #: Silence for this many reports is a pause or an outage.
    gap_reports: float = 4
    #: Outlasts a lull between stalls.
    jitter_memory_s: float = 4
    #: The level's window, in jitters: long enough to hold several quiet moments.
    window_jitters: float = 4
    #: And in errors of the level, since slow jitter takes long to cancel.
    window_errors: float = 70
    #: The level is the mean of this part of the window's lowest delays, which no stall reaches.
    level_quantile: float = 0.35
    #: The level's error, in jitters, until it has been measured.
    error_jitters: float = 0.12
    #: Jitter seldom moves the level by this many errors, so a smaller queue could not be held.
    sure_errors: float = 1.7
    #: A delay this many peak jitters from the level is no jitter.
    beyond_jitters: float = 1.5

    # --- The contract: the queue and the loss that a sender of a given rate keeps.
    #: Enough to keep the link busy between bursts. It grows as rate ** -0.5.
    target_queue_s: float = 0.0025
    #: Where no queue can stand. It grows as rate ** -0.25.
    target_loss: float = 0.007
    #: So that no crowd, however slow its flows, aims at more.
    most_target_loss: float = 0.04
    #: Delayed ACKs and offload move packets in pairs, which a smaller queue would not cover.
    target_packets: float = 3
    #: Under this part of either target, the link may have room.
    empty_of_target: float = 0.35
    #: Other proxies keep the contract's queue too. Only one this many times deeper is a rival's.
    rival_contracts: float = 2.5

    # --- The cushion, for links whose capacity comes and goes.
    #: Jitter cancels in this time, and a fade does not. A longer stall is an outage.
    fade_s: float = 0.25
    #: Chance alone gives fades of this mean depth.
    least_fading: float = 0.01
    #: Seconds of queue for each unit of mean depth, and of the time for which the link ran dry.
    fading_cushion_s: float = 8
    dry_cushion_s: float = 1.5
    #: Beyond this, more queue buys less throughput than it costs in delay. From half of it we ride.
    most_cushion_s: float = 0.08
    #: Radio links have at least this jitter. A link with less is shared, and not fading.
    rough_s: float = 0.01

    # --- The law.
    #: The queue's error is removed over this many lags. Fewer would ring.
    response_lags: float = 2
    #: The capacity is a mean over this many of the level's windows. A third when plainly wrong.
    capacity_windows: float = 4.5
    #: How much of the jitter is taken out of delivery's timing. With all, the level's lag rings.
    dejitter: float = 0.7
    #: The least part of the capacity that we send: a queue drains in twice its length.
    drain_gain: float = 0.5
    #: The most that we send above a capacity that the link has not had lately.
    most_excess: float = 0.4
    #: The window's room for jitter, in peak jitters, since both directions can stall in turn.
    room_jitters: float = 2
    #: Lags after which a queue or a loss should have answered the law.
    patience_lags: float = 3

    # --- Loss.
    #: The loss ratio is a mean over a round, and over enough packets for this many losses.
    ratio_losses: float = 3
    #: And the background over this many, which gives it to within a fifth.
    background_losses: float = 30
    #: Until drains have measured the background.
    assumed_background: float = 0.005
    #: The most that the background may be, unless the operator says otherwise.
    max_loss: float = 0.1
    #: The guard cuts when round after round loses this many times `max_loss`.
    guard_of_max_loss: float = 1.5
    #: Rounds for which a loss is remembered: a policer's bucket takes about as long to empty.
    loss_rounds: float = 16
    #: What we accept where a queue cannot guide us, a little less than BBRv3 does.
    tolerated_loss: float = 0.015
    #: An ECN mark costs nothing to repair, and a step marker marks whole rounds.
    mark_weight: float = 0.1

    # --- Startup, probe and drain.
    #: Delivery that grows by less in a round has stopped growing.
    growth: float = 1.25
    #: Rounds without growth that end startup. One with a queue or heavy loss counts twice.
    flat_rounds: float = 4
    #: Lags with an empty queue before a probe. Each probe in vain doubles them, twice at most.
    room_lags: float = 2
    #: Every proxy drains at multiples of this on the wall clock.
    drain_every_s: float = 2
    #: Slow loops skip some, so that drains are at least this many lags apart.
    drain_every_lags: float = 6
    #: While the empty path is measured: clear of the capacity's error, and cheap.
    hold_gain: float = 0.92
    #: A level that moves by less than this part of a round stands still.
    still_of_round: float = 0.012
    #: How long the link's best rate, its background loss and a rival are remembered.
    memory_s: float = 40

    # --- The verdict, and sharing.
    #: A queue above this part of the base RTT is congestion.
    congested_of_base: float = 0.25
    #: Excursions above this part of it are jitter.
    jittery_of_base: float = 0.1
    #: Losses by which a path must miss a fourfold band around its group's: chance seldom does.
    apart_losses: float = 16
    #: A near path that carries 1 Gbit/s is left alone: pacing would cost more than it gains.
    local_rate: float = 125e6
