"""What every figure takes from its table: its lines, their numbers, and the names and notes that go with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._base.errors import BadQuery
from rollbook._columns.column import Array
from rollbook._measures.envs import TRANSFORMED
from rollbook._reading.stored_run import listed
from rollbook._store.arrow import to_numpy
from rollbook.analysis._captions import captions_of, described
from rollbook.analysis._figure_builder import FigureBuilder, short, wrapped
from rollbook.analysis._groups import Label, grouped, label_text

STAT_NAMES = {"iqm": "IQM"}
SHORT_NAME = 18  # characters; a longer one needs a row of its own, or the width of several panels
_LARGEST = 1e300  # beyond this, an axis's own arithmetic overflows


def series_of(table: pa.Table, keys: list[str]) -> dict[tuple[Any, ...], pa.Table]:
    """The rows of each line, in order of first appearance."""
    places: dict[tuple[Any, ...], list[int]] = {}
    for place, key in enumerate(zip(*(table[k].to_pylist() for k in keys if k in table.column_names), strict=True)):
        places.setdefault(key, []).append(place)
    return {key: table.take(own) for key, own in places.items()}


def numbers(table: pa.Table, name: str) -> Array:
    """NaN for whatever cannot be drawn."""
    values = to_numpy(table[name].cast(pa.float64(), safe=False).fill_null(np.nan))
    return np.where(np.abs(values) <= _LARGEST, values, np.nan)


def has_numbers(table: pa.Table, name: str) -> bool:
    return not np.isnan(numbers(table, name)).all()


def tasks_of(table: pa.Table) -> dict[Label, pa.Table]:
    """The rows of each panel, in order of task."""
    if "task" not in table.column_names:
        return {None: table}
    return {task: table.take(places) for task, places in grouped(table["task"].to_pylist()).items()}


def task_title(table: pa.Table, task: Label) -> str:
    key = described(table, "task")
    return short(label_text(key, task)) if "task" in table.column_names and (key or task is not None) else ""


def group_name(table: pa.Table, key: tuple[Any, ...], *runs: float) -> str:
    """`runs` has the line's number of runs in each panel, or nothing if that is not to be shown."""
    group, *team = key
    name = wrapped(label_text(described(table, "by"), group), *filter(None, team))
    if not runs or max(*runs, numbers(table, "n_runs").max()) <= 1:
        return name
    return f"{name} (n = {' to '.join(f'{count:.0f}' for count in sorted({min(runs), max(runs)}))})"


def interval_label(table: pa.Table, *before: str) -> str:
    """What the bands or bars are, in brackets, if there are any."""
    if not (ci := described(table, "ci")) or not has_numbers(table, "low"):
        return ""
    return f"({', '.join([*before, f'{float(ci) * 100:g}% CI'])})"


def value_label(table: pa.Table) -> str:
    """What the column `value` holds."""
    name = _metrics(table) or described(table, "metric") or "value"
    return _in_phase(table, f"{described(table, 'scale')} {name}".strip())


def column_label(table: pa.Table, column: str, label: str) -> str:
    """For a panel of one run's figures."""
    is_reward = column in ("reward", "top_reward")
    return _in_phase(table, label.replace("reward", _metrics(table) or "reward") if is_reward else label)


def _metrics(table: pa.Table) -> str:
    """What the rows call their values, which they do only beside a transformed reward."""
    names = table["metric"].unique().drop_null().to_pylist() if "metric" in table.column_names else []
    parts = {part for name in names for part in str(name).split(" and ")}
    return " and ".join(sorted(parts, key=lambda part: (part == TRANSFORMED, part)))


def _in_phase(table: pa.Table, name: str) -> str:
    phase = described(table, "phase")
    return short(name) if phase in ("", "train") else f"{short(name)} in {short(phase)}"


def add_notes(builder: FigureBuilder, table: pa.Table) -> None:
    """What a reader must know to trust the figure."""
    captions = captions_of(table)
    if keys := sorted({key for caption in captions for key in caption.differing}):
        builder.note(f"Pooled runs differ in {listed(list(map(short, keys)), 20)}.")
    if count := sum(caption.interrupted for caption in captions):
        builder.note(f"{count:,} interrupted {'episode is' if count == 1 else 'episodes are'} left out.")
    if count := sum(caption.lost for caption in captions):
        builder.note(f"{count:,} {'life has' if count == 1 else 'lives have'} no total, as a reward was lost.")
    if count := sum(caption.partial_bins for caption in captions):
        builder.note(f"{count:,} {'bin is' if count == 1 else 'bins are'} left out, as a task has no value there.")


def refuse_columns(columns: Sequence[str] | None) -> None:
    if columns is not None:
        raise BadQuery("columns chooses the panels of a team report or of lives; for this table, filter its rows")
