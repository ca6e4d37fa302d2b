"""A Q-table as columns with a row for each state, and back again."""

import contextlib
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, repeat, starmap, tee
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._base.arguments import is_unicode
from rollbook._columns import codec, unpack
from rollbook._columns.column import Array, Column, bounds, coded, element_counts, is_wide, nulls, ragged, texts
from rollbook._columns.layout import CODED
from rollbook._columns.plain import NUMBER_DTYPES, NUMBER_SCALARS, Unkeepable, as_array, plain_key
from rollbook._protocol import wire
from rollbook._protocol.wire import Malformed
from rollbook.v1 import qtables_pb2

CHECKED_COLUMNS = ("state", "form", "values", "exact")
_PYTHON_TYPES: dict[str, type] = {"float": float, "int": int, "bool": bool}
_NOT_NESTING = bytes(set(range(256)) - set(b"[],{\n"))
_FLATTENED = bytes.maketrans(b"[]\n", b"\t\t,")
_MOST_STATE_VALUES = (limits.MESSAGE_BYTES - limits.MIB) // 8


@dataclass
class Snapshot:
    """A copy of a Q-table that is ready to be cut into chunks."""

    values: Array  # flat
    offsets: Array | None = None  # for a mapping: where each state's values lie
    shape: tuple[int, ...] = ()  # for an array
    keys: Sequence[Any] = ()
    forms: Sequence[str] = ()
    originals: Sequence[Any] | None = None  # `values` as given, if float64 may have rounded any

    @property
    def states(self) -> int:
        return len(self.keys) if self.offsets is not None else states_and_width(self.shape)[0]

    def bounds(self, first: int, stop: int) -> Array:
        """Where the values of each of these states begin, and where the last one's end."""
        if self.offsets is not None:
            return self.offsets[first : stop + 1]
        return np.arange(first, stop + 1) * states_and_width(self.shape)[1]

    def columns(self, first: int, stop: int, unkeepable: Unkeepable) -> dict[str, Column]:
        """The columns of a `QTableChunk` for these states."""
        edges = self.bounds(first, stop)
        given = self.values[edges[0] : edges[-1]]
        values = ragged(given.astype(np.float64, copy=False), np.diff(edges))
        columns = dict.fromkeys(CHECKED_COLUMNS, nulls(stop - first)) | {"values": values}
        if self.offsets is not None:
            keys = self.keys[first:stop]
            written = codec.dumps_plain_keys(keys) or [codec.dumps_key(plain_key(key, unkeepable)) for key in keys]
            columns |= {"state": texts(written, CODED), "form": _form_column(self.forms[first:stop])}
        originals = self.values if is_wide(given) else self.originals
        if originals is not None:
            rows = (list(originals[start:end]) for start, end in pairwise(edges.tolist()))
            columns["exact"] = coded([row if any(map(_is_rounded, row)) else None for row in rows])
        return columns


def snapshot(table: Any) -> Snapshot:
    """Copy an array, or a mapping from state to a number, an array, a list or a mapping of actions.

    Raises:
        ValueError: It is none of these, or is beyond the limits.
    """
    copy = _snapshot_mapping(table) if isinstance(table, Mapping) else _snapshot_array(table)
    _check_size(copy.values.nbytes)
    widest = states_and_width(copy.shape)[1] if copy.offsets is None else np.diff(copy.offsets).max(initial=0)
    if widest > _MOST_STATE_VALUES:
        raise ValueError(f"one state has {widest:,} values, which passes the limit of 64 MiB a message")
    return copy


def states_and_width(shape: Sequence[int]) -> tuple[int, int]:
    """An array's number of states, and of values for each."""
    return (shape[0], 1) if len(shape) == 1 else (math.prod(shape[:-1]), shape[-1])


def checksum(columns: Mapping[str, Column]) -> int:
    crc = 0
    for column in (columns[name] for name in CHECKED_COLUMNS if name in columns):
        if column.count:
            crc = zlib.crc32(np.ascontiguousarray(column.data).data, zlib.crc32(wire.lengths_bytes(column), crc))
    return crc


def check_chunk(chunk: qtables_pb2.QTableChunk, columns: Mapping[str, Column], where: str) -> None:
    """Raises `Malformed` unless the chunk agrees with itself."""
    if chunk.first < 0 or chunk.first + chunk.rows > chunk.states or (chunk.states and not chunk.rows):
        raise Malformed(f"{where} has states {chunk.first:,} to {chunk.first + chunk.rows:,} of {chunk.states:,}")
    if checksum(columns) != chunk.checksum:
        raise Malformed(f"{where}.checksum does not match its columns")
    if chunk.HasField("array"):
        _check_array_chunk(chunk, columns, where)
        return
    if columns["state"].count < chunk.rows or columns["form"].count < chunk.rows:
        raise Malformed(f"{where} is a mapping, so every row must have a state and a form")
    if chunk.rows:
        counts, only = element_counts(columns["values"]), _only_form(columns["form"])
        if only is None:
            kinds = set(zip(unpack.raw_strings(columns["form"]), counts.tolist(), strict=True))
        else:
            kinds = {(only, count) for count in (int(counts.min()), int(counts.max()))}
        for form, count in kinds:
            try:
                form_actions(form.decode())
                _row_maker(form.decode())([0.0] * count)
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                raise Malformed(f"{where}.form is unknown or does not fit its values: {form[:80]!r}") from None


def array_form(dtype: str, shape: Sequence[int]) -> str:
    """What the `form` column of the table holds for each state of an array."""
    return codec.dumps({"table": dtype, "shape": list(shape)})


def form_actions(form: str) -> list[str] | None:
    """The id texts of a state's actions, if they have names."""
    actions = codec.loads(form).get("actions")
    if actions is not None and not all(type(action) is str and is_unicode(action) for action in actions):
        raise ValueError("an action is not id text")
    return None if actions is None else list(actions)


def restore_array(form: str, chunks: Sequence[Mapping[str, Column]]) -> Array:
    """The array that `array_form` describes, from its chunks in order."""
    described = codec.loads(form)
    table = np.empty(described["shape"], described["table"])
    rows = table.reshape(states_and_width(table.shape))
    first = 0
    for columns in chunks:
        size = columns["values"].size
        with np.errstate(invalid="ignore"):  # a rounded integer may be out of range; `exact` replaces it
            rows[first : first + size] = columns["values"].data.reshape(size, rows.shape[1])
        for row, exact in _exact_rows(columns):
            rows[first + row] = np.array(exact, table.dtype)
        first += size
    return table


def restore_mapping(chunks: Sequence[Mapping[str, Column]]) -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    for columns in chunks:
        table.update(zip(_states(columns["state"]), _rows(columns), strict=True))
    return table


def _states(column: Column) -> Iterable[Any]:
    """States that are all nested alike, as is usual, are parsed as one flat list and put together across it."""
    assert column.offsets is not None
    lines = np.insert(column.data, column.offsets[1:], ord("\n")).tobytes()
    first = codec.loads_key(column.data[: column.offsets[1]].tobytes().decode())
    nesting = _nesting(first)
    if lines.translate(None, _NOT_NESTING) == (nesting + b"\n") * column.size:
        # A bracket inside a string becomes a tab there, which JSON refuses. A comma there leaves too few leaves.
        with contextlib.suppress(ValueError):
            leaves, width = codec.loads(f"[{lines[:-1].translate(_FLATTENED).decode()}]"), nesting.count(b",") + 1
            if len(leaves) == width * column.size:
                return _nested_like(first, (leaves[at::width] for at in range(width)))[0]
    return codec.loads_keys([state.decode() for state in unpack.raw_strings(column)])


def _nesting(state: Any) -> bytes:
    return b"[%b]" % b",".join(map(_nesting, state)) if type(state) is tuple else b""


def _nested_like(state: Any, leaves: Iterator[list[Any]], is_part: bool = False) -> tuple[Iterable[Any], bool]:
    """Values nested like `state`, and whether any two of them that are equal are also alike, unlike 1 and 1.0.

    Parts that are alike, such as the cells of a grid, become one object. A new tuple for each would have Python's
    collector take as long as all the rest of loading.
    """
    if type(state) is not tuple:
        column = next(leaves)
        return column, set(map(type, column)) <= {int, str, type(None)}
    parts = [_nested_like(part, leaves, is_part=True) for part in state]
    tuples, can_share = zip(*(values for values, _ in parts), strict=True), all(can for _, can in parts)
    return starmap({}.setdefault, zip(*tee(tuples), strict=True)) if is_part and can_share else tuples, can_share


def _rows(columns: Mapping[str, Column]) -> Iterable[Any]:
    """What each state of a chunk mapped to."""
    values, only = columns["values"], _only_form(columns["form"])
    assert values.offsets is not None
    flat, described = values.data.tolist(), {} if only is None else codec.loads(only.decode())
    if described.get("actions") and described["types"] == "float":  # the usual table, with no Python call a state
        actions = list(map(codec.id_value, described["actions"]))
        return map(dict, map(zip, repeat(actions), zip(*[iter(flat)] * len(actions), strict=True)))
    rows: Iterable[Any] = (flat[start:stop] for start, stop in pairwise(values.offsets.tolist()))
    if exact := dict(_exact_rows(columns)):
        rows = (exact.get(number, row) for number, row in enumerate(rows))
    if only is not None:
        return map(_row_maker(only.decode()), rows)
    forms = unpack.raw_strings(columns["form"])
    makers = {form: _row_maker(form.decode()) for form in set(forms)}
    return (makers[form](row) for form, row in zip(forms, rows, strict=True))


def _form_column(forms: Sequence[str]) -> Column:
    if not forms or forms.count(forms[0]) < len(forms):
        return texts(forms, CODED)
    only = forms[0].encode()
    data = np.frombuffer(only * len(forms), np.uint8)
    return Column(CODED, len(forms), None, data, np.arange(len(forms) + 1) * len(only))


def _only_form(column: Column) -> bytes | None:
    """The form that every row has, as is usual, or None if they differ."""
    lengths = element_counts(column)
    first = column.data[: lengths[0]].tobytes()
    return first if (lengths == lengths[0]).all() and column.data.tobytes() == first * len(lengths) else None


def _check_array_chunk(chunk: qtables_pb2.QTableChunk, columns: Mapping[str, Column], where: str) -> None:
    shape = tuple(chunk.array.shape)
    if chunk.array.dtype not in NUMBER_DTYPES:
        raise Malformed(f"{where}.array has the unknown dtype {chunk.array.dtype[:40]!r}")
    if not 1 <= len(shape) <= 32 or min(shape) < 0:
        raise Malformed(f"{where}.array has the impossible shape {list(shape)[:40]}")
    if math.prod(max(length, 1) for length in shape) * np.dtype(chunk.array.dtype).itemsize > limits.QTABLE_BYTES:
        raise Malformed(f"{where}.array passes the limit of 2 GiB a Q-table")
    states, width = states_and_width(shape)
    if states != chunk.states or (element_counts(columns["values"]) != width).any():
        raise Malformed(f"{where}.array has the shape {list(shape)}, which its states and values do not")
    if columns["state"].count or columns["form"].count:
        raise Malformed(f"{where} is an array, so it may have no state or form")


def _check_size(size_bytes: int) -> None:
    if size_bytes > limits.QTABLE_BYTES:
        raise ValueError(f"it has {size_bytes:,} bytes, which passes the limit of 2 GiB a Q-table")


def _is_rounded(number: Any) -> bool:
    return isinstance(number, (int, np.integer)) and abs(int(number)) > 2**53


def _exact_rows(columns: Mapping[str, Column]) -> list[tuple[int, Any]]:
    exact = columns["exact"]
    return [(row, value) for row, value in enumerate(unpack.values(exact)) if value] if exact.count else []


def _number_array(value: Any, what: str) -> Array:
    array = as_array(value)
    if array is None or array.dtype.name not in NUMBER_DTYPES:
        found = type(value).__name__ if array is None else f"an array of {array.dtype}"
        raise ValueError(f"{what}, not {found}")
    return array.astype(array.dtype.name, copy=False)


def _snapshot_array(table: Any) -> Snapshot:
    _check_size(getattr(table, "nbytes", 0))
    array = _number_array(
        np.array(table) if isinstance(table, (list, tuple)) else table, "it must be an array of numbers or a mapping"
    )
    if not 1 <= array.ndim <= 32:
        raise ValueError(f"an array must have 1 to 32 dimensions, not {array.ndim}")
    return Snapshot(array.ravel(), shape=array.shape)


def _snapshot_mapping(table: Mapping[Any, Any]) -> Snapshot:
    keys, rows = list(table), list(table.values())
    kinds = set(map(type, rows))
    if kinds == {np.ndarray} and len({(row.dtype, row.shape) for row in rows}) == 1:
        _check_size(len(rows) * rows[0].nbytes)
        form = _form_and_values(rows[0])[0]
        offsets = np.arange(len(rows) + 1) * rows[0].size
        return Snapshot(np.array(rows, rows[0].dtype.name).ravel(), offsets, keys=keys, forms=[form] * len(rows))
    if kinds <= {dict, defaultdict}:
        flat = list(chain.from_iterable(map(dict.values, rows)))
        forms, lengths = _dict_forms(rows, flat), list(map(len, rows))
    else:
        pairs = list(map(_form_and_values, rows))
        flat = list(chain.from_iterable(values for _, values in pairs))
        forms, lengths = [form for form, _ in pairs], [len(values) for _, values in pairs]
    try:
        values = np.array(flat, np.float64)
    except OverflowError:
        raise ValueError("it has a whole number beyond the range of float64") from None
    originals = flat if (np.abs(values) >= 2**53).any() else None
    return Snapshot(values, bounds(np.array(lengths, np.int64)), keys=keys, forms=forms, originals=originals)


def _dict_forms(rows: Sequence[dict[Any, Any]], flat: Sequence[Any]) -> list[str]:
    """The form of each row, worked out once for each set of actions and types."""
    is_mixed = len(set(map(type, flat))) > 1
    if rows and not is_mixed and all(type(action) is str for action in rows[0]):
        first = list(rows[0])
        if all(map(first.__eq__, map(list, rows))):
            return [_form_and_values(rows[0])[0]] * len(rows)
    # The actions' types count too, since 1, 1.0 and True are equal.
    labels = [(*row, *map(type, row), *map(type, row.values())) for row in rows]
    forms = {label: _form_and_values(row)[0] for label, row in dict(zip(labels, rows, strict=True)).items()}
    return list(map(forms.__getitem__, labels))


def _form_and_values(row: Any) -> tuple[str, list[Any]]:
    form: dict[str, Any]
    if isinstance(row, Mapping):
        values = list(row.values())
        form = {"actions": list(map(codec.id_text, row)), "types": _type_names(values)}
    elif isinstance(row, (list, tuple)):
        values = list(row)
        form = {"list" if isinstance(row, list) else "tuple": _type_names(values)}
    elif type(row) in NUMBER_SCALARS or isinstance(row, (int, float)):
        return _NUMBER_FORMS.get(type(row)) or codec.dumps({"number": _type_name(row)}), [row]
    else:
        array = _number_array(row, "a state must map to a number, an array or a mapping of actions")
        values = array.ravel().tolist()
        form = {"array": array.dtype.name, "shape": list(array.shape)}
    return codec.dumps(form), values


def _type_name(number: Any) -> str:
    if type(number) in NUMBER_SCALARS and not isinstance(number, np.bool_):
        return np.dtype(type(number)).name
    for kind in (bool, int, float):
        if isinstance(number.item() if isinstance(number, np.bool_) else number, kind):
            return kind.__name__
    raise ValueError(f"a Q-value must be a number, not {type(number).__name__}")


def _type_names(values: Sequence[Any]) -> str | list[str]:
    names = list(map(_type_name, values))
    return names if len(set(names)) > 1 else names[0] if names else "float"


_NUMBER_FORMS = {kind: codec.dumps({"number": _type_name(kind(0))}) for kind in (float, int, np.float64, np.float32)}


def _number_type(name: str) -> Any:
    if name in _PYTHON_TYPES:
        return _PYTHON_TYPES[name]
    if name not in NUMBER_DTYPES:
        raise ValueError(f"unknown type {name!r}")
    return np.dtype(name).type


def _caster(types: str | list[str]) -> Callable[[list[Any]], list[Any]]:
    if types == "float":
        return lambda values: values
    if isinstance(types, str):
        kind = _number_type(types)
        return lambda values: list(map(kind, values))
    kinds = list(map(_number_type, types))
    return lambda values: [kind(value) for kind, value in zip(kinds, values, strict=True)]


def _row_maker(form: str) -> Callable[[list[Any]], Any]:
    """What turns a state's flat values into what the state mapped to."""
    described = codec.loads(form)
    if "actions" in described:
        actions, cast = list(map(codec.id_value, described["actions"])), _caster(described["types"])
        return lambda values: dict(zip(actions, cast(values), strict=True))
    if "array" in described:
        kind = _number_type(described["array"])
        return lambda values: np.array(values, kind).reshape(described["shape"])
    if "number" in described:
        kind = _number_type(described["number"])
        return lambda values: kind(_single(*values))
    if "tuple" in described:
        cast = _caster(described["tuple"])
        return lambda values: tuple(cast(values))
    return _caster(described["list"])


def _single(value: Any) -> Any:
    return value
