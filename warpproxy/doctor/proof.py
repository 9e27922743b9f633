"""Captures a real connection through the host's own rules, and says where it stops.

It takes a slot and the rules of a proxy for a moment, for its one connection alone. Whatever would
leave the host is dropped after the last of the host's rules, so no other host hears of it. At a
gateway the client is a script, whose frames are made to arrive at the LAN interface.
"""

import contextlib
import select
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, ip_network

from warpproxy.capture import host_facts, sockets
from warpproxy.capture.injector import set_mark
from warpproxy.capture.inspector import Inspector
from warpproxy.capture.marks import Kind
from warpproxy.capture.packet_log import Event, Logged
from warpproxy.capture.policy import Policy
from warpproxy.capture.routes import ELSEWHERE, Routes
from warpproxy.capture.rules.gateway import CLIENT_ZONE
from warpproxy.capture.rules.text import AFTER_FIREWALL, Family, chain
from warpproxy.capture.segments import FAMILIES, Ends, Segment
from warpproxy.capture.session import Session, usable_versions
from warpproxy.capture.table import OwnedTable
from warpproxy.config import Address
from warpproxy.config.capture import CaptureConfig, Selector
from warpproxy.doctor.finding import Finding, Status
from warpproxy.errors import WarpproxyError

_CHECK = "connection"
_MOST_SERVERS = 4
_USUAL_PORT = 443
_STEP_S = 0.5
_ETHER_TYPES = {4: b"\x08\x00", 6: b"\x86\xdd"}
_ALLOW_LO = "accept `iif lo` and `oif lo` ahead of the rule that drops them, in every table"


class _StoppedError(Exception):
    def __init__(self, what: str, fix: str, status: Status = Status.WARN) -> None:
        self.what, self.fix, self.status = what, fix, status


def connections(config: CaptureConfig) -> Iterator[Finding]:
    """One for each network in `accelerate`, or else for each interface that has a route."""
    tried = list(_samples(config))[:_MOST_SERVERS]
    if not tried:
        yield Finding(_CHECK, Status.WARN, "there is no route to try one on", "see `ip route`")
    for client, server in tried:
        try:
            with contextlib.ExitStack() as stack:
                _Trial(stack, config, client, server).run()
        except _StoppedError as stop:
            yield Finding(_CHECK, stop.status, f"to {server}: {stop.what}", stop.fix)
        except (OSError, WarpproxyError) as error:
            yield Finding(_CHECK, Status.WARN, f"to {server}: {error}", "see the checks above")
        else:
            detail = f"one to {server} was captured, and stopped before it left this host"
            yield Finding(_CHECK, Status.OK, detail)


def _samples(config: CaptureConfig) -> Iterator[tuple[str | None, Address]]:
    """A server, and for a gateway a client, that are like real ones."""
    devices = {name: index for index, name in socket.if_nameindex()}
    lan = devices.get(config.gateway, -1) if config.gateway else None
    with contextlib.closing(Routes()) as routes:
        for version in usable_versions():
            # An interface's widest route is listed last, and so stands for it.
            listed = sorted(routes.unicast(version), key=lambda route: -route.network.prefixlen)
            usable = [route for route in listed if not route.network.is_link_local]
            inside = [r.network for r in usable if r.device == lan and r.network.prefixlen]
            outside = {r.device: r.network for r in usable if r.network not in inside[-1:]}
            chosen = [each for each in config.accelerate if each.network]
            for selector in chosen or map(Selector, outside.values()):
                network = selector.network
                if network and network.version == version and (inside or not lan):
                    server = _address_in(network, routes)
                    client = _address_in(inside[-1], routes, server) if lan else None
                    if server and (client or not lan):
                        yield client, Address(server, (selector.ports or [_USUAL_PORT])[0])


def _address_in(
    network: IPv4Network | IPv6Network, routes: Routes, taken: str | None = None
) -> str | None:
    if not network.prefixlen:
        return ELSEWHERE[network.version]
    last = [network[-n] for n in (2, 3, 4) if n < network.num_addresses] or [network[-1]]
    return next((str(a) for a in last if str(a) != taken and not routes.is_local(a.packed)), None)


class _Trial:
    def __init__(
        self,
        stack: contextlib.ExitStack,
        config: CaptureConfig,
        client: str | None,
        server: Address,
    ) -> None:
        self._stack, self._lan, self._client, self._server = stack, config.gateway, client, server
        version = self._version = 6 if ":" in server.host else 4
        self._table = table = OwnedTable(config.mark_mask, is_visitor=True)
        stack.callback(table.close)
        self._listener = self._socket(table.mark(Kind.CLIENT_LEG))
        self._dial = self._socket(table.mark(Kind.SERVER_LEG))
        self._application = stack.enter_context(socket.socket(FAMILIES[version]))
        self._application.bind(("", 0))
        self._dial.bind((client or "", 0))
        self._port = (self._dial if client else self._application).getsockname()[1]
        only = Selector(ip_network(server.host), (server.port, server.port))
        narrow = config.model_copy(update={"accelerate": (only,), "bypass": ()})
        policy = Policy(narrow, host=replace(host_facts.read(config), hindrances=()))
        port = sockets.listen(self._listener, version)
        self._session = Session(table, policy, {version: port}, evicts_at_close=False)
        stack.callback(self._session.close)
        # The rules go before the routes, and the sockets before the rules.
        stack.callback(table.close)
        for sock in (self._listener, self._dial, self._application):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            stack.callback(sock.close)

    def _socket(self, mark: int) -> socket.socket:
        return self._stack.enter_context(sockets.new_socket(self._version, mark))

    def run(self) -> None:
        held = self._hold()
        syn, injector = held.segment, self._session.injectors[self._version]
        self._stack.callback(
            self._session.conntrack.forget, syn.ends, CLIENT_ZONE if self._lan else 0
        )
        self._try_dial(held)
        admitted = Kind.ADMITTED_REMOTE if self._lan else Kind.ADMITTED_LOCAL
        with contextlib.suppress(PermissionError):
            injector.send(syn, admitted)
        answer = self._next(Event.ANSWERED)
        if answer is None:
            raise _StoppedError(
                "the firewall drops our handshake with the client, so connections go direct",
                _ALLOW_LO + (", and our output" if self._lan else ""),
            )
        if self._lan:
            self._arrive(answer.segment.acknowledgment())
        if not select.select([self._listener], [], [], _STEP_S)[0]:
            with contextlib.suppress(OSError):
                injector.send(syn.reset(), admitted)
            raise _StoppedError(
                "the firewall drops the client's ACK, so connections go direct or hang",
                "add `ct state established accept` to the input chain",
                Status.FAIL,
            )
        with self._listener.accept()[0] as leg:
            if not self._lan:
                self._exchange(leg)

    def _hold(self) -> Logged:
        family, host = Family(self._version), self._server.host
        ports = f"{{ {self._port}, {self._dial.getsockname()[1]} }}"
        guard = chain(
            "guard",
            f"oif != lo {family.ip} daddr {host} tcp sport {ports} drop",
            f"oif != lo {family.ip} saddr {host} tcp dport {ports} drop",
            hook=f"filter hook postrouting priority {AFTER_FIREWALL + 1}",
        )
        direction = Event.ROUTED if self._lan else Event.OUTBOUND
        others = chain(f"holdout_{direction}", f"tcp sport != {self._port} accept")
        self._table.define(f"{guard}\n{others}\n{chain('holdout_inbound', 'accept')}")
        self._session.lease.renew(is_open=True)
        if self._client:
            ends = Ends.between((self._client, self._port), (host, self._server.port))
            self._arrive(Segment.syn(ends))
        else:
            self._application.setblocking(False)
            self._application.connect_ex((host, self._server.port))
        if held := self._next(direction):
            return held
        raise _StoppedError(
            "the host's rules drop, mark or translate its SYN, so capture is not proven",
            "name a server that they allow, with --accelerate ADDRESS:PORT",
        )

    def _try_dial(self, held: Logged) -> None:
        marks = self._table.marks
        set_mark(self._dial, marks.of(Kind.SERVER_LEG) | held.mark & ~marks.mask)
        self._dial.connect_ex(held.segment.ends.destination_address)
        seen = self._next(Event.DIALLED, Event.ASTRAY)
        # At a gateway it has the client's ends, and would take the client's ACK.
        self._dial.close()
        if seen is None:
            raise _StoppedError(
                "the firewall drops our SYN, so connections go direct",
                f"add `{marks.is_any_proxys()} accept` to the output chain",
            )
        if seen.event is Event.ASTRAY:
            raise _StoppedError(
                "our SYN is routed otherwise than the client's, so connections go direct",
                "route by address, or by a mark with a mask: see `ip rule`",
            )

    def _exchange(self, leg: socket.socket) -> None:
        for sender, receiver in ((self._application, leg), (leg, self._application)):
            sender.send(b"?")
            if not select.select([receiver], [], [], _STEP_S)[0]:
                raise _StoppedError("the firewall drops its data on lo", _ALLOW_LO, Status.FAIL)

    def _arrive(self, segment: Segment) -> None:
        assert self._lan is not None
        try:
            inspector = Inspector()
        except OSError:
            raise _StoppedError(
                "playing a client of the LAN needs eBPF, so capture is not proven",
                "run as root, or grant CAP_BPF and CAP_PERFMON",
            ) from None
        address = (host_facts.hardware_address(self._lan) or "00" * 6).replace(":", "")
        # From the interface's own address, so that a bridge learns of no new neighbour.
        frame = 2 * bytes.fromhex(address) + _ETHER_TYPES[self._version] + segment.packet()
        with contextlib.closing(inspector):
            # Loading the programs may have used the lease up.
            self._session.lease.renew(is_open=True)
            inspector.receive(frame, socket.if_nametoindex(self._lan))

    def _next(self, *events: Event) -> Logged | None:
        packet_log, deadline_s = self._session.packet_log, time.monotonic() + _STEP_S
        while select.select([packet_log], [], [], max(deadline_s - time.monotonic(), 0))[0]:
            if found := [logged for logged in packet_log.read() if logged.event in events]:
                return found[0]
        return None
