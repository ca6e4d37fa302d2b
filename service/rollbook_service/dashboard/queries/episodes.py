"""The best and the worst of the episodes behind a point of a curve."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, StoredRun
from rollbook._columns.column import Array
from rollbook._measures.envs import streams_of
from rollbook._measures.measures import Measure, valued_episodes
from rollbook._measures.threads import for_each
from rollbook._store.arrow import flat, to_numpy
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.curves import span

_COLUMNS = ["stream", "episode", "agent", "life", "team", "length", "outcome", "has_steps"]
_MOST = 200


def extremes(book: Book, arguments: Arguments) -> dict[str, Any]:
    """`best` from the highest value down, and `worst` from the lowest up, NaN first. No life is in both.

    `envs` keeps to those of one line. A life of which a reward was lost has no value, and is only counted in `lost`.
    """
    metric, phase, (start, stop) = arguments.name("metric"), arguments.name("phase", "train"), span(arguments)
    each = min(arguments.whole("each", 8, least=1), _MOST)
    measure, wanted = Measure.of(metric, phase), arguments.envs()

    def of_run(run: StoredRun) -> tuple[int, int, int, list[dict[str, Any]]]:
        rows = valued_episodes(run, metric, phase, _COLUMNS, start, stop)
        streams = streams_of(run)
        if wanted is not None and measure.kind != "log":  # behind a logged value are the episodes of all envs
            rows = pa.concat_tables(
                [rows[:0], *(own for env, own in measure.envs(streams).split(rows) if env in wanted)]
            )
        if arguments.has("team"):
            rows = rows.filter(pc.equal(rows["team"], arguments.text("team")))
        lost, rows = rows["value"].null_count, rows.filter(rows["value"].is_valid())
        replayable = rows.filter(rows["has_steps"])
        listed = replayable if arguments.flag("replayable") else rows
        ends = listed.take(flat(np.concatenate(_ends(to_numpy(listed["value"]), each))))
        owner = {"project": run.project, "run": run.id, "run_name": run.name}
        changed = {stream.id for stream in streams if stream.env.transformed}
        lives = [owner | row | {"transformed": row["stream"] in changed} for row in ends.to_pylist()]
        return rows.num_rows, replayable.num_rows, lost, lives

    found = for_each(arguments.runs(book), of_run)
    candidates = [row for *_, rows in found for row in rows]
    best, worst = _ends(np.array([row["value"] for row in candidates], np.float64), each)
    return {
        "count": sum(count for count, *_ in found),
        "replayable": sum(count for _, count, *_ in found),
        "lost": sum(count for *_, count, _ in found),
        "best": [candidates[at] for at in best],
        "worst": [candidates[at] for at in worst],
    }


def _ends(values: Array, each: int) -> tuple[Array, Array]:
    """The places of up to `each` of the highest values and of the lowest, which share the values if they are few."""
    rising = np.lexsort((values, ~np.isnan(values)))
    low = min(each, len(values) // 2)
    return rising[low:][::-1][:each], rising[:low]
