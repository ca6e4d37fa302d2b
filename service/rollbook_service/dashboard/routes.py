"""The dashboard's HTTP routes. They only pass bytes on: all reading is done in other processes."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.staticfiles import StaticFiles

from rollbook_service.dashboard.bodies import read_body
from rollbook_service.dashboard.downloads import Downloads
from rollbook_service.dashboard.workers import Question, Unanswered, Workers

if TYPE_CHECKING:
    from rollbook import Book

_MOST_REQUEST_BYTES = 1 << 20
# Some systems' tables of media types have these wrong, and a browser then refuses the file.
_MEDIA_TYPES = {".js": "text/javascript; charset=utf-8", ".css": "text/css; charset=utf-8"}


class Dashboard:
    """Costs nothing until somebody opens it.

    Args:
        open_book: Gives the reader. It is pickled, and called in another process.
    """

    def __init__(self, open_book: Callable[[], "Book"]) -> None:
        self._workers = Workers(open_book)
        self._downloads = Downloads(open_book, at_once=4, patience_seconds=10)
        # The page's videos have their own turns, so that they do not wait behind checkpoints.
        self._videos = Downloads(open_book, at_once=2, patience_seconds=120)
        self._files = StaticFiles(directory=Path(__file__).with_name("static"))

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/", self._page),
            Route("/static/plotly.min.js", self._plotly),
            Route("/static/{name}", self._file),
            Route("/api/{query}", self._query, methods=["POST"]),
            Route("/download", self._downloads, methods=["GET"]),
            Route("/video", self._videos, methods=["GET"]),
        ]

    async def close(self) -> None:
        for processes in (self._workers, self._downloads, self._videos):
            await processes.close()

    async def _page(self, request: Request) -> Response:
        return await _served(self._files, "index.html", request)

    async def _file(self, request: Request) -> Response:
        return await _served(self._files, request.path_params["name"], request)

    async def _plotly(self, request: Request) -> Response:
        package = importlib.util.find_spec("plotly")
        if package is None or package.origin is None:
            return PlainTextResponse("the curves need plotly on the server; run: pip install plotly\n", 404)
        files = StaticFiles(directory=Path(package.origin).with_name("package_data"), check_dir=False)
        return await _served(files, "plotly.min.js", request)

    async def _query(self, request: Request) -> Response:
        # Another site's page cannot send this type without asking first, and is never told that it may.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return _error(415, "a query must have the content type application/json")
        try:
            if (body := await read_body(request, _MOST_REQUEST_BYTES)) is None:
                return _error(413, "The query names too many runs. Narrow the filter.")
            question = Question(request.path_params["query"], body, request.state.caller)
            status, reply = await self._workers.ask(question, request.is_disconnected)
        except ClientDisconnect:
            return _error(400, "the query was cut short")
        except Unanswered as error:
            return _error(503, str(error))
        return Response(reply, status, {"cache-control": "no-store"}, "application/json")


async def _served(files: StaticFiles, name: str, request: Request) -> Response:
    response = await files.get_response(name, request.scope)
    response.headers["cache-control"] = "private, no-cache"
    if media_type := _MEDIA_TYPES.get(Path(name).suffix):
        response.headers["content-type"] = media_type
    return response


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)
