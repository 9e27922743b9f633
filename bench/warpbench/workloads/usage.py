"""What a process and its children use, from /proc."""

import os
import re
from contextlib import suppress
from pathlib import Path


def _family(pid: int) -> list[Path]:
    """nginx serves from child processes."""
    children = Path(f"/proc/{pid}/task/{pid}/children")
    if children.exists():
        pids = children.read_text().split()
    else:
        pids = [name for name in os.listdir("/proc") if name.isdigit() and _parent(name) == pid]
    return [Path("/proc", str(member)) for member in (pid, *pids)]


def _parent(pid: str) -> int | None:
    try:
        return int(Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        return None


def cpu_s(pid: int, thread_name: str | None = None) -> float:
    """Time on a core, in user space and in the kernel, the softirqs that it raised included."""
    total_s = 0.0
    for thread in (thread for member in _family(pid) for thread in member.glob("task/*")):
        try:
            if thread_name is None or (thread / "comm").read_text().strip() == thread_name:
                total_s += _thread_cpu_s(thread)
        except (FileNotFoundError, ProcessLookupError):
            continue
    return total_s


def _thread_cpu_s(thread: Path) -> float:
    if (precise := thread / "schedstat").exists():
        return int(precise.read_text().split()[0]) / 1e9
    fields = (thread / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def rss_bytes(pid: int) -> int:
    pages = sum(int((member / "statm").read_text().split()[1]) for member in _family(pid))
    return pages * os.sysconf("SC_PAGE_SIZE")


def descriptors(pid: int) -> int:
    return sum(len(os.listdir(member / "fd")) for member in _family(pid))


def bpf_map_bytes(pid: int) -> int:
    """The kernel's memory for the maps that the process holds."""
    total = 0
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            if found := re.search(r"^map_type:.*^memlock:\s+(\d+)", info.read_text(), re.M | re.S):
                total += int(found[1])
    return total
