"""A worker process: it answers one query at a time, until its input closes."""

import contextlib
import json
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from rollbook import Book
from rollbook._base.errors import BadQuery, Forbidden, NotFound, RollbookError, RollbookWarning
from rollbook._book.book import source_of
from rollbook._columns.strict_json import jsonable
from rollbook_service.access.scoped import ScopedSource
from rollbook_service.dashboard.queries import (
    curves,
    episodes,
    files,
    lives,
    matches,
    media,
    qtables,
    replay,
    run_episodes,
    runs,
    steps,
    table,
    whole_value,
)
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.workers import REPLY, REQUEST, Question

QUERIES: dict[str, Callable[[Book, Arguments], Any]] = {
    "runs": runs.listing,
    "table": table.page,
    "run": runs.details,
    "metrics": curves.metrics,
    "curve": curves.curve,
    "episodes": episodes.extremes,
    "episode": replay.outline,
    "steps": steps.steps,
    "lives": lives.listing,
    "value": whole_value.page,
    "matches": matches.matches,
    "run_episodes": run_episodes.listing,
    "qtables": qtables.versions,
    "qtable": qtables.states,
    "files": files.listing,
    "media": media.names,
    "media_version": media.version,
    "histograms": media.histograms,
    "episode_video": media.episode_video,
}


def main() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the replies
    with contextlib.suppress(BrokenPipeError), replies:
        while header := requests.read(REQUEST.size):
            open_book, question = pickle.loads(requests.read(*REQUEST.unpack(header)))
            status, answer = _answer(pickle.loads(open_book), question)
            reply = _encoded(answer)
            replies.write(REPLY.pack(status, len(reply)) + reply)
            replies.flush()
            pa.default_memory_pool().release_unused()


def _answer(open_book: Callable[[], Book], question: Question) -> tuple[int, dict[str, Any]]:
    query, body, caller = question
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RollbookWarning)
        try:
            if query not in QUERIES:
                raise NotFound(f"there is no query {query!r}; reload the page")
            book = Book(ScopedSource(source_of(open_book()), caller), "this server", None)
            result = QUERIES[query](book, Arguments.parse(body))
        except Forbidden as error:
            return 403, {"error": str(error)}
        except NotFound as error:
            return 404, {"error": str(error)}
        except BadQuery as error:
            return 400, {"error": str(error)}
        except (RollbookError, OSError) as error:
            return 500, {"error": str(error)}
        except Exception as error:
            logging.getLogger("rollbook").exception("the dashboard's query %r failed", query)
            return 500, {"error": f"the query failed with {type(error).__name__}; the server's log has the cause"}
    said = dict.fromkeys(str(warning.message).removeprefix("rollbook: ") for warning in caught)
    return 200, {"result": result, "warnings": list(said)}


def _encoded(answer: dict[str, Any]) -> bytes:
    """Strict JSON, in which NaN and the infinities are their names."""
    dumps = partial(json.dumps, allow_nan=False, separators=(",", ":"), default=jsonable)
    try:
        return dumps(answer).encode()
    except ValueError:  # only then is it worth a visit to every number
        return dumps(jsonable(answer)).encode()
