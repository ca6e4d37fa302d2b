"""Sends a stored file to a browser, a piece at a time. The pieces are read in processes that answer no queries."""

import asyncio
import json
import logging
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from rollbook_service.dashboard.workers import Ask, Question, Unanswered, Workers

OPEN, MORE, CLOSE = "open", "more", "close"  # what a process of `file_pieces` is asked
_SEND_BYTES = 256 << 10
_STALLED_SECONDS = 60  # for which a client may take nothing, and keep its turn
_IDLE_SECONDS = 2 * _STALLED_SECONDS


class Downloads:
    """An ASGI app. Its address names a version by `project`, `run`, `writer` and `file`.

    A download that fails on the way ends short of its Content-Length, which every client takes for a failure.
    """

    def __init__(self, open_book: object, at_once: int, patience_seconds: float) -> None:
        self._workers = Workers(open_book, "file_pieces", at_once, _IDLE_SECONDS)
        self._patience_seconds = patience_seconds

    async def close(self) -> None:
        await self._workers.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        transfer = _Transfer(request, send)
        try:
            async with self._workers.lend(request.is_disconnected, self._patience_seconds) as ask:
                await transfer.run(ask)
        except Unanswered as error:
            await transfer.fail(503, str(error))


class _Transfer:
    def __init__(self, request: Request, send: Send) -> None:
        self._request, self._send = request, send
        self._has_begun = False

    async def run(self, ask: Ask) -> None:
        status, reply = await ask(self._question(OPEN, _arguments(self._request.query_params)))
        if status != 200:
            return await self.fail(status, reply.decode())
        name, size = json.loads(reply)
        self._has_begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _headers(name, size)})
        try:
            await self._send_body(ask, 0 if self._request.method == "HEAD" else size)
        except asyncio.TimeoutError:
            await self.fail(408, f"its client took nothing for {_STALLED_SECONDS} s")
        await ask(self._question(CLOSE))

    async def fail(self, status: int, cause: str) -> None:
        if self._has_begun:
            logging.getLogger("rollbook").warning("a download was cut short: %s", cause)
        else:
            response = PlainTextResponse(f"{cause}\n", status, {"cache-control": "no-store"})
            await response(self._request.scope, self._request.receive, self._send)

    async def _send_body(self, ask: Ask, left: int) -> None:
        while left:
            status, piece = await ask(self._question(MORE))
            if status != 200:
                return await self.fail(status, piece.decode())
            left -= len(piece)
            for start in range(0, len(piece), _SEND_BYTES):
                if await self._request.is_disconnected():
                    return
                await self._write(piece[start : start + _SEND_BYTES], has_more=True)
        await self._write(b"", has_more=False)

    async def _write(self, body: bytes, has_more: bool) -> None:
        message = {"type": "http.response.body", "body": body, "more_body": has_more}
        await asyncio.wait_for(self._send(message), _STALLED_SECONDS)

    def _question(self, kind: str, arguments: Any = None) -> Question:
        return Question(kind, json.dumps(arguments).encode(), self._request.state.caller)


def _arguments(given: Mapping[str, str]) -> dict[str, Any]:
    number = int(given["file"]) if re.fullmatch("[0-9]{1,19}", given.get("file", "")) else None
    return {"run": [given.get("project"), given.get("run")], "writer": given.get("writer"), "file": number}


def _headers(name: str, size: int) -> list[tuple[bytes, bytes]]:
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)  # for clients that do not know `filename*`
    headers = {
        "content-disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}",
        "content-length": str(size),
        "cache-control": "no-store",
    }
    return Response(None, headers=headers, media_type="application/octet-stream").raw_headers
