"""The service's HTTP side: metrics and probes."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn
from prometheus_client import CollectorRegistry, disable_created_metrics
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rollbook_service.access import Tokens, is_loopback

_OPEN_PATHS = ("/metrics", "/healthz", "/readyz")


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        registry: CollectorRegistry,
        is_ready: Callable[[], bool],
        tokens: Tokens,
        on_loopback: bool,
        tls_cert: Path | None,
        tls_key: Path | None,
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def metrics(request: Request) -> Response:
            encode, content_type = choose_encoder(request.headers.get("accept", ""))
            return Response(encode(registry), headers={"content-type": content_type})

        async def alive(_: Request) -> Response:
            return PlainTextResponse("ok\n")

        async def ready(_: Request) -> Response:
            return PlainTextResponse("ready\n") if is_ready() else PlainTextResponse("not ready\n", 503)

        app = Starlette(routes=[Route("/metrics", metrics), Route("/healthz", alive), Route("/readyz", ready)])
        super().__init__(
            uvicorn.Config(
                _Guard(app, tokens, on_loopback),
                ssl_certfile=tls_cert,
                ssl_keyfile=tls_key,
                ws="none",
                log_config=None,
                access_log=False,
                lifespan="off",
                log_level="warning",
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the service's to handle: probes must keep answering while it drains."""
        yield


class _Guard:
    """Stands before every route, so that a new one is private unless it is listed as open."""

    def __init__(self, app: ASGIApp, tokens: Tokens, on_loopback: bool) -> None:
        self._app = app
        self._tokens = tokens
        self._on_loopback = on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(scope=scope), self._app
        host = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]")
        # A web page can point its own name at 127.0.0.1, and a browser would then let it read the answers.
        if self._on_loopback and not is_loopback(host):
            answer = PlainTextResponse("this server listens on loopback; address it as localhost or 127.0.0.1\n", 403)
        elif scope["path"] not in _OPEN_PATHS and (refusal := self._tokens.refusal(headers.get("authorization", ""))):
            text = f"{refusal}; send the header Authorization: Bearer <token>\n"
            answer = PlainTextResponse(text, 401, {"www-authenticate": "Bearer"})
        await answer(scope, receive, send)
