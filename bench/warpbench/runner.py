"""Plays trials, one after another or several at once, on the kernel or in the simulator."""

import ctypes
import multiprocessing
import os
import random
import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.synchronize import Event
from typing import Any, cast

from warpbench.contenders import Contender, kcptun, relays
from warpbench.errors import BenchError
from warpbench.links.netem import beyond_netem
from warpbench.linkspec import MTU_BYTES
from warpbench.namespaces import find_program
from warpbench.results import Run
from warpbench.scenario import FLOWS, TRAINING, Scenario
from warpbench.sim.runs import simulated_run
from warpbench.sim.trial import Algorithm
from warpbench.topologies.cluster import RankHosts
from warpbench.topologies.ecmp import Fleet
from warpbench.topologies.hub import Hub
from warpbench.topologies.network import Network
from warpbench.topologies.site import OneSite
from warpbench.topologies.sites import TwoSites
from warpbench.trial import Trial
from warpbench.workloads import (
    crowd,
    datagrams,
    flows,
    hosts,
    hub,
    load,
    soak,
    staleness,
    training,
    udp,
)
from warpbench.workloads.ranks import torch_obstacle
from warpproxy.relay.budget import raise_descriptor_limit

TOPOLOGIES: dict[str, type[Network]] = {
    "site": OneSite,
    "sites": TwoSites,
    "fleet": Fleet,
    "cluster": RankHosts,
    "hub": Hub,
}
#: Each takes a network of a topology that carries it, and returns its figures or a whole run.
WORKLOADS: dict[str, Callable[[Any], Run | dict[str, float]]] = {
    **dict.fromkeys(FLOWS, flows.play),
    **dict.fromkeys(TRAINING, training.play),
    "quic": udp.quic,
    "voice": udp.voice,
    "calls": hub.play,
    "hosts": hosts.play,
    "staleness": staleness.play,
    "crowd": crowd.play,
    "soak": soak.play,
    "datagrams": datagrams.play,
    "throughput": load.throughput,
    "round-trips": load.round_trips,
    "connections": load.connections,
    "connect-time": load.connect_time,
    "idle": load.idle,
    "start": load.start,
}
# The topologies and workloads that have no meaning without warpproxy.
_OF_THE_PROXY = {"fleet", "hub", "crowd", "soak", "connect-time", "start"}
# By tunnel or workload: a program, and Debian's packages.
_PROGRAMS = {
    "wireguard": ("wireguard-go", "wireguard-go and wireguard-tools"),
    "gtp": ("sgsnemu", "osmo-ggsn"),
    "quic": ("gtlsserver", "ngtcp2-server and ngtcp2-client"),
}
_EMULATOR_ONLY = ("second_delay_line", "second_link", "far_link", "peer_rtts", "separate", "near")
_SPARE_DESCRIPTORS = 1000
_LOG_TAIL_CHARACTERS = 20_000
_PR_SET_PDEATHSIG = 1
_cancel: Event | None = None


class CancelledError(Exception):
    """The trial was told to stop early."""


def obstacle(scenario: Scenario, link_kind: str) -> str | None:
    """Why this scenario cannot be played here."""
    if link_kind == "simulator" and scenario.topology != "site":
        return f"the simulator has no topology {scenario.topology}"
    if link_kind == "netem":
        keys = [key for key in _EMULATOR_ONLY if getattr(scenario, key)]
        keys += ["mtu"] if scenario.mtu != MTU_BYTES else []
        keys += [scenario.topology] if scenario.topology in ("fleet", "cluster") else []
        if keys := beyond_netem(scenario.link) + keys:
            return f"netem cannot do {', '.join(keys)}"
    for name, (program, packages) in _PROGRAMS.items():
        if name in (scenario.tunnel, scenario.workload) and not find_program(program):
            return f"{program} is missing: install Debian's {packages}"
    needed = 2 * scenario.connections + _SPARE_DESCRIPTORS
    if scenario.connections > 100 and raise_descriptor_limit() < needed:
        return f"it needs {needed} descriptors: raise `ulimit -Hn`"
    return torch_obstacle() if scenario.workload in TRAINING else None


def contenders_obstacle(contender: Contender, scenario: Scenario) -> str | None:
    if contender.name == "kcptun" and not kcptun.carries(scenario):
        return "its tunnel carries one upload here"
    if contender.name in relays.PROGRAMS and not relays.carries(contender.name, scenario):
        return "it cannot take the place of this scenario's proxy"
    if contender.name == "forward" and (scenario.topology, scenario.workload) != ("sites", "bulk"):
        return "it is the baseline of a bulk flow between two sites"
    if not contender.proxy_congestion and _OF_THE_PROXY & {scenario.topology, scenario.workload}:
        return "the scenario measures warpproxy itself"
    if contender.program and not find_program(contender.program):
        return f"{contender.program} is missing: install Debian's package {contender.name}"
    return None


def run_trial(trial: Trial) -> Run:
    """A workload that fails gives a run with `problems`. A network that fails to come up raises."""
    _stop_if_cancelled()
    if trial.is_simulated:
        algorithm = cast(Algorithm, trial.contender.name)
        return simulated_run(
            trial.name, trial.scenario, algorithm, trial.seed, trial.forced_verdict
        )
    raise_descriptor_limit()
    if trial.contender.name == "forward":
        upload = Scenario(link=trial.scenario.link, duration_s=trial.scenario.duration_s)
        trial = replace(trial, scenario=upload, prefers_gateway=False)
    with ExitStack() as resources:
        network = TOPOLOGIES[trial.scenario.topology](trial, resources, _stop_if_cancelled)
        try:
            outcome = WORKLOADS[trial.scenario.workload](network)
            run = outcome if isinstance(outcome, Run) else trial.result(outcome)
            run.link = network.stop()
            for proxy in network.proxies:
                proxy.check_alive()
            run.figures = run.figures.model_copy(update=network.figures())
        except (OSError, BenchError) as error:
            run = trial.result({})
            run.problems.append(str(error))
        run.proxy_log = "".join(proxy.log for proxy in network.proxies)[-_LOG_TAIL_CHARACTERS:]
    if run.link and run.figures.drop_pct is None:
        for figure in ("queue_p50_ms", "queue_p95_ms", "drop_pct"):
            setattr(run.figures, figure, max(getattr(b, figure) for b in run.link.bottlenecks))
    return run


def shuffled(trials: Iterable[Trial]) -> list[Trial]:
    """Seed by seed, in an order drawn from the seed: no contender always meets a warm machine."""
    trials = list(trials)
    order = []
    for seed in dict.fromkeys(trial.seed for trial in trials):
        repeat = [trial for trial in trials if trial.seed == seed]
        order += random.Random(seed).sample(repeat, len(repeat))
    return order


def run_trials(
    trials: Sequence[Trial], on_run: Callable[[Run], None], *, jobs: int = 1, retries: int = 0
) -> None:
    """`retries` repeats a run in which the emulator fell behind, whatever its figures were."""
    if jobs == 1:
        for trial in trials:
            on_run(_run_with_retries(trial, retries))
        return
    # Processes, not threads: receivers that share a GIL would be a bottleneck that nothing flags.
    context = multiprocessing.get_context("spawn")
    cancel = context.Event()
    pool = ProcessPoolExecutor(jobs, context, _start_worker, (cancel,))
    try:
        for done in as_completed([pool.submit(_run_with_retries, t, retries) for t in trials]):
            on_run(done.result())
    except BrokenProcessPool:
        raise BenchError("a worker process died: try fewer --jobs") from None
    finally:
        cancel.set()
        pool.shutdown(cancel_futures=True)


def _start_worker(cancel: Event) -> None:
    global _cancel
    _cancel = cancel
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if not ((parent := multiprocessing.parent_process()) and parent.is_alive()):
        os._exit(1)  # it died while this worker was starting
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent cancels; SIG_IGN would be inherited


def _stop_if_cancelled() -> None:
    if _cancel is not None and _cancel.is_set():
        raise CancelledError


def _run_with_retries(trial: Trial, retries: int) -> Run:
    run = run_trial(trial)
    for _ in range(retries):
        if run.link and run.link.fell_behind and not run.problems:
            run = run_trial(trial)
    return run
