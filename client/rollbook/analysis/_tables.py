"""The Arrow table of a statistic over seeds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbook._measures.envs import value_name
from rollbook.analysis._bootstrap import Estimates
from rollbook.analysis._captions import with_captions, with_value_names
from rollbook.analysis._groups import label_type
from rollbook.analysis._study import Line, Study

ESTIMATES = [("value", pa.float64()), ("low", pa.float64()), ("high", pa.float64()), ("n_runs", pa.int64())]


class Rows(NamedTuple):
    """Some rows of one line."""

    line: Line
    columns: Mapping[str, Any]  # all but `group` and `team`
    other: Line | None = None  # what it is set against


def estimate_columns(estimates: Estimates) -> dict[str, Any]:
    value, low, high, n_runs = estimates
    bounds = {"low": pa.array(low, mask=np.isnan(low)), "high": pa.array(high, mask=np.isnan(high))}
    return {"value": value, **bounds, "n_runs": n_runs}


def table_of(
    study: Study[Any], fields: Sequence[tuple[str, pa.DataType]], parts: Sequence[Rows], **described: Any
) -> pa.Table:
    """`group`, `team` for a metric of teams, and `fields`. `described` tells `plot` what to write on the axes."""
    measure, labels = study.measure, [one.label for one in study.experiments]
    schema = pa.schema([("group", label_type(labels)), *[("team", pa.string())] * (measure.kind == "team"), *fields])
    batches, kinds = [], []
    for line, columns, other in parts:
        size = len(columns["value"])
        names = {"group": [labels[line.experiment]] * size, "team": [line.team] * size}
        batches.append(pa.RecordBatch.from_pydict({**names, **columns}, schema))
        kinds.append([study.is_transformed(one.experiment) for one in (line, other or line)])
    is_transformed = np.repeat(np.array(kinds, bool).reshape(-1, 2), np.array(list(map(len, batches)), int), axis=0)
    table = pa.Table.from_batches(batches, schema).combine_chunks()
    own, of_other = is_transformed.T
    table = with_value_names(table, measure.label, ~(own & of_other), own | of_other)
    described |= {
        "metric": value_name(measure.label, [kind for pair in kinds for kind in pair]),
        "phase": "" if measure.kind == "log" else measure.phase,
        "scale": "normalized" if study.is_normalized else "",
        "by": study.by if isinstance(study.by, str) else "",
        "task": study.task if isinstance(study.task, str) else "",
    }
    return with_captions(table, study.captions, **described)
