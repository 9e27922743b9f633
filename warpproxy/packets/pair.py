"""--pair: gateways repair the UDP and ESP between their sites, which travels as it would anyway."""

import asyncio
import contextlib
import logging
import math
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from ipaddress import ip_address, ip_network
from pathlib import Path

from warpproxy.config.packets import ANY_PARTNER, PacketsConfig
from warpproxy.diagnosis.units import duration
from warpproxy.errors import WarpproxyError
from warpproxy.packets import pair_rules
from warpproxy.packets._pair import Pair
from warpproxy.packets._stage import Output
from warpproxy.packets.greeting import Greeter, Trouble
from warpproxy.packets.partners import Link, Partners
from warpproxy.packets.queues import Role, enlarge_buffer
from warpproxy.packets.service import Duty, Report, Service
from warpproxy.packets.site import FAMILIES, IpAddress, IpNetwork, Site, interface_toward
from warpproxy.packets.sodium import sodium_functions
from warpproxy.packets.table import PacketTable

log = logging.getLogger(__name__)

_ROLES = Role.PAIR_CHANNEL, Role.PAIR_OUT, Role.PAIR_IN, Role.PAIR_ELSEWHERE
_IP_PKTINFO = 8
_TRACKED_FLOWS = Path("/proc/sys/net/netfilter/nf_conntrack_count")
_ROUTES_EVERY_S = 2
_RESOLVE_EVERY_S = 5
#: So that a partner that is merely a moment slower to start costs no warning.
_GRACE_S = 2
_INCIDENT_S = 10
_PLAIN = "Its site's UDP and ESP pass untouched."
_TROUBLES = {
    Trouble.WRONG_KEY: "greetings with {} fail authentication: give both gateways the same key",
    Trouble.OLD_VERSION: "{} speaks an older format: upgrade both gateways together",
    Trouble.OURSELVES: "{} is this gateway itself: give --pair the other one's address",
}


class Pairing(Service):
    name = "pair"
    whole_packets = True

    def __init__(
        self,
        table: PacketTable,
        output: Output,
        current_config: Callable[[], PacketsConfig],
        lans: Sequence[str],
    ) -> None:
        """A reload replaces the config, and the keys are then read again."""
        self._table, self._current_config, self._lans = table, current_config, lans
        config = self._config = current_config()
        self._host = None if config.pair == ANY_PARTNER else config.pair
        try:
            self._keys = config.read_pair_keys()
        except ValueError as error:
            raise WarpproxyError(str(error)) from None
        self._greeter = Greeter(self._keys)
        self._stage = Pair(
            output, sodium_functions(), self._greeter.door, config.max_hold_ms, config.max_repair_ms
        )
        self.stages = dict.fromkeys(_ROLES, self._stage)
        self._sockets = _bind(config.pair_port)
        descriptors = {version: sock.fileno() for version, sock in self._sockets.items()}
        self._partners = Partners(
            self._stage, self._greeter, self._keys, descriptors, config.pair_port, self._send
        )
        self._resolved: list[IpAddress] = []
        self._unresolved: str | None = None
        self._resolving = asyncio.create_task(self._keep_resolving())
        self._own_site = Site()
        self._other_addresses: list[IpAddress] = []
        self._routed: object = None
        self._routes_due_s = 0.0
        self._site_chains = ""
        self._knows_helpers = False
        self._logged: dict[tuple[IpAddress, str], str] = {}
        self._problem: str | None = None
        self._quiet_until_s = math.inf

    def close(self) -> None:
        self._resolving.cancel()
        for sock in self._sockets.values():
            sock.close()

    def rules(self) -> Iterator[str]:
        table, port = self._table, self._config.pair_port
        switches = table.switch("pair_on"), table.switch("paired")
        yield from pair_rules.fixed_rules(table, port, self._greeter.door, *switches)
        yield pair_rules.key_chain(self._keys)

    def renew(self, duty: Duty) -> None:
        now_s, table = time.monotonic(), self._table
        if (config := self._current_config()) is not self._config:
            self._config = config
            self._reload_keys()
        if duty is not Duty.ACTIVE:
            self._partners.leave()
            self._logged, self._quiet_until_s = {}, math.inf
            return
        for version in self._sockets:
            table.turn_on("pair_on", version)
        self._partners.update(now_s, [*self._resolved, *self._other_addresses])
        links = [link for link, _ in self._partners.links]
        routed = [
            (link.session_id, link.address, link.site, link.is_impaired_here) for link in links
        ]
        if routed != self._routed or now_s >= self._routes_due_s:
            self._routed, self._routes_due_s = routed, now_s + _ROUTES_EVERY_S
            self._exempt_helped_flows()
            self._follow_routes(links)
        for version in {link.address.version for link in links}:
            table.turn_on("paired", version)
        for address, is_queued in self._stage.foreign_sources():
            table.renew(Role.PAIR_ELSEWHERE, address)
            if is_queued:
                table.renew(Role.PAIR_IN, address)
        self._log_partners()
        self._note_problem(now_s)

    def totals(self) -> dict[str, int]:
        totals, partners = self._stage.totals(), self._partners
        totals["forged"] += partners.refused_greetings
        totals["over_limit"] += partners.refused_sessions
        return totals | {"partners": partners.count}

    def problem(self) -> str | None:
        return self._problem

    async def reports(self, duty: Duty) -> list[Report]:
        links = sorted(self._partners.links, key=lambda each: not each[0].is_impaired)
        if links or not (self._host or self._problem):
            return [self._report(link, name) for link, name in links]
        finding = f"No pair: {self._problem or 'the partner does not answer'}."
        if duty is not Duty.ACTIVE:
            finding = f"The packet path is {duty}."
        peer = next(map(str, self._resolved), self._host or ANY_PARTNER)
        return [Report(self.name, peer, "silent", finding, _PLAIN, {"rtt_us": 0, "lateness_us": 0})]

    def _report(self, link: Link, name: str) -> Report:
        counts = link.counts
        figures = {"rtt_us": link.rtt_ns / 1e3, "lateness_us": link.lateness_ns / 1e3, **counts}
        paired = f"Paired{f' with {name}' if name else ''}, {duration(figures['rtt_us'])} away"
        words = "healthy", f"{paired}, over a clean link.", _PLAIN
        if link.is_impaired:
            finding = (
                f"{paired}. Of the packets from there, {counts['reordered']} were overtaken, "
                f"{counts['repaired']} repaired, and {counts['congestion_losses']} lost to "
                f"congestion, which the endpoints must see. It was sent {counts['resent']} again."
            )
            bound = duration(1e3 * self._config.max_repair_ms)
            words = "repairing", finding, f"warpproxy holds a packet {bound} at most."
        return Report(self.name, str(link.address), *words, figures)

    def _reload_keys(self) -> None:
        try:
            keys = self._config.read_pair_keys()
            self._partners.use_keys(keys)
            self._table.define(pair_rules.key_chain(keys), flushing=["chain pair_keys"])
        except (ValueError, WarpproxyError) as error:
            log.error("the pair's keys are not reloaded: %s", error)

    async def _keep_resolving(self) -> None:
        while self._host:
            if not self._partners.links:
                try:
                    found = await asyncio.get_running_loop().getaddrinfo(
                        self._host, None, type=socket.SOCK_DGRAM
                    )
                except OSError as error:
                    self._unresolved = (
                        f"the name {self._host} does not resolve ({error.strerror}): "
                        "correct --pair, or this host's DNS"
                    )
                else:
                    self._resolved = list(dict.fromkeys(ip_address(row[4][0]) for row in found))
                    self._unresolved = None
            await asyncio.sleep(_RESOLVE_EVERY_S)

    def _send(self, text: bytes, address: IpAddress, port: int, source: IpAddress | None) -> None:
        control = []
        if source and source.version == 4:
            control = [(socket.IPPROTO_IP, _IP_PKTINFO, struct.pack("4x4s4x", source.packed))]
        elif source:
            control = [(socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, source.packed + bytes(4))]
        # Such as no route. It is tried again, and the silence is reported.
        with contextlib.suppress(OSError):
            self._sockets[address.version].sendmsg([text], control, 0, (str(address), port))

    def _exempt_helped_flows(self) -> None:
        if self._knows_helpers or not _tracks_connections():
            return
        self._knows_helpers = True
        try:
            self._table.define(pair_rules.helper_chain())
        except WarpproxyError as error:
            log.warning(
                "a repair may lack what a conntrack helper rewrites (%s): load the module nft_ct",
                error,
            )

    def _follow_routes(self, links: Sequence[Link]) -> None:
        interfaces = {link.address: interface_toward(link.address) for link in links}
        own = Site.behind(self._lans, set(interfaces.values()))
        if own != self._own_site:
            self._own_site = own
            self._stage.set_site(bytes(own))
        networks: dict[pair_rules.Way, list[IpNetwork]] = defaultdict(list)
        self._other_addresses = []
        for link in links:
            site, version = Site.parse(link.site).apart_from(own), link.address.version
            theirs = [network for network in site.networks if network.version == version]
            self._stage.set_networks(link.session_id, theirs)
            if interface := interfaces[link.address]:
                way = pair_rules.Way(link.is_impaired_here, interface, version)
                networks[way] += [ip_network(link.address), *theirs]
            if self._host:
                unnamed = {a.version for a in own.addresses} - {a.version for a in self._resolved}
                self._other_addresses += [a for a in site.addresses if a.version in unnamed]
        if (chains := pair_rules.site_chains(networks)) != self._site_chains:
            self._site_chains = chains
            try:
                self._table.define(chains, ["chain pair_from_sites", "chain pair_to_sites"])
            except WarpproxyError as error:
                log.error("the partners' sites are not repaired: %s", error)

    def _log_partners(self) -> None:
        current = {
            (link.address, name): f"{link.address}{f' ({name})' if name else ''}"
            for link, name in self._partners.links
        }
        for partner in current.keys() - self._logged.keys():
            log.info("paired with %s", current[partner])
        for partner in self._logged.keys() - current.keys():
            log.info("no longer paired at %s", self._logged[partner])
        self._logged = current

    def _note_problem(self, now_s: float) -> None:
        self._quiet_until_s = min(self._quiet_until_s, now_s + _GRACE_S)
        incident, problem = self._partners.last_incident, None
        if self._host and self._partners.links:
            self._quiet_until_s = now_s + _GRACE_S
        elif incident and now_s - incident.time_s < _INCIDENT_S:
            trouble = _TROUBLES[incident.trouble]
            problem = trouble.format(incident.address)
            # Only the first address is named, so that strangers cannot fill the log.
            if self._problem and (not self._host or self._problem.endswith(trouble.split("}")[1])):
                problem = self._problem
        elif self._host and now_s >= self._quiet_until_s:
            problem = self._unresolved or (
                f"{self._host} is silent: run it with --pair, "
                f"and let UDP port {self._config.pair_port} reach it"
            )
        if problem and problem != self._problem:
            log.warning("not paired, for %s", problem)
        self._problem = problem


def _tracks_connections() -> bool:
    try:
        return int(_TRACKED_FLOWS.read_text()) > 0
    except OSError:
        return False


def _bind(port: int) -> dict[int, socket.socket]:
    """For sending, by IP version. What arrives is taken from the queue, before any socket."""
    sockets = {}
    with contextlib.ExitStack() as stack:
        for version, family in FAMILIES.items():
            try:
                sock = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            except OSError:
                continue  # The kernel lacks this IP version.
            sock.setblocking(False)
            # The process that replaces us binds it too.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)
            enlarge_buffer(sock, socket.SO_SNDBUF)
            if version == 6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            try:
                sock.bind(("", port))
            except OSError as error:
                raise WarpproxyError(
                    f"cannot use UDP port {port} ({error.strerror}): "
                    "free it, or set packets.pair_port on both gateways"
                ) from None
            sockets[version] = sock
        stack.pop_all()
    return sockets
