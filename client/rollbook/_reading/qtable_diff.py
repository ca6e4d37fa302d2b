"""Where two versions of a Q-table differ."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns import codec
from rollbook._columns.column import Array, bounds
from rollbook._store.arrow import flat, to_numpy


@dataclass
class _Cells:
    """A table's values, each with the numbers of its state and its action."""

    states: Array
    actions: Array  # 0 for a state's lone number, then the indexes, then the names
    values: Array
    rounding: Array | None  # what float64 took from each whole number


def differences(before: pa.Table, after: pa.Table) -> pa.Table:
    """See `QTable.diff`. Each table has one version's `state`, `actions`, `values`, `form` and `exact`."""
    both = pa.concat_tables([after, before])
    states = both["state"].cast(pa.large_string()).combine_chunks().dictionary_encode()
    widest = pc.max(pc.list_value_length(both["values"])).as_py() or 0
    names = pc.list_flatten(both["actions"]).unique().to_pylist()
    labels = pa.array([None, *range(widest)], pa.int64())
    if names:
        labels = pa.array([None, *map(codec.id_text, range(widest)), *names], pa.string())
    numbers = to_numpy(states.indices).astype(np.int64)
    new, old = _cells(after, numbers[: len(after)], labels), _cells(before, numbers[len(after) :], labels)

    partner = _places(new.states * len(labels) + new.actions, old.states * len(labels) + old.actions)
    paired = np.flatnonzero(partner >= 0)
    was, now = old.values[partner[paired]], new.values[paired]
    is_same = (was == now) | (np.isnan(was) & np.isnan(now))
    if new.rounding is not None or old.rounding is not None:
        is_same &= _rounding(old)[partner[paired]] == _rounding(new)[paired]
    differs, is_gone = np.ones(len(new.values), bool), np.ones(len(old.values), bool)
    differs[paired], is_gone[partner[paired]] = ~is_same, False
    changed, gone = np.flatnonzero(differs), np.flatnonzero(is_gone)

    def picked(values: Array, at: Array) -> pa.Array:
        return flat(values).take(pa.array(at, pa.int64(), mask=at < 0))

    return pa.table(
        {
            "state": states.dictionary.take(flat(np.append(new.states[changed], old.states[gone]))).cast(pa.string()),
            "action": labels.take(flat(np.append(new.actions[changed], old.actions[gone]))),
            "before": picked(old.values, np.append(partner[changed], gone)),
            "after": picked(new.values, np.append(changed, np.full(len(gone), -1))),
        }
    )


def _cells(rows: pa.Table, states: Array, labels: pa.Array) -> _Cells:
    lengths = to_numpy(pc.list_value_length(rows["values"])).astype(np.int64)
    starts = bounds(lengths)
    actions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths) + 1
    forms = rows["form"].unique().to_pylist()
    lone = [form for form in forms if _is_lone(form)]
    actions[np.repeat(to_numpy(pc.is_in(rows["form"], pa.array(lone, pa.string()))), lengths)] = 0
    if len(named := pc.list_flatten(rows["actions"])):
        actions[np.repeat(to_numpy(rows["actions"].is_valid()), lengths)] = to_numpy(pc.index_in(named, labels))
    values, rounding = to_numpy(pc.list_flatten(rows["values"])), None
    if rows["exact"].null_count < len(rows):
        rounding = np.zeros(len(values), object)
        for row in np.flatnonzero(to_numpy(rows["exact"].is_valid())).tolist():
            for at, number in enumerate(codec.loads(rows["exact"][row].as_py()), int(starts[row])):
                rounding[at] = number - int(values[at]) if isinstance(number, int) else 0
    return _Cells(np.repeat(states, lengths), actions, values, rounding)


def _is_lone(form: str) -> bool:
    described = codec.loads(form)
    return "number" in described or ("table" in described and len(described["shape"]) == 1)


def _rounding(cells: _Cells) -> Array:
    return np.zeros(len(cells.values), object) if cells.rounding is None else cells.rounding


def _places(keys: Array, among: Array) -> Array:
    """Where each key lies in `among`, or -1."""
    if np.array_equal(keys, among):
        return np.arange(len(keys))
    return to_numpy(pc.index_in(flat(keys), flat(among)).fill_null(-1)).astype(np.int64)
