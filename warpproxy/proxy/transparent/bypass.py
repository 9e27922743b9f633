"""Sends the connections that are like a failed one direct for a while, and says so."""

import logging
import time
from collections.abc import Mapping
from enum import Enum

from warpproxy.capture.injector import Injector
from warpproxy.capture.marks import Kind
from warpproxy.capture.rules.handshake import AVOID_S
from warpproxy.capture.segments import Segment
from warpproxy.config import Address

log = logging.getLogger(__name__)

_LOG_INTERVAL_S = 10


class Fault(Enum):
    """A failure that would happen again: how widely to avoid it, and its cause.

    _machine.pxd has them in the same order.
    """

    SILENT_SERVER = Kind.NOTE_AVOID_PORT, "no answer to our SYN came back in time"
    REPLY_AROUND = (
        Kind.NOTE_AVOID_HOST,
        "its replies reach the client around this host",
    )
    SYN_ASTRAY = (
        Kind.NOTE_AVOID_HOST,
        "our SYN is routed otherwise than the client's",
    )
    ANSWER_ASTRAY = (
        Kind.NOTE_AVOID_PORT,
        "our answer would leave by another interface than the client's SYN came by",
    )
    SYN_DROPPED = Kind.NOTE_AVOID_PORT, "the firewall drops our packets on lo"
    ANSWER_DROPPED = (
        Kind.NOTE_AVOID_PORT,
        "the firewall drops our answer to the client, as a VPN's rule against spoofing does",
    )
    ACK_DROPPED = (
        Kind.NOTE_AVOID_CLIENT,
        "the input chain drops the client's packets",
    )
    ANSWER_UNHEARD = Kind.NOTE_AVOID_CLIENT, "the client does not hear our answer"
    SILENT_CLIENT = (
        Kind.NOTE_AVOID_CLIENT,
        "the client's ACK never reached our listener",
    )

    def __init__(self, note: Kind, cause: str) -> None:
        self.note, self.cause = note, cause


class Bypass:
    def __init__(self, injectors: Mapping[int, Injector]) -> None:
        self._injectors = injectors
        self._quiet_until_s: dict[tuple[Fault, Kind], float] = {}

    def add(self, syn: Segment, fault: Fault, *, whole_source: bool = False) -> None:
        for note in (fault.note, *([Kind.NOTE_AVOID_SOURCE] if whole_source else [])):
            self._injectors[syn.ends.version].note(note, syn)
            now_s = time.monotonic()
            if now_s >= self._quiet_until_s.get((fault, note), 0):
                self._quiet_until_s[fault, note] = now_s + _LOG_INTERVAL_S
                message = "bypassing %s for %d s: %s; see `warpproxy doctor`"
                log.warning(message, _scope(syn, note), AVOID_S[note], fault.cause)


def _scope(syn: Segment, note: Kind) -> str:
    client, server = syn.ends.source_address[0], Address(*syn.ends.destination_address)
    return {
        Kind.NOTE_AVOID_HOST: server.host,
        Kind.NOTE_AVOID_PORT: str(server),
        Kind.NOTE_AVOID_CLIENT: f"{server} from {client}",
        Kind.NOTE_AVOID_SOURCE: f"everything from {client}",
    }[note]
