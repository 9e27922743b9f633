"""Runs many trials, one after another or several at once, each in namespaces of its own."""

import ctypes
import multiprocessing
import os
import random
import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.synchronize import Event

from warpbench.errors import BenchError
from warpbench.results import Run
from warpbench.trial import Trial, run_trial

_PR_SET_PDEATHSIG = 1
_cancel: Event | None = None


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


def _cancelled() -> bool:
    return _cancel is not None and _cancel.is_set()


def _run_with_retries(trial: Trial, retries: int) -> Run:
    run = run_trial(trial, _cancelled)
    for _ in range(retries):
        if run.link.fell_behind and not run.problems:
            run = run_trial(trial, _cancelled)
    return run
