"""The life cycle of the --forward listeners."""

import contextlib
import logging
import socket

from warpproxy.config import Address, Config
from warpproxy.config.values import Forward
from warpproxy.errors import WarpproxyError
from warpproxy.proxy.forward.named import NamedForwarder
from warpproxy.relay import loopback, sockaddr
from warpproxy.runtime import Component, Runtime

log = logging.getLogger(__name__)


class Forwarder(Component):
    """The relay's threads accept and dial for an address, and the event loop does for a name."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._listeners: dict[Address, socket.socket] = {}
        self._named = NamedForwarder(runtime)
        self._announced: frozenset[Forward] = frozenset()

    async def start(self) -> None:
        await self.reload(self.runtime.config)

    def on_taken_over(self) -> None:
        # A client wakes one worker only, perhaps the old process's as it stopped accepting.
        # Watching a listener anew finds whoever waits there.
        for forward in self.runtime.config.forward:
            self._serve(forward)

    async def reload(self, config: Config) -> None:
        self._open_listeners(config.forward)
        wanted = {forward.listen for forward in config.forward}
        for address in self._listeners.keys() - wanted:
            self._close(address)
        for forward in config.forward:
            self._serve(forward)
        self._announced = frozenset(config.forward)

    async def drain(self) -> None:
        for address, listener in list(self._listeners.items()):
            if self.runtime.shared_with_peer:
                self._pause(listener)
            else:
                self._close(address)
        await self._named.finish_dials()

    async def resume(self) -> None:
        await self.start()

    async def stop(self) -> None:
        for address in list(self._listeners):
            self._close(address)
        await self._named.close()

    def _open_listeners(self, forwards: tuple[Forward, ...]) -> None:
        """All of them, or none."""
        before = set(self._listeners)
        try:
            for forward in forwards:
                _check_target(forward, forwards)
                if forward.listen not in self._listeners:
                    listener = self.runtime.sockets.listen(
                        "forward", forward.listen, self.runtime.relay.prepare
                    )
                    self._listeners[forward.listen] = listener
        except WarpproxyError:
            for address in self._listeners.keys() - before:
                self._close(address)
            raise

    def _serve(self, forward: Forward) -> None:
        listener = self._listeners[forward.listen]
        self._pause(listener)
        self.runtime.relay.prepare(listener)
        loopback.limit_segments(listener, listener.getsockname()[0])
        if forward.target.ip is None:
            self._named.start_forwarding(listener, forward.target)
        else:
            self.runtime.relay.start_forwarding(listener, forward.target, self.runtime.dial_mark)
        if forward not in self._announced:
            log.info("forwarding %s to %s", forward.listen, forward.target)

    def _pause(self, listener: socket.socket) -> None:
        self._named.stop_forwarding(listener)
        self.runtime.relay.stop_forwarding(listener)

    def _close(self, address: Address) -> None:
        listener = self._listeners.pop(address)
        self._pause(listener)
        self.runtime.sockets.release(listener)


def _check_target(forward: Forward, forwards: tuple[Forward, ...]) -> None:
    if forward.target.ip is not None:
        try:
            sockaddr.pack(forward.target)
        except OSError:
            raise WarpproxyError(f"--forward {forward}: no interface has that name") from None
    hop: Forward | None = forward
    for _ in forwards:
        hop = next(
            (other for other in forwards if hop and _reaches(hop.target, other.listen)), None
        )
        if hop is None:
            return
    raise WarpproxyError(f"--forward {forward} leads back to this proxy: change a port")


def _reaches(target: Address, listen: Address) -> bool:
    if target.port != listen.port:
        return False
    dialled, bound = (
        Address("127.0.0.1" if end.host == "localhost" else end.host, 0).ip
        for end in (target, listen)
    )
    if dialled is None or bound is None:
        return target == listen
    if dialled.version != bound.version:
        return False
    if bound.is_unspecified:
        return dialled.is_loopback or dialled.is_unspecified or _is_own_address(str(dialled))
    return dialled == bound or (dialled.is_unspecified and bound.is_loopback)


def _is_own_address(host: str) -> bool:
    """Connecting a UDP socket sends nothing, and shows the source address of the route."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return bool(probe.getsockname()[0] == host)
    return False
