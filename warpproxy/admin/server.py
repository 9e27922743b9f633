"""The aiohttp application: its guard, its limits and its routes."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from http import HTTPStatus
from importlib.resources import files

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import generate_latest

from warpproxy.admin.api import Api
from warpproxy.admin.link import HUNG, ProxyLink
from warpproxy.admin.metrics import build_registry
from warpproxy.admin.recorder import Recordings
from warpproxy.errors import WarpproxyError

log = logging.getLogger(__name__)
# A malformed request is the client's mistake, and no reason for a traceback in our log.
log.addFilter(lambda record: not (record.exc_info and _is_malformed(record.exc_info[1])))

MAX_CONNECTIONS = 64
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Server": "warpproxy",
    "X-Content-Type-Options": "nosniff",
}
_CONTENT_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_STATIC = files(__package__) / "static"


async def serve(link: ProxyLink, listener: socket.socket, stop_request: Future[None]) -> None:
    recordings = Recordings(link)
    runner = web.AppRunner(
        application(link, recordings), access_log=None, logger=log, shutdown_timeout=0.5
    )
    await runner.setup()
    http = runner.server
    assert http is not None

    def new_connection() -> web.RequestHandler:
        # The oldest makes way, so idle clients can neither use up descriptors nor lock out a probe.
        others = [c for c in http.connections if c.transport and c not in recordings.connections]
        if len(others) >= MAX_CONNECTIONS:
            others[0].force_close()
        return http()

    server = await asyncio.get_running_loop().create_server(new_connection, sock=listener)
    try:
        await asyncio.wrap_future(stop_request)
    finally:
        server.close()
        recordings.finish()
        await runner.cleanup()


def application(link: ProxyLink, recordings: Recordings) -> web.Application:
    registry = build_registry(link)

    async def healthz(request: web.Request) -> web.Response:
        """503 if the proxy hangs."""
        return _probe_answer(HUNG if await link.why_not_ready() == HUNG else None)

    async def readyz(request: web.Request) -> web.Response:
        """503, with the reason, unless it takes new connections."""
        return _probe_answer(await link.why_not_ready())

    async def inservice(request: web.Request) -> web.Response:
        """Like `/readyz`, but 200 while a drained proxy still has flows."""
        problem = await link.why_not_ready()
        is_finishing_flows = problem != HUNG and link.runtime.relay.flow_count > 0
        return _probe_answer(None if is_finishing_flows else problem)

    async def metrics(request: web.Request) -> web.Response:
        """For Prometheus."""
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _METRICS_TYPE})

    api = Api(link)
    app = web.Application(middlewares=[_guarded(link)], client_max_size=4096)
    app.on_response_prepare.append(_add_headers)
    app.add_routes(
        [
            web.get("/healthz", healthz),
            web.get("/readyz", readyz),
            web.get("/inservice", inservice),
            web.get("/metrics", metrics),
            web.get("/api/v1/status", api.status),
            web.get("/api/v1/flows", api.flows),
            web.get("/api/v1/paths", api.paths),
            web.get("/api/v1/bottlenecks", api.bottlenecks),
            web.get("/api/v1/groups", api.groups),
            web.get("/api/v1/gain", api.gain),
            web.get("/api/v1/peers", api.peers),
            web.get("/api/v1/timeline", api.timeline),
            web.get("/api/v1/ours", api.ours),
            web.get("/api/v1/config", api.config),
            web.get("/api/v1/paths/{id:[0-9]{1,18}}/history", api.history),
            web.get(
                "/api/v1/paths/{id:[0-9]{1,18}}/recording", recordings.stream, allow_head=False
            ),
            web.route("*", "/api/v1/{action}", api.act),
            web.get("/", _asset("index.html")),
            *(web.get(f"/static/{name}", _asset(name)) for name in _asset_names()),
        ]
    )
    return app


def _guarded(link: ProxyLink) -> Middleware:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = request.headers
        refusal = link.guard.check(
            request.method, request.path, headers.get(hdrs.HOST), headers.get(hdrs.AUTHORIZATION)
        )
        if refusal is not None:
            return _error(refusal.status, refusal.reason)
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            response = _error(error.status, error.text or error.reason)
            if hdrs.ALLOW in error.headers:
                response.headers[hdrs.ALLOW] = error.headers[hdrs.ALLOW]
            return response
        except WarpproxyError as error:
            return _error(HTTPStatus.CONFLICT, str(error))

    return guarded


def _error(status: int, reason: str) -> web.Response:
    response = web.json_response({"error": reason}, status=status)
    if status == HTTPStatus.UNAUTHORIZED:
        # Makes a browser ask for the token, as the password of any user name.
        response.headers[hdrs.WWW_AUTHENTICATE] = 'Basic realm="warpproxy admin token"'
    return response


def _probe_answer(problem: str | None) -> web.Response:
    status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
    return web.Response(text=f"{problem or 'ok'}\n", status=status)


def _asset_names() -> list[str]:
    return [file.name for file in _STATIC.iterdir() if file.name.endswith((".css", ".js", ".svg"))]


def _asset(name: str) -> Callable[[web.Request], Awaitable[web.Response]]:
    # Read now, so that an upgrade on disk cannot pair a new page with this old API.
    body = (_STATIC / name).read_bytes()
    content_type = _CONTENT_TYPES[name.rpartition(".")[2]]

    async def asset(request: web.Request) -> web.Response:
        """The dashboard."""
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return asset


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _is_malformed(error: BaseException | None) -> bool:
    return isinstance(error, HttpProcessingError)
