"""The new process's view of the one that it replaces. Every call blocks."""

import socket
from collections.abc import Callable
from typing import Self

from warpproxy.handover.channel import FORMAT_VERSION, Channel, HandoverError, address_of
from warpproxy.relay import Mode
from warpproxy.relay.saved import SavedFlow


class Predecessor(Channel):
    @classmethod
    def connect(cls, pid: int) -> Self:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            sock.setblocking(False)
            sock.connect(address_of(pid))
        except OSError:
            sock.close()
            raise HandoverError(
                f"--take-over {pid}: no warpproxy with that process id is serving in this network "
                "namespace; its log names the id"
            ) from None
        return cls(sock)

    def take_sockets(self, max_flows: int) -> dict[str, socket.socket]:
        hello, _ = self.receive("hello")
        if hello.get("version") != FORMAT_VERSION:
            raise HandoverError(
                f"process {self.peer_pid} hands over in format {hello.get('version')}, and this "
                f"version reads {FORMAT_VERSION}: drain it, and start without --take-over"
            )
        if hello["flows"] > max_flows:
            raise HandoverError(
                f"process {self.peer_pid} has {hello['flows']} flows, and this one has room for "
                f"{max_flows}: raise `ulimit -n` or relay.max_flows"
            )
        inherited: dict[str, socket.socket] = {}
        while True:
            message, sockets = self.receive("sockets", "start")
            if message["kind"] == "start":
                return inherited
            inherited.update(zip(message["names"], sockets, strict=True))

    def take_flows(self, restore: Callable[[SavedFlow], None]) -> int:
        """Say that we are serving, and take every flow. Returns how many."""
        self.send({"kind": "ready"})
        count = 0
        while True:
            # It first finishes its dials, and only its own config says how long those may take.
            message, sockets = self.receive("flows", "done", timeout_s=None)
            flows = [
                SavedFlow(client, server, Mode(flow["mode"]), flow["state"])
                for flow, client, server in zip(
                    message.get("flows", ()), sockets[::2], sockets[1::2], strict=True
                )
            ]
            try:
                self.send({"kind": "received"})
            except HandoverError:
                for flow in flows:
                    flow.close()
                raise
            for flow in flows:
                restore(flow)
            count += len(flows)
            if message["kind"] == "done":
                return count
