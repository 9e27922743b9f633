"""The old process's view of the one that replaces it. Every call blocks."""

import os
import socket
from collections.abc import Mapping

from warpproxy.handover.channel import (
    FORMAT_VERSION,
    MAX_SOCKETS,
    Channel,
    HandoverError,
    address_of,
)
from warpproxy.relay import Relay
from warpproxy.relay.saved import SavedFlow

START_TIMEOUT_S = 60.0
# A batch stands still while it travels, so it is kept to a few milliseconds' work.
BATCH_HELD_BYTES = 1 << 20


def listen_for_successors() -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        listener.bind(address_of(os.getpid()))
        listener.listen()
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


class Successor(Channel):
    def offer(self, sockets: Mapping[str, socket.socket], flow_count: int) -> None:
        """Share the listeners, and return once the successor serves on them."""
        self.send({"kind": "hello", "version": FORMAT_VERSION, "flows": flow_count})
        names = list(sockets)
        for start in range(0, len(names), MAX_SOCKETS):
            batch = names[start : start + MAX_SOCKETS]
            self.send({"kind": "sockets", "names": batch}, [sockets[name] for name in batch])
        self.send({"kind": "start"})
        self.receive("ready", timeout_s=START_TIMEOUT_S)

    def give_flows(self, relay: Relay) -> int:
        """Returns how many. On HandoverError, those that did not arrive are back in the relay."""
        count = 0
        while batch := _take_batch(relay):
            try:
                self._give(batch)
            except HandoverError:
                for flow in batch:
                    relay.restore(flow)
                raise
            for flow in batch:
                flow.close()
            count += len(batch)
        self.send({"kind": "done"})
        self.receive("received")
        return count

    def _give(self, batch: list[SavedFlow]) -> None:
        flows = [{"mode": flow.mode, "state": flow.state} for flow in batch]
        sockets = [sock for flow in batch for sock in (flow.client, flow.server)]
        self.send({"kind": "flows", "flows": flows}, sockets)
        try:
            self.receive("received")
        except HandoverError:
            # Two owners would corrupt the streams. After this, either its acknowledgement is in
            # our queue, or it fails to send one and leaves the flows alone.
            self.refuse_more()
            self.receive("received")


def _take_batch(relay: Relay) -> list[SavedFlow]:
    batch: list[SavedFlow] = []
    held_bytes = 0
    while 2 * len(batch) < MAX_SOCKETS and held_bytes < BATCH_HELD_BYTES:
        if (flow := relay.export_flow()) is None:
            break
        batch.append(flow)
        held_bytes += sum(len(leg["held"]) for leg in flow.state["legs"])
    return batch
