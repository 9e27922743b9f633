"""Probes the gateways, and has the router follow what it finds."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from warpproxy.ecmp.gateways import Choice, Gateway, Health, Watch, choose
from warpproxy.ecmp.kernel import Router
from warpproxy.errors import WarpproxyError

log = logging.getLogger(__name__)

_PROBE_INTERVAL_S = 0.25
_CONNECT_TIMEOUT_S = 0.5
_ANSWER_TIMEOUT_S = 1.0
_REPAIR_INTERVAL_S = 5.0


async def probe(gateway: Gateway, port: int) -> Health | None:
    """None if the host is silent. A refusal shows that its kernel still runs."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(str(gateway), port)
    except ConnectionRefusedError:
        return Health.UNREADY
    except OSError:
        return None
    with contextlib.closing(writer):
        writer.write(b"GET /readyz HTTP/1.0\r\n\r\n")
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                status_line = await reader.readexactly(len(b"HTTP/1.0 200"))
        except (OSError, EOFError):
            return Health.UNREADY
    return Health.READY if status_line.endswith(b" 200") else Health.UNREADY


async def watch(router: Router, gateways: Sequence[Gateway], port: int) -> None:
    """Runs until cancelled. It changes nothing before every gateway's health is known."""
    watches = {gateway: Watch(answered_s=time.monotonic()) for gateway in gateways}
    changed = asyncio.Event()

    async def keep_probing(gateway: Gateway, watch: Watch) -> None:
        while True:
            before = watch.health
            answer = await probe(gateway, port)
            watch.on_probe(time.monotonic(), answer)
            if watch.health is not before:
                log.info("gateway %s is %s", gateway, watch.health)
                changed.set()
            await asyncio.sleep(_PROBE_INTERVAL_S)

    probing = [asyncio.create_task(keep_probing(*item)) for item in watches.items()]
    applied: Choice | None = None
    try:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _REPAIR_INTERVAL_S)
            changed.clear()
            health = {gateway: each.health for gateway, each in watches.items() if each.health}
            if len(health) < len(watches):
                continue
            choice = choose(health)
            try:
                await asyncio.to_thread(router.apply, choice)
            except WarpproxyError as error:
                if applied is None:
                    raise
                log.error("cannot set the routes, and will try again: %s", error)
                continue
            if choice != applied:
                log.info("new connections go to %s", ", ".join(map(str, choice.for_new)))
            applied = choice
    finally:
        for task in probing:
            task.cancel()
