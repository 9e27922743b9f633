"""Whether this machine and this process have what the proxy needs."""

import ctypes
import os
import re
import resource
import socket
from collections.abc import Iterator
from pathlib import Path

from warpproxy.capture import loopback, splice, timestamps
from warpproxy.capture.nftables import NEEDS_NET_ADMIN, NftablesError, shared_nftables
from warpproxy.capture.table import tables
from warpproxy.config import Config
from warpproxy.doctor.finding import Finding, Status
from warpproxy.errors import WarpproxyError

_CAPABILITIES = {"NET_ADMIN": 12, "NET_RAW": 13, "SYS_ADMIN": 21, "PERFMON": 38, "BPF": 39}
_ADVISED_BUFFER_BYTES = 32 << 20
_ADVISED_DESCRIPTORS = 16384
_SO_SNDBUFFORCE = 32
_TIMEX_BYTES, _TIME_ERROR = 256, 5


def sysctl(path: str) -> list[int]:
    """The numbers in /proc/sys/PATH. Empty if there is no such setting here."""
    try:
        return [int(word) for word in Path("/proc/sys", path).read_text().split()]
    except (FileNotFoundError, PermissionError):
        return []


def kernel(config: Config) -> Finding:
    """By trying, since a distribution may add a feature to an old version or leave one out."""
    release = f"Linux {os.uname().release}"
    try:
        splice.load_on_trial()
    except WarpproxyError as error:
        cause, _, fix = str(error).rpartition(": ")
        status = Status.FAIL if config.capture.is_on else Status.WARN
        return Finding("kernel", status, f"{release}: {cause}, so nothing can be captured", fix)
    return Finding("kernel", Status.OK, f"{release} takes the eBPF programs of capture")


def btf(config: Config) -> Finding:
    if Path("/sys/kernel/btf/vmlinux").exists():
        return Finding("BTF", Status.OK, "/sys/kernel/btf/vmlinux is there")
    return Finding(
        "BTF",
        Status.FAIL if config.congestion == "warp" or config.capture.is_on else Status.WARN,
        "/sys/kernel/btf/vmlinux is missing, so eBPF cannot load",
        "mount /sys, and use a kernel with CONFIG_DEBUG_INFO_BTF",
    )


def capabilities(config: Config) -> Finding:
    match = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    effective = int(match[1], 16) if match else 0
    held = {name for name, bit in _CAPABILITIES.items() if effective >> bit & 1}
    if "SYS_ADMIN" in held:
        held |= {"BPF", "PERFMON"}
    needed = {"NET_ADMIN", "NET_RAW", "BPF", "PERFMON"} if config.capture.is_on else set()
    if config.congestion == "warp":
        needed |= {"NET_ADMIN", "BPF", "PERFMON"}
    missing = [name for name in ("NET_ADMIN", "NET_RAW", "BPF", "PERFMON") if name not in held]
    if not missing:
        return Finding("capabilities", Status.OK, "NET_ADMIN, NET_RAW, BPF and PERFMON")
    return Finding(
        "capabilities",
        Status.FAIL if needed - held else Status.WARN,
        f"no {', '.join(missing)}: eBPF takes NET_ADMIN, BPF and PERFMON, and capture takes "
        "NET_RAW too",
        f"run as root, or grant them: {' '.join(f'--cap-add {name}' for name in missing)}",
    )


def nftables(config: Config) -> Finding:
    """Has the kernel try the very rules, in a transaction that is then abandoned."""
    status = Status.FAIL if config.packets.needs_gateway else Status.WARN
    body = (
        f"{timestamps.sets()}\n{timestamps.chains(config, config.capture.dial_mark(), ())}"
        if config.forward
        else ""
    )
    try:
        tables()  # Without the privilege this fails quietly, where the library would print.
        rules = f"flags owner\n{body}\n{loopback.untracking_chains()}"
        shared_nftables().check(f"table inet warpproxy_doctor {{\n{rules}\n}}\n")
    except NftablesError as error:
        detail, _, fix = str(error).rpartition(": ")
        if str(error) != NEEDS_NET_ADMIN and "refused" in detail:
            fix = "use nftables 1.0.6 or later, and for --forward a kernel with NFT_SOCKET"
        return Finding("nftables", status, detail, fix)
    return Finding("nftables", Status.OK, "the kernel takes our rules")


def clock() -> Finding:
    """Proxies that share a link drain its queue together, by their wall clocks."""
    # A struct timex of zeros only reads.
    state = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES))
    if 0 <= state < _TIME_ERROR:
        return Finding("clock", Status.OK, "it is synchronised")
    return Finding(
        "clock",
        Status.WARN,
        f"it {'cannot be asked whether it is' if state < 0 else 'is not'} synchronised, and "
        "proxies that share a link queue more if their clocks differ",
        "run chrony or systemd-timesyncd on the host, unless no other proxy shares its links",
    )


def _buffers() -> Finding:
    """The relay sizes its own sockets, and so needs the host's limits only where it may not."""
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _ADVISED_BUFFER_BYTES)
        except PermissionError:
            pass
        else:
            return Finding("buffers", Status.OK, "the proxy sizes its own sockets")
    sizes = {name: sysctl(f"net/ipv4/{name}") for name in ("tcp_wmem", "tcp_rmem")}
    small = {name: size for name, size in sizes.items() if size and size[2] < _ADVISED_BUFFER_BYTES}
    if not small:
        return Finding("buffers", Status.OK, "sockets may grow to 32 MB")
    least = min(size[2] for size in small.values())
    # About half of a buffer is in flight; the rest is overhead and room for recovery.
    settings = (f"net.ipv4.{n}='{s[0]} {s[1]} {_ADVISED_BUFFER_BYTES}'" for n, s in small.items())
    return Finding(
        "buffers",
        Status.WARN,
        f"without the host's CAP_NET_ADMIN, {least / 2**20:.3g} MB per socket may hold a flow to "
        f"about {least / 2 * 8 / 0.1 / 1e6:.0f} Mbit/s at 100 ms",
        f"sysctl -w {' '.join(settings)}",
    )


def limits() -> Iterator[Finding]:
    yield _buffers()
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    detail = f"{descriptors}, two for each flow"
    if descriptors < _ADVISED_DESCRIPTORS:
        yield Finding("descriptors", Status.WARN, detail, "raise `ulimit -Hn`, or LimitNOFILE=")
    else:
        yield Finding("descriptors", Status.OK, detail)
