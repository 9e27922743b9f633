"""Every tunable of the controller. docs/congestion.md explains the model that they belong to.

A round is one round trip. A lag is the time from an order to the sight of its effect: a round and
the window over which jitter is filtered out. Rates are bytes a second.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Params:
    # --- Sampling.
    #: A rising queue is seen within a fraction of a round.
    samples_per_round: float = 5
    #: The control thread wakes no faster than this, and Linux sends bursts of half of it.
    shortest_sample_s: float = 0.002
    #: Long paths still see a capacity collapse before the buffer fills.
    longest_sample_s: float = 0.04
    #: Silence for this many samples, or twice as many packets, is a pause or an outage.
    gap_samples: float = 4
    #: Outlasts a lull between stalls.
    jitter_memory_s: float = 4
    #: The level's window, in jitters: long enough to hold several quiet moments.
    window_jitters: float = 4
    #: And in errors of the level, since slow jitter takes long to cancel.
    window_errors: float = 70
    #: Jitter seldom moves the level by this many errors.
    sure_errors: float = 2
    target_errors: float = 1.5
    loss_lags: float = 16
    #: The level is the mean of this part of the window's lowest delays, which no stall reaches.
    level_quantile: float = 0.35

    # --- The contract: the queue and the loss that a sender of a given rate keeps.
    #: 100 Mbit/s, at which the next two apply.
    reference_rate: float = 12.5e6
    #: Enough to keep the link busy between bursts. It grows as 1 / sqrt(rate).
    target_queue_s: float = 0.0025
    #: Where no queue can stand. It grows as rate ** -0.25.
    target_loss: float = 0.007
    #: So that no crowd, however slow its members, drops more.
    most_target_loss: float = 0.025
    #: Delayed ACKs and offload move packets in pairs, which a smaller queue would not cover.
    target_packets: float = 3
    #: The level's error, in jitters. A smaller queue could not be told from none.
    level_error_jitters: float = 0.12
    #: A capacity that swings gets this many seconds of queue for each unit of relative swing.
    cushion_s: float = 2.5
    #: Over which the swing is measured: jitter cancels in this time, and a fade does not.
    swing_s: float = 0.25
    #: Beyond this, more queue buys no more throughput than it costs in delay.
    most_cushion_s: float = 0.12

    # --- The law.
    #: The queue's error is removed over this many lags. Fewer would ring.
    response_lags: float = 2
    #: The capacity is a mean over this many level windows, and half a round.
    capacity_windows: float = 1.5
    #: The least part of the capacity that we send: a queue drains in twice its length.
    drain_gain: float = 0.5
    #: Under this part of the target queue, the link may have room.
    empty_of_target: float = 0.3
    #: The window's room for jitter, in peak jitters, since both directions can stall in turn.
    room_jitters: float = 2
    #: Its room for ACKs that come in pairs and for bursts, in base RTTs.
    room_rounds: float = 0.25
    #: An ECN mark costs nothing to repair, and a step marker marks whole rounds.
    mark_weight: float = 0.1

    # --- Loss.
    #: The loss ratio is a mean over a lag, and over enough packets for this many losses.
    ratio_losses: float = 3
    #: And the background over this many, which gives it to within a fifth.
    background_losses: float = 30
    #: Until a drain has measured the background.
    assumed_background: float = 0.01
    #: The most that the background may be, unless the operator says otherwise.
    max_loss: float = 0.1
    #: The guard cuts after two rounds that lose this many times `max_loss`.
    guard_of_max_loss: float = 1.5
    #: What the guard and a competing flow keep of their rate after a loss, as CUBIC does.
    backoff: float = 0.7

    # --- Startup and probe.
    #: 2 / ln 2 doubles delivery in each round.
    startup_gain: float = 2.89
    #: Delivery that grows by less in a round has stopped growing.
    growth: float = 1.25
    #: Rounds without growth that end startup. One with a queue or heavy loss counts twice.
    flat_rounds: float = 4
    #: TCP's initial window.
    initial_packets: float = 10
    #: Lags with an empty queue before a probe. After a drain it refills in two.
    probe_after_lags: float = 3
    theta: float = 0.7
    first_excess: float = 0.04
    most_excess: float = 0.4
    probe_windows: float = 1
    first_errors: float = 0.5
    refill_rounds: float = 10
    tolerated_loss: float = 0.035
    tolerated_gain: float = 1
    heedless_loss: float = 0.003
    fade_floor: float = 0.01
    ceiling: float = 0.5
    most_gain: float = 1.5
    swing_jitters: float = 0.5
    room_lags: float = 2

    # --- Drain and compete.
    #: Every proxy drains at multiples of this on the wall clock.
    drain_every_s: float = 2
    #: Slow loops skip some, to spend at most one part in this many on drains.
    drain_every_lags: float = 6
    #: While the empty path is measured: clear of the capacity's error, and cheap.
    hold_gain: float = 0.92
    #: Packets that wait for each other lift the base by at most this many peak jitters.
    lift_jitters: float = 1.5
    #: RFC 9438's C, in packets per second cubed.
    cubic_c: float = 0.4
    #: How long the link's best rate, and a rival, are remembered.
    memory_s: float = 20

    # --- The verdict.
    #: A queue above this part of the base RTT is congestion.
    congested_of_base: float = 0.25
    #: Excursions above this part of it are jitter.
    jittery_of_base: float = 0.1

    # --- Sharing.
    #: A member has a queue of its own when it is this many targets above the rest.
    apart_targets: float = 2
    #: Losses that a member must be off the common ratio by: chance gives that once in 10,000.
    apart_losses: float = 16
    #: What was split is tried together again after this, and four times as long each time.
    rejoin_after_s: float = 2
    #: A near path that carries 1 Gbit/s is left alone: pacing would cost more than it gains.
    local_rate: float = 125e6
