"""The job's processes. They are forked from one that has imported PyTorch, which takes seconds."""

import importlib.util
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from warpbench.closing import Closing
from warpbench.errors import BenchError
from warpbench.namespaces import Namespace
from warpbench.topologies.cluster import DEVICE, Cluster

_JOB_MODULE = "warpbench.workloads.training_job"
_MASTER_PORT = 29500


def torch_obstacle() -> str | None:
    if importlib.util.find_spec("torch"):
        return None
    return "PyTorch is not installed: run pip install '.[training]' in warpproxy's checkout"


class Ranks(Closing):
    """One process on each host. Rank 0, the master, may come up later than the rest."""

    def __init__(self, cluster: Cluster, arguments: Sequence[str], master_delay_s: float = 0):
        self._cluster = cluster
        self._directory = tempfile.TemporaryDirectory(prefix="warpbench-")
        self._processes: dict[int, BaseProcess] = {}
        try:
            for rank in range(1, len(cluster.hosts)):
                self._start(rank, arguments)
            time.sleep(master_delay_s)
            self._start(0, arguments)
        except BaseException:
            self.close()
            raise

    def _start(self, rank: int, arguments: Sequence[str]) -> None:
        hosts = self._cluster.hosts
        environment = {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(hosts)),
            "MASTER_ADDR": hosts[0].address,
            "MASTER_PORT": str(_MASTER_PORT),
            "GLOO_SOCKET_IFNAME": DEVICE,
        }
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, _JOB_MODULE, "torch._dynamo"])
        files = self._file(rank, "out"), self._file(rank, "err")
        for file in files:
            file.touch()
        process = context.Process(
            target=_run_rank,
            args=(hosts[rank].namespace.path, environment, list(arguments), files),
            daemon=True,
        )
        process.start()
        self._processes[rank] = process

    def _file(self, rank: int, stream: str) -> Path:
        return Path(self._directory.name, f"{rank}.{stream}")

    def reports(self, rank: int) -> list[dict[str, Any]]:
        lines = self._file(rank, "out").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def finished(self) -> bool:
        return all(process.exitcode == 0 for process in self._processes.values())

    def wait(self, done: Callable[[], object]) -> None:
        """Raises as soon as a rank or a sidecar fails. Gloo's own timeout bounds the wait."""
        while not done():
            for sidecar in self._cluster.sidecars:
                sidecar.check_alive()
            for rank, process in self._processes.items():
                if process.exitcode:
                    errors = self._file(rank, "err").read_text(errors="replace").strip()
                    last_line = errors.rpartition("\n")[2]
                    raise BenchError(
                        f"rank {rank} ended with status {process.exitcode}: {last_line}"
                    )
            time.sleep(0.05)

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.join()
        self._directory.cleanup()


def _run_rank(
    namespace: str, environment: dict[str, str], arguments: list[str], files: Sequence[Path]
) -> None:
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    os.environ.update(environment)
    threading.Thread(target=_end_with_the_bench, daemon=True).start()
    with Namespace(os.open(namespace, os.O_RDONLY)).entered():
        importlib.import_module(_JOB_MODULE).main(arguments)


def _end_with_the_bench() -> None:
    """Even if that is killed. A rank would otherwise hold its namespace until Gloo times out."""
    if bench := multiprocessing.parent_process():
        bench.join()
        os._exit(1)
