"""Keeps a Kubernetes sidecar's container running, whatever becomes of the proxy in it.

A container that ends makes its whole pod unready, though the pod works without the proxy.

    supervise.py ARGUMENTS   runs `warpproxy ARGUMENTS`, and again if it ends or hangs
    supervise.py --wait      returns when the proxy is ready, or has had its time. It never fails.
"""

import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from healthcheck import problem

START_WAIT_S = 10
CHECK_INTERVAL_S = 5
#: A proxy that has answered, and then does not for this long, is killed.
HUNG_AFTER_S = 20
LONGEST_PAUSE_S = 60
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
SIGNALS = {*STOP_SIGNALS, signal.SIGHUP, signal.SIGCHLD}


def say(message: str) -> None:
    print(f"supervise: {message}", file=sys.stderr, flush=True)


def wait_for_proxy() -> None:
    deadline_s = time.monotonic() + START_WAIT_S
    while problem("/readyz") and time.monotonic() < deadline_s:
        time.sleep(0.1)


def make_token() -> None:
    """An admin server off loopback needs one. Commands in this container read the same file."""
    name = os.environ.get("WARPPROXY_ADMIN_TOKEN_FILE")
    if name and not (file := Path(name)).exists():
        file.touch(0o600)
        file.write_text(secrets.token_hex(16))


def run_proxy(arguments: list[str]) -> bool:
    """Returns whether we were told to stop."""
    make_token()
    proxy = subprocess.Popen(
        ["warpproxy", *arguments],
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS),
    )
    is_stopping, answered_s = False, None
    while proxy.poll() is None:
        if received := signal.sigtimedwait(SIGNALS, CHECK_INTERVAL_S):
            is_stopping |= received.si_signo in STOP_SIGNALS
            if received.si_signo != signal.SIGCHLD:
                proxy.send_signal(received.si_signo)
        elif not problem("/healthz"):
            answered_s = time.monotonic()
        elif answered_s is not None and time.monotonic() - answered_s > HUNG_AFTER_S:
            say("the proxy hangs, so it is killed")
            proxy.kill()
    if not is_stopping:
        say(f"the proxy ended with status {proxy.returncode}: connections go direct")
    return is_stopping


def supervise(arguments: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    pause_s = 1
    while True:
        began_s = time.monotonic()
        try:
            if run_proxy(arguments):
                return
        except OSError as error:
            say(f"cannot start the proxy ({error}): connections go direct")
        if time.monotonic() - began_s > LONGEST_PAUSE_S:
            pause_s = 1
        if signal.sigtimedwait(STOP_SIGNALS, pause_s):
            return
        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)


if sys.argv[1:] == ["--wait"]:
    wait_for_proxy()
else:
    supervise(sys.argv[1:])
