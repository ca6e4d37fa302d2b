"""Final scores as the arrays that rliable takes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._base.errors import BadQuery
from rollbook._columns.column import Array
from rollbook._reading.stored_run import StoredRun, listed
from rollbook.analysis._finals import final_scores
from rollbook.analysis._groups import Key, Label, grouped, label_type
from rollbook.analysis._normalization import Normalize
from rollbook.analysis._tables import Rows, table_of


class ScoreMatrix(dict[Any, Array]):
    """For each group, an array with a row for each run and a column for each task.

    Attributes:
        tasks: Those of the columns, in order. Without `task`, there is one, which is None.
        table: The scores as they were read, a row for each, with `group`, `task`, `run` and `value`. `plot` draws it.
    """

    def __init__(self, arrays: Mapping[Any, Array], tasks: list[Label], table: pa.Table) -> None:
        super().__init__(arrays)
        self.tasks = tasks
        self.table = table


def score_matrix(
    runs: Iterable[StoredRun],
    *,
    metric: str = "score",
    phase: str = "train",
    by: Key = "group",
    task: Key = None,
    last: float = 0.1,
    normalize: Normalize = None,
) -> ScoreMatrix:
    """A dict from each group to its final scores, as an array of shape `(runs, tasks)`.

    The tasks are sorted, and a column's scores are in the order of `runs`. Groups may differ in their number of rows.
    For a metric of teams, a key is `(group, team)`. The arguments are those of `compare`.

    Raises:
        RollbookError: A group lacks a task that another has, or has more runs in one task than in another.
    """
    study, finals = final_scores(runs, metric, phase, by, task, last, normalize)
    study.require_same_tasks([line for line, _ in finals])
    arrays, parts = {}, []
    for line, values in finals:
        label, columns = study.experiments[line.experiment].label, grouped(line.tasks)
        most = max(map(len, columns.values()))
        if fewer := [own for own, places in columns.items() if len(places) < most]:
            full = next(own for own in columns if own not in fewer)
            counts = f"{most} in {full!r} and only {len(columns[fewer[0]])} in {fewer[0]!r}"
            counts += f", and too few in {listed(fewer[1:])} too" * (len(fewer) > 1)
            remedy = "add or leave out runs, or use compare or performance_profile, which take uneven seeds"
            raise BadQuery(f"a matrix needs equally many runs in each task, and {label!r} has {counts}; {remedy}")
        places = np.array(list(columns.values()))
        arrays[(label, line.team) if study.measure.kind == "team" else label] = values[places].T.copy()
        seeds = [line.seeds[place] for place in places.ravel()]
        named = {"task": [seed.task for seed in seeds], "run": [seed.run.id for seed in seeds]}
        parts.append(Rows(line, {**named, "value": values[places.ravel()]}))
    tasks = list(grouped(finals[0].line.tasks)) if finals else []
    fields = [("task", label_type(tasks)), ("run", pa.string()), ("value", pa.float64())]
    return ScoreMatrix(arrays, tasks, table_of(study, fields, parts))
