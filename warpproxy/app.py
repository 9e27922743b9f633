"""Wires the parts together."""

import contextlib

import uvloop

from warpproxy import logs
from warpproxy.admin.component import AdminServer
from warpproxy.capture.table import OwnedTable
from warpproxy.config import Config, ConfigSources
from warpproxy.congestion import CongestionControl
from warpproxy.diagnosis.lan import LimitCheck
from warpproxy.errors import WarpproxyError
from warpproxy.gain.component import Gain
from warpproxy.handover import Predecessor
from warpproxy.lifecycle import Lifecycle, hold_signals, path_limits
from warpproxy.packets.component import PacketPath
from warpproxy.proxy.forward.component import Forwarder
from warpproxy.proxy.groups import Groups
from warpproxy.proxy.timestamps import TimestampStripper
from warpproxy.proxy.transparent.component import Transparent
from warpproxy.relay import Relay
from warpproxy.runtime import Component, Runtime
from warpproxy.sockets import SocketRegistry


def components(runtime: Runtime) -> list[Component]:
    """In the order in which they start."""
    gain = Gain(runtime)
    parts = [
        gain,
        LimitCheck(runtime),
        Groups(runtime),
        AdminServer(runtime, gain),
        TimestampStripper(runtime),
        Forwarder(runtime),
    ]
    if runtime.config.capture.is_on and runtime.config.packets.is_on:
        parts.append(PacketPath(runtime))
    return [*parts, Transparent(runtime)] if runtime.config.capture.is_on else parts


def run(sources: ConfigSources, take_over_pid: int | None = None) -> None:
    """Serve until told to stop, in place of the process `take_over_pid` if there is one."""
    config = _load(sources)
    logs.configure(config)
    hold_signals()
    with contextlib.ExitStack() as stack:
        release_log = stack.enter_context(logs.held_until_ready())
        lifecycle = Lifecycle(lambda: _load(sources), on_ready=release_log)
        congestion = CongestionControl(
            config.congestion, path_limits(config), observe_only=config.observe_only
        )
        stack.callback(congestion.close)
        relay = Relay(config.relay, congestion.kernel_name)
        stack.callback(relay.close)
        congestion.start(relay.busy_descriptors)

        predecessor = None if take_over_pid is None else Predecessor.connect(take_over_pid)
        sockets = SocketRegistry(predecessor.take_sockets(relay.max_flows) if predecessor else None)
        stack.callback(sockets.close)
        table = OwnedTable(config.capture.mark_mask)
        runtime = Runtime(config, relay, congestion, sockets, lifecycle.request_stop, table)
        runtime.shared_with_peer = predecessor is not None
        stack.callback(runtime.table.close)

        async def serve() -> None:
            await lifecycle.serve(runtime, components(runtime), predecessor)

        uvloop.run(serve())


def _load(sources: ConfigSources) -> Config:
    config = sources.load()
    if not config.has_front_end:
        raise WarpproxyError("nothing to relay: give --forward, --gateway or --sidecar")
    return config
