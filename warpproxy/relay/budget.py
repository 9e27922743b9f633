"""Shares the process's descriptors between flows, pipes and everything else, and sets the
memory for buffers."""

import contextlib
import os
import resource
from dataclasses import dataclass
from pathlib import Path

from warpproxy.config.relay import RelayConfig
from warpproxy.errors import WarpproxyError

MOST_FLOWS = 1 << 20
MOST_DEFAULT_WORKERS = 16
MOST_DEFAULT_PIPES = 256
# Admin clients, listeners, name look-ups and dials under way.
MOST_RESERVED_DESCRIPTORS = 512
DESCRIPTORS_PER_WORKER = 3
# About where the kernel starts to squeeze every TCP socket of the host (net.ipv4.tcp_mem).
BUFFER_SHARE_OF_HOST = 1 / 16
BUFFER_SHARE_OF_CGROUP = 1 / 4


@dataclass(frozen=True, slots=True)
class Budget:
    workers: int
    max_flows: int
    max_pipes: int
    max_buffer_bytes: int


def raise_descriptor_limit() -> int:
    """Lift the soft limit to the hard one, and return it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def cgroup_limit_bytes(root: Path, membership: str) -> int | None:
    """The lowest memory limit on the way from our cgroup up. `membership` is /proc/self/cgroup."""
    limits = []
    for line in membership.splitlines():
        if line.startswith("0::"):
            own = Path(line.removeprefix("0::/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                    limits.append(int((root / group / "memory.max").read_text()))
    return min(limits, default=None)


def default_buffer_bytes() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * BUFFER_SHARE_OF_HOST]
    with contextlib.suppress(OSError):
        membership = Path("/proc/self/cgroup").read_text()
        if limit_bytes := cgroup_limit_bytes(Path("/sys/fs/cgroup"), membership):
            sizes.append(limit_bytes * BUFFER_SHARE_OF_CGROUP)
    return int(min(sizes))


def plan(config: RelayConfig, descriptors: int) -> Budget:
    """A flow takes two descriptors, and so does a pipe."""
    workers = config.workers or min(len(os.sched_getaffinity(0)), MOST_DEFAULT_WORKERS)
    reserved = max(32, min(descriptors // 8, MOST_RESERVED_DESCRIPTORS))
    reserved += workers * DESCRIPTORS_PER_WORKER
    pipes = config.max_pipes if config.splice else 0
    if pipes is None:
        pipes = min(descriptors // 32, MOST_DEFAULT_PIPES)
    fitting_flows = min((descriptors - reserved) // 2 - pipes, MOST_FLOWS)
    flows = config.max_flows or max(fitting_flows, 1)
    if flows > fitting_flows:
        raise WarpproxyError(
            f"{flows} flows and {pipes} pipes need about {2 * (flows + pipes) + reserved} "
            f"descriptors, and the limit is {descriptors}: raise `ulimit -n` (LimitNOFILE in "
            "systemd), or lower relay.max_flows or relay.max_pipes"
        )
    return Budget(workers, flows, pipes, config.max_buffer_bytes or default_buffer_bytes())
