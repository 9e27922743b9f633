"""Starts a successor, and keeps systemd told which process is the service."""

import contextlib
import os
import socket
import subprocess
import sys

FLAG = "--take-over"


def spawn_successor() -> subprocess.Popen[bytes]:
    """Run our own command line again, with whatever version is installed now."""
    arguments = []
    words = iter(sys.orig_argv[1:])
    for word in words:
        if word == FLAG:
            next(words)
        elif not word.startswith(f"{FLAG}="):
            arguments.append(word)
    return subprocess.Popen([sys.executable, *arguments, FLAG, str(os.getpid())])


def notify_systemd(state: str) -> None:
    """sd_notify(3). Does nothing outside a unit that listens for it."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):
            address = "\0" + address[1:]
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(state.encode(), socket.MSG_DONTWAIT, address)
