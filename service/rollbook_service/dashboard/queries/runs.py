"""The runs that a view is of, and the facts of one."""

from collections.abc import Sequence
from typing import Any

from rollbook import Book, StoredRun
from rollbook._base.times import now_micros
from rollbook._book.book import source_of
from rollbook._book.rows import Row, find_rows
from rollbook._reading.source import find_runs
from rollbook._reading.stored_run import overview
from rollbook.analysis._sweeps.columns import steps_per_second
from rollbook.v1 import service_pb2
from rollbook_service.dashboard.queries import config_changes
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.choice import Choice, grouping
from rollbook_service.dashboard.queries.values import as_texts, text_of

LISTED_KEYS = 300
LISTED_CHARACTERS = 200
_MOST_LISTED = 200  # streams or writers


def listing(book: Book, arguments: Arguments) -> dict[str, Any]:
    """The chosen runs, or with `limit` the newest of them, and what the page's frame says of the whole store.

    Times are seconds since 1970, and `now` is the server's own.
    """
    source, choice, limit = source_of(book), Choice(book, arguments), min(arguments.whole("limit", 0), 2**31)
    if limit and not choice.is_narrowed:
        rows, reason = find_rows(source, choice.project, None, newest=limit), None
    else:
        rows, reason = choice.rows()
    rows = rows[-limit:]
    by = grouping(arguments, rows)
    return {
        "runs": [row_facts(row) | {"config": _config(row, by.keys)} for row in rows],
        "reason": reason,
        "grouping": by.described(rows),
        "run_counts": source.runs(service_pb2.ListRunsRequest(newest=1)).run_counts,
        "live": len(find_runs(source, None, only_running=True)),
        "now": now_micros() / 1e6,
    }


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


def row_facts(row: Row) -> dict[str, Any]:
    return _overview(row.run) | {"rate": steps_per_second(row)}


def _config(row: Row, needed: Sequence[str]) -> list[tuple[str, str]]:
    keys = dict.fromkeys([*list(row.config)[:LISTED_KEYS], *(key for key in needed if key in row.config)])
    return [(key, text_of(row.config[key], LISTED_CHARACTERS)) for key in keys]


def _overview(run: StoredRun) -> dict[str, Any]:
    """Return the run's overview as the page wants it, with times in seconds and drops as pairs."""
    facts = overview(run)
    last_heard = facts.pop("ended_at") or facts["heard_at"]
    return facts | {
        "started_at": run.started_at.timestamp(),
        "heard_at": last_heard.timestamp(),
        "dropped": list(facts["dropped"].items()),
    }
