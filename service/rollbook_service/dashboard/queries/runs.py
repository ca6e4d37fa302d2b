"""The list of runs, and the facts of one."""

from typing import Any

from rollbook import Book, StoredRun
from rollbook._base.times import now_micros
from rollbook._book.book import source_of
from rollbook._reading.stored_run import overview
from rollbook.v1 import service_pb2
from rollbook_service.dashboard.queries import config_changes
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.values import as_texts

_LISTED_CONFIG_KEYS = 300
_LISTED_CHARACTERS = 200
_MOST_LISTED = 200  # streams or writers


def listing(book: Book, arguments: Arguments) -> dict[str, Any]:
    """All runs, or with `limit` the newest. Times are seconds since 1970, and `now` is the server's own."""
    source, limit = source_of(book), min(arguments.whole("limit", 0), 2**31)
    found = source.runs(service_pb2.ListRunsRequest(newest=limit))
    rows = []
    for run in (StoredRun(source, summary) for summary in found.runs):
        config = as_texts(run.config, _LISTED_CHARACTERS)[:_LISTED_CONFIG_KEYS]
        rows.append(_overview(run) | {"config": config})
    return {"runs": rows, "run_counts": found.run_counts, "now": now_micros() / 1e6}


def details(book: Book, arguments: Arguments) -> dict[str, Any]:
    run = arguments.run(book)
    described = ["stream", "name", "phase", "env_id", "observation_space", "action_space", "lanes", "sample"]
    streams = run.scan("streams", columns=[*described, "created_at"]).read_all().sort_by("created_at")
    writers = run.writers
    return _overview(run) | {
        "notes": run.notes,
        "config": as_texts(run.config),
        "config_changes": config_changes.listing(run),
        "streams": streams.select(described)[:_MOST_LISTED].to_pylist(),
        "stream_count": streams.num_rows,
        "writers": [writer | {"config": None} for writer in writers[:_MOST_LISTED]],
        "writer_count": len(writers),
    }


def _overview(run: StoredRun) -> dict[str, Any]:
    """Return the run's overview as the page wants it, with times in seconds and drops as pairs."""
    facts = overview(run)
    last_heard = facts.pop("ended_at") or facts["heard_at"]
    return facts | {
        "started_at": run.started_at.timestamp(),
        "heard_at": last_heard.timestamp(),
        "dropped": list(facts["dropped"].items()),
    }
