"""The product, driven as an operator drives it: its command line and its admin port."""

import http.client
import json
import os
import re
import signal
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from warpbench.closing import Closing
from warpbench.errors import BenchError
from warpbench.namespaces import Namespace, stop_process
from warpbench.workloads import usage


def installed_script(name: str) -> str:
    """The command that belongs to this interpreter, whether or not it is on the PATH."""
    script = Path(sysconfig.get_path("scripts"), name)
    return str(script) if script.exists() else name


def free_port(namespace: Namespace) -> int:
    with namespace.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


class ProxyProcess(Closing):
    """`warpproxy run ARGUMENTS` in a namespace, with its admin server on a free loopback port."""

    def __init__(
        self,
        namespace: Namespace,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        *,
        admin: bool = True,
    ) -> None:
        self.namespace = namespace
        self.admin_port = free_port(namespace) if admin else 0
        admin_flag = ["--admin", f"127.0.0.1:{self.admin_port}"] if admin else []
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - close() owns it
        self._final_log: str | None = None
        self.process = namespace.spawn(
            [installed_script("warpproxy"), "run", *admin_flag, *arguments],
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            process_group=0,  # Ctrl-C goes to its owner, who stops it in order
        )

    @property
    def log(self) -> str:
        """All that it has written to stdout and stderr."""
        if self._final_log is not None:
            return self._final_log
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def get(self, path: str, timeout_s: float = 5) -> tuple[int, str]:
        """The status and body of an admin route."""
        address = ("127.0.0.1", self.admin_port)
        with closing(http.client.HTTPConnection(*address, timeout=timeout_s)) as connection:
            with self.namespace.entered():
                connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_json(self, path: str, timeout_s: float = 5) -> Any:
        status, body = self.get(path, timeout_s)
        if status != 200:
            raise BenchError(f"warpproxy answered {path} with status {status}")
        return json.loads(body)

    def check_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            last_line = (self.log.strip().splitlines() or ["no output"])[-1]
            raise BenchError(f"warpproxy ended with status {status}: {last_line}")

    def metric(self, name: str) -> float:
        """The sum over its labels."""
        found = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics", 60)[1], re.MULTILINE)
        return sum(map(float, found))

    def check_relayed(self, least_bytes: int) -> None:
        """A transparent proxy fails open, so a figure could otherwise be that of a direct flow."""
        if self.metric("warpproxy_relayed_bytes_total") < least_bytes:
            metrics = self.get("/metrics", 60)[1]
            counted = re.findall(r'handshakes_total{outcome="(\w+)"} ([1-9]\d*)', metrics)
            outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counted)
            raise BenchError(
                f"the transfer went around a proxy that counted {outcomes or 'no connection'}, "
                f"and whose log ends: {self.log[-200:]}"
            )

    def wait_ready(
        self, timeout_s: float = 120, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """`meanwhile` may raise, to give up early."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            meanwhile()
            self.check_alive()
            with suppress(OSError):
                if self.get("/readyz")[0] == 200:
                    return
            time.sleep(0.02)
        raise BenchError(f"warpproxy was not ready after {timeout_s:g} s")

    def cpu_s(self) -> float:
        return usage.cpu_s(self.process.pid)

    def stop(self, grace_s: float = 10) -> int:
        """Sends SIGTERM and returns the exit status."""
        self.process.send_signal(signal.SIGCONT)
        stop_process(self.process, grace_s)
        return int(self.process.returncode)

    def close(self, grace_s: float = 3) -> None:
        self.stop(grace_s)
        self._final_log = self.log
        self._log.close()
