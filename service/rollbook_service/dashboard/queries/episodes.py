"""The best and the worst of the episodes behind a point of a curve."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, StoredRun
from rollbook._columns.column import Array
from rollbook._measures.envs import streams_of
from rollbook._measures.measures import Measure, valued_episodes
from rollbook._measures.threads import for_each_sound
from rollbook._store.arrow import flat, to_numpy
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.curves import span

_COLUMNS = ["stream", "episode", "agent", "life", "team", "length", "outcome", "has_steps"]
_MOST = 200
_OF_EVALUATION = ("eval", "evaluation", "evaluator", "test", "val", "validation")


def extremes(book: Book, arguments: Arguments) -> dict[str, Any]:
    """`best` from the highest value down, and `worst` from the lowest up, NaN first. No life is in both.

    `envs` keeps to those of one line. A life of which a reward was lost has no value, and is only counted in `lost`.
    A logged value has no phase, so behind it are the episodes of `listed_phase`, or else of the one that its name says.
    """
    metric, phase, (start, stop) = arguments.name("metric"), arguments.name("phase", "train"), span(arguments)
    each, measure, wanted = each_of(arguments), Measure.of(metric, phase), arguments.envs()
    runs, phases = arguments.runs(book), list[str]()
    streams_by_run = for_each_sound(runs, streams_of)
    if measure.kind == "log":
        phases = sorted({stream.phase for streams in streams_by_run.values() for stream in streams})
        phase = arguments.name("listed_phase", _phase_named(measure.key, phases) or phase)

    def of_run(run: StoredRun) -> tuple[int, int, int, list[dict[str, Any]]]:
        rows = valued_episodes(run, metric, phase, _COLUMNS, start, stop)
        streams = streams_by_run[run]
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

    found = for_each_sound(list(streams_by_run), of_run).values()
    candidates = [row for *_, rows in found for row in rows]
    best, worst = _ends(np.array([row["value"] for row in candidates], np.float64), each)
    return {
        "phase": phase,
        "phases": phases,
        "count": sum(count for count, *_ in found),
        "replayable": sum(count for _, count, *_ in found),
        "lost": sum(count for *_, count, _ in found),
        "best": [candidates[at] for at in best],
        "worst": [candidates[at] for at in worst],
    }


def each_of(arguments: Arguments) -> int:
    """How many episodes each of a point's two lists has at most."""
    return min(arguments.whole("each", 8, least=1), _MOST)


def _phase_named(name: str, phases: Collection[str]) -> str | None:
    """The phase that a logged name speaks of, as `eval/mean_reward` does. It may be one that no run has."""

    def words(text: str) -> str:
        return " " + " ".join(re.findall(r"[^\W_]+", text.lower())) + " "

    if named := [phase for phase in phases if words(phase) in words(name)]:
        return min(named, key=lambda phase: (words(name).index(words(phase)), -len(phase)))
    if not set(words(name).split()).intersection(_OF_EVALUATION):
        return None
    return next((phase for phase in phases if phase.lower() in _OF_EVALUATION), "eval")


def _ends(values: Array, each: int) -> tuple[Array, Array]:
    """The places of up to `each` of the highest values and of the lowest, which share the values if they are few."""
    rising = np.lexsort((values, ~np.isnan(values)))
    low = min(each, len(values) // 2)
    return rising[low:][::-1][:each], rising[:low]
