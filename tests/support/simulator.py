"""Short ways into the simulator."""

from warpbench.linkspec import LinkSpec
from warpbench.scenario import Scenario
from warpbench.sim.simulation import Simulation
from warpbench.sim.trial import simulate

REORDER = {"jitter": 8, "reorder": 1}
MEGABYTE = 685  # packets


def play(link, algorithm="warp", seed=1, forced_verdict=None, duration_s=12, **traffic):
    """One bulk upload on a link given by a scenario file's keys."""
    scenario = Scenario(link=LinkSpec.parse(link), duration_s=duration_s, **traffic)
    return simulate(scenario, algorithm, seed, forced_verdict=forced_verdict)


def start(link, seed=1):
    """A simulation and a proxy in it, with no flows yet."""
    simulation = Simulation(LinkSpec.parse(link), seed=seed)
    return simulation, simulation.add_proxy()


def verdict_share(outcome, *verdicts, from_s=3):
    seen = [path.verdict for time_s, path in outcome.statuses if time_s > from_s]
    return sum(verdict in verdicts for verdict in seen) / len(seen)


def drop_pct(series, from_s, until_s):
    span = [interval for interval in series if from_s <= interval.start_s < until_s]
    return 100 * sum(part.dropped for part in span) / sum(part.arrived for part in span)


def queue_ms(series, from_s, until_s):
    """The mean over the packets that arrived in that time."""
    span = [interval for interval in series if from_s <= interval.start_s < until_s]
    return sum(part.queue_mean_ms * part.arrived for part in span) / sum(p.arrived for p in span)


def transfer_s(simulation, flow):
    """Advances until the flow has delivered all that it was offered."""
    began_s = simulation.now_s
    while flow.received < flow.offered:
        assert simulation.now_s - began_s < 30
        simulation.advance(0.005)
    return simulation.now_s - began_s
