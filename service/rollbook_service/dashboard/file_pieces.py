"""A process that reads one stored file at a time for `downloads`, and gives a piece of it each time it is asked."""

import contextlib
import json
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import chain

import pyarrow as pa

from rollbook import Book
from rollbook._base.errors import BadQuery, Damaged, Forbidden, NotFound, RollbookError
from rollbook._book.book import source_of
from rollbook._reading.files import StoredFile, safe_name
from rollbook._reading.stored_run import tables_of
from rollbook_service.access.scoped import ScopedSource
from rollbook_service.dashboard.downloads import MORE, OPEN
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.versions import image_type
from rollbook_service.dashboard.workers import REPLY, REQUEST, Question

_STATUSES = ((Forbidden, 403), (NotFound, 404), (BadQuery, 400))
_SUFFIXES = {"video": ".mp4", "text": ".txt", "histogram": ".json"}


def main() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the replies
    warnings.simplefilter("ignore")  # the checksum says whether all of a file was found
    reader = _Reader()
    with contextlib.suppress(BrokenPipeError), replies:
        while header := requests.read(REQUEST.size):
            status, reply = reader.answer(*pickle.loads(requests.read(*REQUEST.unpack(header))))
            replies.writelines((REPLY.pack(status, len(reply)), reply))
            replies.flush()


class _Reader:
    def __init__(self) -> None:
        self._pieces: Iterator[bytes] = iter(())

    def answer(self, open_book: bytes, question: Question) -> tuple[int, bytes]:
        """A status other than 200 comes with its cause, as text."""
        try:
            if question.query == MORE:
                return 200, self._next()
            self._pieces = iter(())
            pa.default_memory_pool().release_unused()
            return 200, self._open(pickle.loads(open_book), question) if question.query == OPEN else b""
        except (RollbookError, OSError) as error:
            status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
            return status, str(error).encode(errors="replace")
        except Exception as error:
            logging.getLogger("rollbook").exception("a download failed")
            return 500, f"the download failed with {type(error).__name__}; the server's log has the cause".encode()

    def _open(self, open_book: Callable[[], Book], question: Question) -> bytes:
        """Its name and size. The first piece is read at once, so a small file is checked before any reply."""
        book = Book(ScopedSource(source_of(open_book()), question.caller), "this server", None)
        arguments = Arguments.parse(question.body)
        tables = tables_of(arguments.run(book))
        rows = tables.read("files", None, {"writer": arguments.text("writer"), "file": arguments.whole("file")})
        if not rows.num_rows:
            raise NotFound("this run has no such file; it may have been deleted, or superseded by a resumed attempt")
        file = StoredFile(tables, rows.to_pylist()[0])
        pieces = file.chunks()
        first = next(pieces, b"")
        self._pieces = chain([first], pieces)
        suffix = f".{image_type(first)}" if file.kind == "image" else _SUFFIXES.get(file.kind, "")
        return json.dumps([safe_name(file.name.removesuffix(suffix) + suffix), file.size]).encode()

    def _next(self) -> bytes:
        if not (piece := next(self._pieces, b"")):
            raise Damaged("the process that read the file ended on the way")
        return piece
