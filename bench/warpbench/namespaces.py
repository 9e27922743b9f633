"""Network namespaces that have no name, so that not even kill -9 leaves one behind.

A namespace lives while a descriptor, a socket or a process refers to it.
"""

import ctypes
import itertools
import json
import os
import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from warpbench.closing import Closing
from warpbench.errors import BenchError

_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_CURRENT = "/proc/thread-self/ns/net"
_device_indexes = itertools.count(10_000)
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def find_program(name: str) -> str | None:
    """Looks in the sbin directories too, which an ordinary user's PATH lacks."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def is_real_root() -> bool:
    """Root of a user namespace may make namespaces, but may not load eBPF."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[2] == "4294967295"


def isolate_process() -> None:
    """Moves this process to a new network namespace, through a user namespace if it must.

    Call it before any thread starts: the kernel refuses a user namespace after that.
    """
    if _libc.unshare(_CLONE_NEWNET) != 0:
        uid, gid = os.geteuid(), os.getegid()
        try:
            _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET))
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
            Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
        except OSError as error:
            raise BenchError(
                f"cannot make a network namespace ({error.strerror}): use sudo (in a container, "
                "--privileged), or allow user namespaces (on Ubuntu, "
                "sysctl kernel.apparmor_restrict_unprivileged_userns=0)"
            ) from None
    with Namespace.current() as namespace:
        namespace.ip("link set lo up")


class Namespace(Closing):
    """A new network namespace with its loopback up. Closing it ends what it spawned."""

    def __init__(self, _descriptor: int | None = None) -> None:
        self._processes: list[subprocess.Popen[Any]] = []
        if _descriptor is not None:
            self._descriptor = _descriptor
            return
        with _returning_home():
            if _libc.unshare(_CLONE_NEWNET) != 0:
                reason = os.strerror(ctypes.get_errno())
                raise BenchError(f"cannot make a network namespace ({reason}): use sudo")
            self._descriptor = os.open(_CURRENT, os.O_RDONLY)
        try:
            self.ip("link set lo up")
        except BaseException:
            self.close()
            raise

    @classmethod
    def current(cls) -> Self:
        """A handle on the namespace that the calling thread is in."""
        return cls(os.open(_CURRENT, os.O_RDONLY))

    @property
    def path(self) -> str:
        """For `ip link set DEVICE netns PATH` and `nsenter --net=PATH`."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets, threads and processes that this thread makes meanwhile belong here for good."""
        if os.path.samestat(os.stat(_CURRENT), os.fstat(self._descriptor)):
            yield
            return
        with _returning_home():
            _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
            yield

    def socket(self, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM) -> socket.socket:
        with self.entered():
            return socket.socket(family, kind)

    def run(self, command: str | Sequence[str], *, stdin: str = "", timeout_s: float = 120) -> str:
        """Runs a command, without a shell, and returns its output. It must succeed."""
        words = _resolve(command)
        with self.entered():
            done = subprocess.run(
                words, input=stdin, capture_output=True, text=True, timeout=timeout_s
            )
        if done.returncode != 0:
            output = " ".join((done.stderr or done.stdout).split())
            raise BenchError(f"{shlex.join(words)} failed with status {done.returncode}: {output}")
        return done.stdout

    def spawn(self, command: str | Sequence[str], **options: Any) -> subprocess.Popen[Any]:
        """Starts a process that ends with this namespace, or with the calling thread."""
        words = _resolve(command)
        if setpriv := find_program("setpriv"):
            words = [setpriv, "--pdeathsig", "KILL", *words]
        with self.entered():
            process = subprocess.Popen(words, **options)
        self._processes.append(process)
        return process

    def ip(self, *commands: str) -> None:
        """Runs iproute2 commands, such as "link set eth0 up", in one process."""
        self.run("ip -batch -", stdin="".join(f"{command}\n" for command in commands))

    def wait_for_devices(self, timeout_s: float = 10) -> None:
        """A new device may drop packets for up to a second, until the kernel notes its carrier."""
        deadline = time.monotonic() + timeout_s
        while down := [
            device["ifname"]
            for device in json.loads(self.run("ip -json link show"))
            if "LOWER_UP" in device["flags"] and device["operstate"] not in ("UP", "UNKNOWN")
        ]:
            if time.monotonic() > deadline:
                raise BenchError(f"the device {down[0]} did not come up in {timeout_s:g} s")
            time.sleep(0.02)

    def wait_for_listener(self, port: int, what: str) -> None:
        wait_for(lambda: self.run(f"ss -Hltu sport {port}"), what, 30)

    def sysctl(self, settings: Mapping[str, object]) -> None:
        with self.entered():
            for key, value in settings.items():
                try:
                    Path("/proc/sys", *key.split(".")).write_text(f"{value}\n")
                except OSError as error:
                    raise BenchError(
                        f"cannot set {key} in a namespace ({error.strerror}): "
                        "in a container, use --privileged"
                    ) from None

    def counters(self) -> dict[str, int]:
        """The kernel's protocol counters, named as nstat names them: TcpRetransSegs."""
        with self.entered():
            tables = Path("/proc/thread-self/net")
            lines = ((tables / "snmp").read_text() + (tables / "netstat").read_text()).splitlines()
        counters = {}
        for names, values in zip(lines[::2], lines[1::2], strict=True):
            prefix, *keys = names.split()
            for key, value in zip(keys, values.split()[1:], strict=False):
                counters[prefix.rstrip(":") + key] = int(value)
        return counters

    def close(self) -> None:
        while self._processes:
            stop_process(self._processes.pop())
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


def wait_for(condition: Callable[[], object], what: str, timeout_s: float = 60) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            raise BenchError(f"{what} did not come up in {timeout_s:g} s")
        time.sleep(0.02)


def veth_command(name: str, peer_namespace: Namespace, peer_name: str) -> str:
    """The kernel notes a new pair's carrier up to a second late if both ends have one index."""
    peer = f"peer name {peer_name} netns {peer_namespace.path}"
    return f"link add name {name} index {next(_device_indexes)} type veth {peer}"


def connect(
    left: Namespace,
    left_address: str,
    right: Namespace,
    right_address: str,
    names: tuple[str, str] = ("eth0", "eth0"),
) -> None:
    """Joins two namespaces with a veth pair. Addresses carry their prefix: "10.0.0.1/24"."""
    left.ip(veth_command(names[0], right, names[1]))
    for namespace, address, name in zip(
        (left, right), (left_address, right_address), names, strict=True
    ):
        no_wait = " nodad" if ":" in address else ""
        namespace.ip(f"address add {address} dev {name}{no_wait}", f"link set {name} up")
    left.wait_for_devices()
    right.wait_for_devices()


def stop_process(process: subprocess.Popen[Any], grace_s: float = 5) -> None:
    """SIGTERM, so that it can clean up, and then SIGKILL."""
    process.terminate()
    try:
        process.wait(grace_s)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _resolve(command: str | Sequence[str]) -> list[str]:
    name, *arguments = shlex.split(command) if isinstance(command, str) else command
    if (program := find_program(name)) is None:
        package = "iproute2" if name in ("ip", "tc", "ss") else "it"
        raise BenchError(f"the program {name} is missing: install {package}")
    return [program, *arguments]


@contextmanager
def _returning_home() -> Iterator[None]:
    home = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        try:
            if not os.path.samestat(os.stat(_CURRENT), os.fstat(home)):
                _check(_libc.setns(home, _CLONE_NEWNET))
        finally:
            os.close(home)
