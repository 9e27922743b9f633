"""Keeps the timestamp rules in step with the config, and with what the paths turn out to be."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address

from warpproxy.capture import timestamps
from warpproxy.capture.marks import Kind
from warpproxy.capture.nftables import NftablesError
from warpproxy.config import Config
from warpproxy.congestion import PathStatus, Verdict
from warpproxy.runtime import Component, Runtime

log = logging.getLogger(__name__)

#: Near the bound that guards a connection without timestamps against sequence wrap.
FAST_PATH_BPS = 800e6
#: The bound does not apply below this RTT.
BOUNDED_RTT_US = 1000
SURVEY_INTERVAL_S = 5


class TimestampStripper(Component):
    """Starts before the front ends. Where it cannot have rules, the proxy runs on without."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._survey: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self.reload(self.runtime.config)

    async def reload(self, config: Config) -> None:
        runtime = self.runtime
        is_installed = runtime.dial_mark != 0
        if not is_installed and not timestamps.strips_anything(config):
            runtime.timestamps_problem = None
            return
        listeners = await _forward_listeners(config)
        try:
            chains = timestamps.chains(config, runtime.table.slot, listeners)
            if is_installed:
                runtime.table.define(chains, replacing=timestamps.CHAINS)
            else:
                runtime.table.define(f"{timestamps.sets()}\n{chains}")
        except NftablesError as error:
            if is_installed:
                raise
            runtime.timestamps_problem = str(error)
            log.warning("TCP timestamps stay on, which slows links that reorder: %s", error)
            return
        runtime.timestamps_problem = None
        runtime.dial_mark = runtime.table.mark(Kind.FORWARD_LEG)
        self._survey = self._survey or asyncio.create_task(self._survey_paths())

    async def stop(self) -> None:
        """The rules go with the runtime's table."""
        if self._survey:
            self._survey.cancel()

    async def _survey_paths(self) -> None:
        while True:
            await asyncio.sleep(SURVEY_INTERVAL_S)
            for peer in fast_peers(self.runtime.congestion.paths()):
                # A full set only means that this peer is treated like any other.
                with contextlib.suppress(NftablesError):
                    self.runtime.table.add_elements(f"fast_peers{peer.version}", [str(peer)])


def fast_peers(paths: Iterable[PathStatus]) -> set[IPv4Address | IPv6Address]:
    """Peers for which stripping gains nothing, and costs the rate above the bound."""
    return {
        ip_address(path.peer)
        for path in paths
        if path.verdict is Verdict.CLEAR
        and path.delivery_rate_bps >= FAST_PATH_BPS
        and path.base_rtt_us >= BOUNDED_RTT_US
    }


async def _forward_listeners(config: Config) -> list[timestamps.Listener]:
    listeners = []
    for listen in (forward.listen for forward in config.forward):
        address = listen.ip
        if address is None:
            try:
                found = await asyncio.get_running_loop().getaddrinfo(
                    listen.host, None, type=socket.SOCK_STREAM
                )
            except OSError:
                continue  # The listener fails on it too, and says so.
            address = ip_address(min(found, key=lambda entry: entry[0])[4][0])
        listeners.append((address, listen.port))
    return listeners
