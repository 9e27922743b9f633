"""Helpers that the tests share."""

import os
import subprocess
import time

import pytest

from warpbench.namespaces import Namespace, find_program, is_real_root
from warpbench.proxy_process import free_port as free_port_in
from warpbench.proxy_process import installed_script


def require(condition, reason):
    """Skips the test, or fails it in CI, where nothing may go untested."""
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must provide what this test needs: {reason}", pytrace=False)
    pytest.skip(reason)


def require_root():
    """For eBPF, and whatever else a user namespace does not allow."""
    require(is_real_root(), "needs root")


def require_programs(*names):
    for name in names:
        require(find_program(name), f"needs the program {name}")


def free_port():
    with Namespace.current() as namespace:
        return free_port_in(namespace)


def wait_until(condition, timeout_s=10, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what or condition}"
        time.sleep(0.02)
    return value


def run_script(name, *arguments, env=None, timeout_s=60):
    """Runs `warpproxy` or `warpbench` to its end."""
    return subprocess.run(
        [installed_script(name), *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
