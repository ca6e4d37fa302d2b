"""The metrics of a parameter sweep, as a pandas table."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from rollbook._base.arguments import check_count, check_flag
from rollbook._base.errors import BadQuery
from rollbook._reading.rollout import Rollout
from rollbook.analysis._arguments import check_rollouts


def to_dataframe(rollouts: Iterable[Rollout], *, average_repeats: bool = True, precision: int | None = None) -> Any:
    """A `pandas.DataFrame`, indexed by the rollouts' params and sorted by them, with a column for each metric.

    A param that a rollout lacks is None, which sorts last. Lists and arrays are tuples in the index, and a dict is a
    tuple of its items.

    Args:
        average_repeats: Give rollouts with equal params one row: the mean of each metric over those that have it,
            element by element for arrays. Otherwise each has its own, in order of `repeat`.
        precision: Round float params to this many decimals first, so that 2.0 and 2.000000001 meet.

    Raises:
        ImportError: pandas is not installed.
        RollbookError: A metric's values differ and have no mean.
    """
    check_flag(average_repeats, "average_repeats")
    precision = None if precision is None else check_count(precision, "precision")
    try:
        import pandas  # type: ignore[import-untyped,unused-ignore]
    except ImportError as error:
        raise ImportError("to_dataframe needs pandas; install it with: pip install pandas", name="pandas") from error
    found = [(rollout.params, rollout.repeat, rollout.metrics) for rollout in check_rollouts(rollouts)]
    params = list(dict.fromkeys(name for own, _, _ in found for name in own))
    metrics = list(dict.fromkeys(name for _, _, own in found for name in own))

    groups: dict[tuple[Any, ...], tuple[tuple[Any, ...], list[dict[Any, Any]]]] = {}
    for number, (own, repeat, measured) in enumerate(found):
        labels = tuple(_label(own.get(name), precision) for name in params)
        key = _order(labels if average_repeats else (*labels, repeat, number))
        groups.setdefault(key, (labels, []))[1].append(measured)
    rows = [groups[key] for key in sorted(groups)]

    def as_index(values: Sequence[Any], name: Hashable = None) -> Any:
        kind = object if any(value is None for value in values) else None
        return pandas.Index(values, dtype=kind, name=name, tupleize_cols=False)

    levels = [as_index([labels[level] for labels, _ in rows], name) for level, name in enumerate(params)]
    means = [_cells([_mean(name, [own.get(name) for own in group]) for _, group in rows]) for name in metrics]
    frame = pandas.DataFrame(dict(enumerate(means)), index=range(len(rows))).infer_objects()
    frame.columns = as_index(metrics)
    if levels:
        frame.index = levels[0] if len(levels) == 1 else pandas.MultiIndex.from_arrays(levels)
    return frame


def _label(value: Any, precision: int | None) -> Hashable:
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (dict, set, frozenset)):
        items = value.items() if isinstance(value, dict) else value
        return tuple(sorted((_label(item, precision) for item in items), key=_order))
    if isinstance(value, (list, tuple)):
        return tuple(_label(item, precision) for item in value)
    label: Hashable = round(value, precision) if isinstance(value, float) and precision is not None else value
    return label


def _order(label: Any) -> tuple[Any, ...]:
    """A key that sorts labels of any types, and is equal for those that belong in one row."""
    if isinstance(label, (int, float)):
        return (0, label) if label == label else (1,)
    if isinstance(label, str):
        return 2, label
    if isinstance(label, tuple):
        return 3, tuple(map(_order, label))
    return (5,) if label is None else (4, repr(label))


def _mean(name: Hashable, values: Sequence[Any]) -> Any:
    given = [value for value in values if value is not None]
    if len(values) == 1 or not given:
        return given[0] if given else np.nan
    try:
        stacked = np.array(given)
    except ValueError:  # their shapes differ
        stacked = np.empty(0, object)
    if stacked.dtype.kind in "biufc":
        with np.errstate(all="ignore"):
            return stacked.mean(axis=0, dtype=np.result_type(stacked.dtype, np.float64))
    if len({_order(_label(value, None)) for value in given}) == 1:
        return given[0]
    raise BadQuery(
        f"the metric {name!r} has no mean, since its values are not numbers of one shape; pass average_repeats=False"
    )


def _cells(values: Sequence[Any]) -> Any:
    """A column in which an array stays one cell."""
    scalars = (value[()] if isinstance(value, np.ndarray) and not value.ndim else value for value in values)
    return np.fromiter(scalars, object, len(values))
