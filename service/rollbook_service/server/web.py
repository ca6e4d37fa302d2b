"""The service's HTTP side: metrics, probes and the dashboard."""

import contextlib
import re
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn
from prometheus_client import CollectorRegistry, Metric, disable_created_metrics
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollbook._base.errors import Forbidden
from rollbook_service.access.callers import METRICS, READ, Caller, role_name
from rollbook_service.access.tokens import NotYetKnown, Tokens, Unknown, bearer
from rollbook_service.dashboard import Dashboard
from rollbook_service.server.listening import is_loopback
from rollbook_service.server.sign_in import SignIn, is_browser

_OPEN_PATHS = ("/healthz", "/readyz")
# The hash is that of no text: plotly adds an empty style sheet, and then its rules one by one.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='; "
    "img-src 'self' data:; media-src blob:; connect-src 'self'; form-action 'none'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        registry: CollectorRegistry,
        is_ready: Callable[[], bool],
        tokens: Tokens,
        on_loopback: bool,
        tls_cert: Path | None,
        tls_key: Path | None,
        dashboard: Dashboard,
    ) -> None:
        self._dashboard = dashboard
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def metrics(request: Request) -> Response:
            encode, content_type = choose_encoder(request.headers.get("accept", ""))
            return Response(
                encode(_Visible(registry, request.state.caller)),
                headers={"content-type": content_type, "cache-control": "no-store"},
            )

        async def alive(_: Request) -> Response:
            return PlainTextResponse("ok\n")

        async def ready(_: Request) -> Response:
            return PlainTextResponse("ready\n") if is_ready() else PlainTextResponse("not ready\n", 503)

        probes = [Route("/metrics", metrics), Route("/healthz", alive), Route("/readyz", ready)]
        self.routes = [*probes, *dashboard.routes()]
        app = Starlette(routes=self.routes)
        super().__init__(
            uvicorn.Config(
                _Guard(app, tokens, on_loopback),
                ssl_certfile=tls_cert,
                ssl_keyfile=tls_key,
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                lifespan="off",
                log_level="warning",
                timeout_graceful_shutdown=2,  # a browser that has stopped reading must not keep the server alive
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the service's to handle: probes must keep answering while it drains."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._dashboard.close()
        await super().shutdown(sockets)


class _Guard:
    """Stands before every route, so that a new one is private unless it is listed as open."""

    def __init__(self, app: ASGIApp, tokens: Tokens, on_loopback: bool) -> None:
        self._app = app
        self._tokens = tokens
        self._on_loopback = on_loopback
        self._sign_in = SignIn(tokens)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        answer = await self._answer(Request(scope, receive))
        await answer(scope, receive, send_with_headers)

    async def _answer(self, request: Request) -> ASGIApp:
        path, headers = request.scope["path"], request.headers
        host = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]")
        # A web page can point its own name at 127.0.0.1, and a browser would then let it read the answers.
        if self._on_loopback and not is_loopback(host):
            return PlainTextResponse("this server listens on loopback; address it as localhost or 127.0.0.1\n", 403)
        if (request.method, path) == ("POST", "/"):
            return await self._sign_in.submit(request)
        # Another site's page cannot send this method without asking first, and is never told that it may.
        if (request.method, path) == ("DELETE", "/session"):
            return self._sign_in.sign_out(request)
        if path in _OPEN_PATHS:
            return self._app
        role, to = (METRICS, "scrape /metrics") if path == "/metrics" else (READ, "open the dashboard")
        try:
            secret = bearer(headers.get("authorization", ""))
            request.state.caller = self._sign_in.caller(request) or await self._tokens.identify_anew(secret)
            request.state.caller.need(role, to)
        except Unknown as error:
            if path == "/" and is_browser(request):
                return self._sign_in.form(request)
            text = f"{error}; send the header Authorization: Bearer <token>, with the role {role_name(role)}\n"
            return PlainTextResponse(text, 401, {"www-authenticate": "Bearer"})
        except (Forbidden, NotYetKnown) as error:
            return PlainTextResponse(f"{error}\n", 403 if isinstance(error, Forbidden) else 503)
        return self._sign_in.status(request) if (request.method, path) == ("GET", "/session") else self._app


class _Visible(Collector):
    """The metrics of the server, and those of the caller's projects."""

    def __init__(self, registry: CollectorRegistry, caller: Caller) -> None:
        self._registry = registry
        self._projects = caller.projects

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            if self._projects is not None:
                own = {None, *self._projects}
                family.samples = [sample for sample in family.samples if sample.labels.get("project") in own]
            yield family
