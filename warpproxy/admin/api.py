"""/api/v1: what the proxy knows, as JSON. Fields may be added, and are never taken away."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib.metadata import version
from typing import Any, TypeVar

from aiohttp import web

from warpproxy.admin import query
from warpproxy.admin.interfaces import is_own_address
from warpproxy.admin.link import ProxyLink
from warpproxy.config import Address
from warpproxy.congestion import BottleneckStatus, GroupStatus, PathSample, PathStatus
from warpproxy.diagnosis.explanation import action, finding
from warpproxy.diagnosis.observer import Survey
from warpproxy.diagnosis.paths import Diagnosis
from warpproxy.diagnosis.ranking import RankedPath
from warpproxy.diagnosis.site import Link
from warpproxy.gain.history import DAYS
from warpproxy.gain.timeline import WEEK_S
from warpproxy.relay import FlowStatus

T = TypeVar("T")

DEFAULT_PAGE = 100
MAX_PAGE = 1000
RELEASE = version("warpproxy")
_ANY_ID = 10**18 - 1
_PATH_FIELDS = [
    field.name for field in fields(PathStatus) if field.name not in ("counts", "lowest_rtt_us")
]
_SAMPLE_FIELDS = [field.name for field in fields(PathSample)]
_RECENT_FIELDS = [
    *("span_s", "delivery_rate_bps", "rtt_us", "base_rtt_us", "queue_us", "jitter_us"),
    *("loss_ratio", "link_loss_ratio", "reordered_share", "backlogged_share"),
    *("lowest_rtt_us", "lift_us", "loss_event_ratio", "scatter_us", "standing_queue_us"),
]
_BOTTLENECK_FIELDS = [field.name for field in fields(BottleneckStatus)]
_GROUP_FIELDS = [field.name for field in fields(GroupStatus)]
_FLOW_FIELDS = [field.name for field in fields(FlowStatus)]


class Api:
    def __init__(self, link: ProxyLink) -> None:
        self._link = link
        self._runtime = link.runtime

    async def status(self, request: web.Request) -> web.Response:
        """Readiness, totals, the uplink, and who is in trouble."""
        not_ready = await self._link.why_not_ready()
        stats, survey = self._runtime.relay.stats(), self._link.survey()
        uplink, trouble = survey.uplink, survey.trouble
        worst = trouble.worst and self._path(trouble.worst, survey)
        counts = Counter(entry.diagnosis for entry in survey.paths)
        return web.json_response(
            {
                "version": RELEASE,
                "uptime_s": round(time.monotonic() - self._link.started_s, 3),
                "ready": not_ready is None,
                "not_ready_reason": not_ready,
                "algorithm": self._link.sender.algorithm,
                "observe_only": self._link.sender.observe_only,
                "passive": self._runtime.config.is_passive,
                "fallback_reason": self._runtime.congestion.fallback_reason,
                "stripping_timestamps": self._runtime.strips_timestamps,
                "timestamps_problem": self._runtime.timestamps_problem,
                "reload_problem": self._runtime.reload_problem,
                "views": list(self._runtime.admin_views),
                "flows": stats.flows,
                "bytes_to_server": stats.bytes_to_server,
                "bytes_to_client": stats.bytes_to_client,
                "paths": {diagnosis: counts[diagnosis] for diagnosis in Diagnosis},
                "straggler": worst if trouble.is_straggler else None,
                "delivery_rate_bps": round(self._link.surveyor.delivery_rate_bps),
                "uplink": {
                    "state": uplink.state,
                    "summary": uplink.summary,
                    "bottleneck": uplink.bottleneck and _bottleneck(uplink.bottleneck, survey),
                },
                "trouble": {
                    "scope": trouble.scope,
                    "summary": trouble.summary,
                    "peers": trouble.peers,
                    "worst": worst,
                },
            }
        )

    async def flows(self, request: web.Request) -> web.Response:
        """Open flows, paged by `after` and `limit`."""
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
        """Worst first. Narrow by `peer`, `search`, `bottleneck` or `ids`."""
        peer, ids = query.peer(request), query.ids(request, MAX_PAGE)
        part = request.query.get("search", "").lower()
        bottleneck_id = query.integer(request, "bottleneck", -1, 0, _ANY_ID)
        survey = self._link.survey()
        matches = [
            entry
            for entry in survey.paths
            if peer in (None, entry.status.peer)
            and part in entry.status.peer
            and bottleneck_id in (-1, entry.status.bottleneck_id)
            and (ids is None or entry.status.id in ids)
        ]
        matches.sort(key=lambda entry: entry.status.peer != part)
        return _page(request, "paths", matches, lambda entry: self._path(entry, survey))

    async def bottlenecks(self, request: web.Request) -> web.Response:
        """Those with the most paths first."""
        survey = self._link.survey()
        widest_first = list(survey.bottlenecks.values())
        return _page(request, "bottlenecks", widest_first, lambda each: _bottleneck(each, survey))

    async def groups(self, request: web.Request) -> web.Response:
        """Each group's terms and rate."""
        uplink, groups = self._runtime.config.uplink, self._runtime.congestion.groups()
        return web.json_response(
            {
                "enforced": bool(groups),
                "uplink_rate_bps": uplink.rate,
                "fairness": uplink.fairness,
                "groups": [_plain(group, _GROUP_FIELDS) for group in groups],
            }
        )

    async def gain(self, request: web.Request) -> web.Response:
        """The measured gain, by `days` and `peer`."""
        days, peer = query.integer(request, "days", DAYS, 1, DAYS), query.peer(request)
        report = await self._link.gain.ask(lambda ledger: ledger.report(days, peer))
        return web.json_response(report)

    async def peers(self, request: web.Request) -> web.Response:
        """Each peer's history, by `days`, `peer` and `limit`."""
        days, peer = query.integer(request, "days", DAYS, 1, DAYS), query.peer(request)
        limit = query.integer(request, "limit", DEFAULT_PAGE, 1, MAX_PAGE)
        peers = await self._link.gain.ask(lambda ledger: ledger.peers(days, peer, limit))
        return web.json_response({"days": days, "peers": peers})

    async def timeline(self, request: web.Request) -> web.Response:
        """Past figures and incidents, by `since_s` and `peer`."""
        since_s, peer = query.integer(request, "since_s", 3600, 1, WEEK_S), query.peer(request)
        surveyor = self._link.surveyor
        answer = await self._link.gain.ask(
            lambda ledger: ledger.timeline.read(since_s, peer, time.time(), surveyor.unsaved)
        )
        return web.json_response(answer)

    async def config(self, request: web.Request) -> web.Response:
        """The running settings, without secrets.

        A secret is written as asterisks, and a key's file is only named.
        """
        return web.json_response(self._runtime.config.model_dump(mode="json"))

    async def ours(self, request: web.Request) -> web.Response:
        """Which of the `addresses` are this host's or its clients'."""
        addresses = query.addresses(request, DEFAULT_PAGE)
        return web.json_response({"ours": list(filter(self._link.surveyor.is_ours, addresses))})

    async def history(self, request: web.Request) -> web.Response:
        """A path's last `seconds`, up to 60."""
        entry = find_path(self._link, request)
        path, seconds = entry.status, query.integer(request, "seconds", 60, 1, 60)
        samples, now_s = self._runtime.congestion.history(path.id, seconds), time.monotonic()
        recent = [_sample(sample, entry, now_s) for sample in samples]
        return web.json_response({"id": path.id, "peer": path.peer, "samples": recent})

    async def act(self, request: web.Request) -> web.Response:
        """The routes that components add.

        `/api/v1/coverage`: Connections and bytes carried, and why the rest went direct.
        `/api/v1/downlink`: The queue and the rates of downloads.
        `/api/v1/packets`: Downloads, tunnels and pairs, or what `--observe-only` sees.
        `POST /api/v1/drain`: Stops capture.
        `POST /api/v1/resume`: Resumes it.
        """
        view = self._runtime.admin_views.get(request.match_info["action"])
        if view is not None and request.method == "GET":
            return web.json_response(await view())
        work = self._runtime.admin_actions.get(request.match_info["action"])
        if work is None:
            raise web.HTTPNotFound
        if request.method != "POST":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        return web.json_response(await self._link.on_proxy_loop(work))

    def _path(self, entry: RankedPath, survey: Survey) -> dict[str, Any]:
        steady = {"verdict": entry.verdict_at(), "confidence": round(entry.confidence, 3)}
        return _plain(entry.status, _PATH_FIELDS) | {
            "loss_ratio": _plain_value(entry.recent.loss_ratio),
            "local": is_own_address(entry.status.peer),
            "inside": entry.is_inside,
            "diagnosis": entry.diagnosis,
            "straggler": survey.is_straggler(entry),
            "recent": steady | _plain(entry.recent, _RECENT_FIELDS),
            "finding": finding(entry),
            "action": action(entry, self._link.sender),
        }


def find_path(link: ProxyLink, request: web.Request) -> RankedPath:
    """The path whose id the route names."""
    path_id = int(request.match_info["id"])
    for entry in link.survey().paths:
        if entry.status.id == path_id:
            return entry
    raise web.HTTPNotFound(text=f"there is no path {path_id}: it may have expired")


def _page(
    request: web.Request, name: str, items: Sequence[T], show: Callable[[T], object]
) -> web.Response:
    offset = query.integer(request, "offset", 0, 0, _ANY_ID)
    end = offset + query.integer(request, "limit", DEFAULT_PAGE, 1, MAX_PAGE)
    return web.json_response(
        {
            name: [show(item) for item in items[offset:end]],
            "total": len(items),
            "next_offset": end if end < len(items) else None,
        }
    )


def _bottleneck(bottleneck: BottleneckStatus, survey: Survey) -> dict[str, Any]:
    link = survey.links.get(bottleneck.id, Link(()))
    return _plain(link.steadied(bottleneck), _BOTTLENECK_FIELDS) | {
        "path_ids": bottleneck.path_ids[:DEFAULT_PAGE],
        "paths": len(bottleneck.path_ids),
        "finding": link.finding(),
    }


def _sample(sample: PathSample, entry: RankedPath, now_s: float) -> dict[str, Any]:
    """With the diagnosis's verdict and base, so that a chart shows what the sentence says."""
    return _plain(sample, _SAMPLE_FIELDS) | {
        "verdict": entry.verdict_at(now_s - sample.age_s),
        "floor_us": _plain_value(min(sample.floor_us, sample.rtt_us)),
        "base_rtt_us": _plain_value(entry.recent.base_rtt_us),
    }


def _plain(record: object, names: list[str]) -> dict[str, Any]:
    return {name: _plain_value(getattr(record, name)) for name in names}


def _plain_value(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    return str(value) if isinstance(value, Address) else value
