"""Wires the parts together."""

import contextlib
import logging

import uvloop

from warpproxy import logs
from warpproxy.admin.component import AdminServer
from warpproxy.admin.survey import Surveyor
from warpproxy.bpf.loader import BpfUnavailableError
from warpproxy.capture.splice import MAPS_SOCKET, Splice
from warpproxy.config import Config, ConfigSources
from warpproxy.congestion import CongestionControl
from warpproxy.diagnosis.lan import LimitCheck
from warpproxy.errors import WarpproxyError
from warpproxy.gain.component import Gain
from warpproxy.handover import Predecessor
from warpproxy.lifecycle import Lifecycle, hold_signals, path_limits
from warpproxy.packets.component import PacketPath
from warpproxy.proxy.downloads import DownloadControl
from warpproxy.proxy.forward.component import Forwarder
from warpproxy.proxy.groups import Groups
from warpproxy.proxy.timestamps import TimestampStripper
from warpproxy.proxy.transparent import Capture, SplicedCapture
from warpproxy.relay import Relay, budget
from warpproxy.runtime import Component, Runtime
from warpproxy.sockets import SocketRegistry
from warpproxy.watch.component import Watch

log = logging.getLogger(__name__)


def components(runtime: Runtime) -> list[Component]:
    """In the order in which they start."""
    gain = Gain(runtime)
    surveyor = Surveyor(runtime, gain)
    parts = [
        gain,
        LimitCheck(runtime),
        Groups(runtime),
        surveyor,
        AdminServer(runtime, gain, surveyor),
        TimestampStripper(runtime),
        Forwarder(runtime),
    ]
    if runtime.config.is_passive:
        parts.append(Watch(runtime))
    elif runtime.config.capture.is_on:
        splice = runtime.splice
        parts.append(SplicedCapture(runtime, splice) if splice else Capture(runtime))
        if splice:
            parts.append(DownloadControl(runtime, splice))
        if runtime.config.packets.is_on:
            parts.append(PacketPath(runtime))
    return parts


def run(sources: ConfigSources, take_over_pid: int | None = None) -> None:
    """Serve until told to stop, in place of the process `take_over_pid` if there is one."""
    config = _load(sources)
    logs.configure(config)
    hold_signals()
    with contextlib.ExitStack() as stack:
        release_log = stack.enter_context(logs.held_until_ready())
        lifecycle = Lifecycle(lambda: _load(sources), on_ready=release_log)
        if config.migration_note:
            log.warning("%s", config.migration_note)
        max_flows = budget.plan(config.relay, budget.raise_descriptor_limit()).max_flows
        predecessor = None if take_over_pid is None else Predecessor.connect(take_over_pid)
        sockets = SocketRegistry(predecessor.take_sockets(max_flows) if predecessor else None)
        stack.callback(sockets.close)
        splice, splice_problem = _open_splice(config, max_flows, sockets)
        if splice:
            stack.enter_context(splice)

        congestion = CongestionControl(
            config.congestion, path_limits(config), observe_only=config.observe_only, legs=splice
        )
        stack.callback(congestion.close)
        relay = Relay(config.relay, congestion.kernel_name)
        stack.callback(relay.close)
        congestion.start(relay.busy_descriptors)

        runtime = Runtime(config, relay, congestion, sockets, lifecycle.request_stop)
        runtime.splice, runtime.splice_problem = splice, splice_problem
        runtime.dial_mark = config.capture.dial_mark() if splice and config.capture.sidecar else 0
        runtime.shared_with_peer = predecessor is not None
        stack.callback(runtime.table.close)

        async def serve() -> None:
            await lifecycle.serve(runtime, components(runtime), predecessor)

        uvloop.run(serve())
        if relay.cut_flows:
            raise WarpproxyError(
                f"reset {relay.cut_flows} connections at both ends, since bytes that we had "
                "acknowledged were not delivered in time: raise --drain-timeout"
            )


def _open_splice(
    config: Config, max_flows: int, sockets: SocketRegistry
) -> tuple[Splice | None, str | None]:
    """The splice, or why this host cannot have it."""
    has_flows_to_take = sockets.was_inherited(MAPS_SOCKET)
    if config.is_passive or not config.capture.is_on:
        if has_flows_to_take:
            raise WarpproxyError(
                "the running proxy captures, and this one would not: stop it and then start this "
                "one, and its captured connections go on directly"
            )
        return None, "--observe-only carries no connection" if config.is_passive else None
    try:
        return Splice(config, max_flows, sockets), None
    except BpfUnavailableError as error:
        if has_flows_to_take:
            raise
        return None, str(error)


def _load(sources: ConfigSources) -> Config:
    config = sources.load()
    if not config.has_front_end:
        raise WarpproxyError("nothing to relay: give --forward, --gateway or --sidecar")
    return config
