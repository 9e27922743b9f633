"""The route that streams a path's reports, in the recording format."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime

from aiohttp import web

from warpproxy.admin import query
from warpproxy.admin.api import RELEASE, find_path
from warpproxy.admin.link import ProxyLink
from warpproxy.congestion import Recorder, Report
from warpproxy.recording import jsonl as recording

MAX_RECORDINGS = 4
_DRAIN_INTERVAL_S = 0.1
_STALLED_CLIENT_S = 10.0


class Recordings:
    def __init__(self, link: ProxyLink) -> None:
        self._link = link
        self._finishing = False
        #: Those that are streaming now.
        self.connections: set[web.RequestHandler] = set()

    def finish(self) -> None:
        """End every recording early, but whole."""
        self._finishing = True

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """Streams a recording of `seconds`."""
        seconds = query.integer(request, "seconds", 10, 1, recording.MAX_DURATION_S)
        path = find_path(self._link, request).status
        if request.headers.get("Sec-Fetch-Site") == "cross-site":
            raise web.HTTPForbidden(text="another site's page may not start a recording")
        if len(self.connections) >= MAX_RECORDINGS:
            raise web.HTTPTooManyRequests(
                text=f"{MAX_RECORDINGS} recordings are running, which is the limit: wait for one"
            )
        try:
            recorder = self._link.runtime.congestion.record(path.id)
        except KeyError:
            raise web.HTTPNotFound(text=f"path {path.id} has just expired") from None
        started = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        algorithm = self._link.sender.algorithm
        header = recording.Header(path.peer, algorithm, RELEASE, started, Report._fields)
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
        self.connections.add(request.protocol)
        try:
            with contextlib.closing(recorder):
                await response.prepare(request)
                await response.write(recording.encode_header(header))
                await self._copy(recorder, request, response, time.monotonic() + seconds)
        except (ConnectionError, TimeoutError):
            if request.transport is not None:
                request.transport.abort()
        finally:
            self.connections.discard(request.protocol)
        return response

    async def _copy(
        self, recorder: Recorder, request: web.Request, response: web.StreamResponse, end_s: float
    ) -> None:
        count = 0
        while time.monotonic() < end_s and not self._finishing:
            await asyncio.sleep(_DRAIN_INTERVAL_S)
            if request.transport is None:
                raise ConnectionResetError
            if reports := recorder.drain():
                count += len(reports)
                async with asyncio.timeout(_STALLED_CLIENT_S):
                    await response.write(recording.encode_reports(reports))
        await response.write(recording.encode_end(count, recorder.lost))
