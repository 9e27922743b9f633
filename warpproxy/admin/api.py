"""/api/v1: status, flows and paths as JSON. Fields may be added, and are never taken away."""

import math
import time
from collections import Counter
from dataclasses import fields
from importlib.metadata import version
from typing import Any

from aiohttp import web

from warpproxy.admin import query
from warpproxy.admin.interfaces import is_own_address
from warpproxy.admin.link import ProxyLink
from warpproxy.config import Address
from warpproxy.congestion import PathSample, PathStatus
from warpproxy.diagnosis.explanation import action, finding
from warpproxy.diagnosis.paths import Diagnosis, RankedPath, Ranking
from warpproxy.relay import FlowStatus

DEFAULT_PAGE = 100
MAX_PAGE = 1000
RELEASE = version("warpproxy")
_ANY_ID = 10**18 - 1
_PATH_FIELDS = [field.name for field in fields(PathStatus)]
_SAMPLE_FIELDS = [field.name for field in fields(PathSample)]
_FLOW_FIELDS = [field.name for field in fields(FlowStatus)]


class Api:
    def __init__(self, link: ProxyLink) -> None:
        self._link = link
        self._runtime = link.runtime

    async def status(self, request: web.Request) -> web.Response:
        not_ready = await self._link.why_not_ready()
        stats, ranking = self._runtime.relay.stats(), self._link.ranking()
        counts = Counter(entry.diagnosis for entry in ranking.paths)
        return web.json_response(
            {
                "version": RELEASE,
                "uptime_s": round(time.monotonic() - self._link.started_s, 3),
                "ready": not_ready is None,
                "not_ready_reason": not_ready,
                "algorithm": self._link.sender.algorithm,
                "observe_only": self._link.sender.observe_only,
                "fallback_reason": self._runtime.congestion.fallback_reason,
                "stripping_timestamps": self._runtime.dial_mark != 0,
                "timestamps_problem": self._runtime.timestamps_problem,
                "views": list(self._runtime.admin_views),
                "flows": stats.flows,
                "bytes_to_server": stats.bytes_to_server,
                "bytes_to_client": stats.bytes_to_client,
                "paths": {diagnosis: counts[diagnosis] for diagnosis in Diagnosis},
                "straggler": ranking.straggler and self._path(ranking.straggler, ranking),
            }
        )

    async def flows(self, request: web.Request) -> web.Response:
        limit = query.integer(request, "limit", DEFAULT_PAGE, 1, MAX_PAGE)
        after = query.integer(request, "after", 0, 0, _ANY_ID)
        flows = self._runtime.relay.flows(after, limit + 1)
        return web.json_response(
            {
                "flows": [_plain(flow, _FLOW_FIELDS) for flow in flows[:limit]],
                "total": self._runtime.relay.stats().flows,
                "next_after": flows[limit - 1].id if len(flows) > limit else None,
            }
        )

    async def paths(self, request: web.Request) -> web.Response:
        limit = query.integer(request, "limit", DEFAULT_PAGE, 1, MAX_PAGE)
        offset = query.integer(request, "offset", 0, 0, _ANY_ID)
        peer = query.peer(request)
        ranking = self._link.ranking()
        matches = [entry for entry in ranking.paths if peer in (None, entry.status.peer)]
        end = offset + limit
        return web.json_response(
            {
                "paths": [self._path(entry, ranking) for entry in matches[offset:end]],
                "total": len(matches),
                "next_offset": end if end < len(matches) else None,
            }
        )

    async def history(self, request: web.Request) -> web.Response:
        path = find_path(self._link, request)
        seconds = query.integer(request, "seconds", 60, 1, 60)
        samples = self._runtime.congestion.history(path.id, seconds)
        recent = [_plain(sample, _SAMPLE_FIELDS) for sample in samples]
        return web.json_response({"id": path.id, "peer": path.peer, "samples": recent})

    async def act(self, request: web.Request) -> web.Response:
        view = self._runtime.admin_views.get(request.match_info["action"])
        if view is not None and request.method == "GET":
            return web.json_response(await view())
        work = self._runtime.admin_actions.get(request.match_info["action"])
        if work is None:
            raise web.HTTPNotFound
        if request.method != "POST":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        return web.json_response(await self._link.on_proxy_loop(work))

    def _path(self, entry: RankedPath, ranking: Ranking) -> dict[str, Any]:
        return _plain(entry.status, _PATH_FIELDS) | {
            "local": is_own_address(entry.status.peer),
            "diagnosis": entry.diagnosis,
            "straggler": entry is ranking.straggler,
            "finding": finding(entry.recent, entry.diagnosis),
            "action": action(entry.recent, entry.diagnosis, self._link.sender),
        }


def find_path(link: ProxyLink, request: web.Request) -> PathStatus:
    """The path whose id the route names."""
    path_id = int(request.match_info["id"])
    for entry in link.ranking().paths:
        if entry.status.id == path_id:
            return entry.status
    raise web.HTTPNotFound(text=f"there is no path {path_id}: it may have expired")


def _plain(record: object, names: list[str]) -> dict[str, Any]:
    return {name: _plain_value(getattr(record, name)) for name in names}


def _plain_value(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    return str(value) if isinstance(value, Address) else value
