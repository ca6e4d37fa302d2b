"""The matches behind a point of a win rate, and who won them."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, StoredRun
from rollbook._measures.envs import Envs, streams_of
from rollbook._measures.measures import within
from rollbook._measures.threads import for_each_sound
from rollbook._measures.wins import team_wins
from rollbook._store.arrow import flat, to_numpy
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.curves import span
from rollbook_service.dashboard.queries.episodes import each_of
from rollbook_service.dashboard.queries.memory import remembered
from rollbook_service.dashboard.queries.results import results_of

_MATCH = ["stream", "episode", "step"]


def matches(book: Book, arguments: Arguments) -> dict[str, Any]:
    """The latest that `team` played, as `won` and `others`, and how many there are of each. `envs` is as for a curve.

    Without `team`, a match is won if any team won it.
    """
    phase, (start, stop) = arguments.name("phase", "train"), span(arguments)
    each, wanted = each_of(arguments), arguments.envs()

    def of_run(run: StoredRun) -> pa.Table:
        rows = remembered(run, ("wins", phase), lambda: team_wins(run, phase), lambda own: own.nbytes)
        rows = rows.filter(flat(within(to_numpy(rows["step"]), start, stop)))
        if wanted is not None:
            by_env = Envs.of_episodes(streams_of(run), phase, is_reward=False).split(rows)
            rows = pa.concat_tables([rows[:0], *(own for env, own in by_env if env in wanted)])
        if arguments.has("team"):
            rows = rows.filter(pc.equal(rows["team"], arguments.text("team")))
        played = rows.group_by(_MATCH, use_threads=False).aggregate([("value", "max")])
        return played.sort_by([("step", "descending"), ("episode", "descending")])

    by_run = for_each_sound(arguments.runs(book), of_run)
    runs, found, result = list(by_run), by_run.values(), dict[str, Any]()
    for side, value in (("won", 1.0), ("others", 0.0)):
        own = [rows.filter(pc.equal(rows["value_max"], value)).select(_MATCH) for rows in found]
        latest = [(run, row) for run, rows in zip(runs, own, strict=True) for row in rows[:each].to_pylist()]
        result[side] = _described(sorted(latest, key=lambda pair: -pair[1]["step"])[:each])
        result[f"{side}_count"] = sum(rows.num_rows for rows in own)
    return result


def _described(chosen: list[tuple[StoredRun, dict[str, Any]]]) -> list[dict[str, Any]]:
    results = {
        run: results_of(run, [(row["stream"], row["episode"]) for own, row in chosen if own is run])
        for run in {run for run, _ in chosen}
    }
    return [
        {"project": run.project, "run": run.id, "run_name": run.name}
        | row
        | results[run][row["stream"], row["episode"]]
        for run, row in chosen
    ]
