"""The list of runs, and the facts of one."""

from typing import Any

from rollbook import Book, StoredRun
from rollbook._base.times import now_micros
from rollbook._reading.stored_run import state_name
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.values import as_texts

_LISTED_CONFIG_KEYS = 300
_LISTED_CHARACTERS = 200
_MOST_LISTED = 200  # streams or writers


def listing(book: Book, _: Arguments) -> dict[str, Any]:
    """Times are seconds since 1970, and `now` is the server's, since a browser's clock may differ."""
    rows = []
    for run in book.runs():
        config = as_texts(run.config, _LISTED_CHARACTERS)[:_LISTED_CONFIG_KEYS]
        rows.append(_summary(run) | {"config": config})
    return {"runs": rows, "now": now_micros() / 1e6}


def details(book: Book, arguments: Arguments) -> dict[str, Any]:
    run = arguments.run(book)
    described = ["stream", "name", "phase", "env_id", "observation_space", "action_space", "lanes", "sample"]
    streams = run.scan("streams", columns=[*described, "created_at"]).read_all().sort_by("created_at")
    writers = run.writers
    return _summary(run) | {
        "config": as_texts(run.config),
        "streams": streams.select(described)[:_MOST_LISTED].to_pylist(),
        "stream_count": streams.num_rows,
        "writers": [writer | {"config": None} for writer in writers[:_MOST_LISTED]],
        "writer_count": len(writers),
    }


def _summary(run: StoredRun) -> dict[str, Any]:
    """As it stood when it was listed. The run's own properties would ask the store again, once for each."""
    listed = run._summary
    return {
        "project": run.project,
        "id": run.id,
        "name": run.name,
        "group": run.group,
        "user": run.user,
        "state": state_name(listed),
        "steps": listed.steps,
        "episodes": listed.episodes,
        "size_bytes": listed.size_bytes,
        "started_at": listed.started_at_micros / 1e6,
        "heard_at": (listed.ended_at_micros or listed.heard_at_micros) / 1e6,
        "dropped": sorted(listed.dropped.items()),
    }
