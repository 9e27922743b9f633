"""Wires the parts together, and takes them from start to stop."""

import asyncio
import contextlib
import signal

import uvloop

from warpproxy import logs
from warpproxy.admin.component import AdminServer
from warpproxy.config import ConfigSources
from warpproxy.congestion import CongestionControl
from warpproxy.proxy.timestamps import TimestampStripper
from warpproxy.relay import Relay
from warpproxy.runtime import Component, Phase, Runtime
from warpproxy.sockets import SocketRegistry


def components(runtime: Runtime) -> list[Component]:
    """In the order in which they start."""
    return [AdminServer(runtime), TimestampStripper(runtime)]


def run(sources: ConfigSources) -> None:
    """Serve until told to stop."""
    uvloop.run(_serve(sources))


async def _serve(sources: ConfigSources) -> None:
    config = sources.load()
    logs.configure(config)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    congestion = CongestionControl(config.congestion)
    relay = Relay(config.relay, congestion.kernel_name)
    runtime = Runtime(config, relay, congestion, SocketRegistry(), stop.set)
    async with contextlib.AsyncExitStack() as stack:
        for component in components(runtime):
            stack.push_async_callback(component.stop)
            await component.start()
        runtime.phase = Phase.READY
        await stop.wait()
