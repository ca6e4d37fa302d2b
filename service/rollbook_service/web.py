"""The service's HTTP side: metrics and probes."""

import contextlib
from collections.abc import Callable, Iterator

import uvicorn
from prometheus_client import CollectorRegistry, disable_created_metrics
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route


class HttpServer(uvicorn.Server):
    def __init__(self, registry: CollectorRegistry, is_ready: Callable[[], bool]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def metrics(request: Request) -> Response:
            encode, content_type = choose_encoder(request.headers.get("accept", ""))
            return Response(encode(registry), headers={"content-type": content_type})

        async def alive(_: Request) -> Response:
            return PlainTextResponse("ok\n")

        async def ready(_: Request) -> Response:
            return PlainTextResponse("ready\n") if is_ready() else PlainTextResponse("not ready\n", 503)

        app = Starlette(routes=[Route("/metrics", metrics), Route("/healthz", alive), Route("/readyz", ready)])
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", log_level="warning"))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the service's to handle: probes must keep answering while it drains."""
        yield
