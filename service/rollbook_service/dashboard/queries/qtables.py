"""A run's Q-tables: their versions, and one version's states beside another's."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, QTable
from rollbook._base.errors import BadQuery, NotFound, RollbookError
from rollbook._columns import codec
from rollbook._columns.column import Array
from rollbook._reading.qtable import state_count, stored_key
from rollbook._store.arrow import to_numpy
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.literals import state_json
from rollbook_service.dashboard.queries.paging import Page

_PAGE_STATES = 50
_MOST_ACTIONS = 64  # that a row shows
_MOST_MAPPED = 10_000  # states
_MOST_STATES = 1_000_000  # comparing two such versions takes most of a gigabyte of the server's memory
_ORDERS = ("state", "value", "change")
_AS_JSON = {",)": "]", "(": "[", ")": "]", "'": '"', "True": "true", "False": "false", "None": "null"}


@dataclass
class _Version:
    rows: pa.Table
    greedy: pa.Array | None  # each state's best action, as id text; None if there are no actions to choose from

    @classmethod
    def read(cls, table: QTable) -> "_Version":
        rows = table.to_arrow().select(["state", "actions", "values"])
        try:
            policy = table.policy()
        except RollbookError:
            return cls(rows, None)
        if not isinstance(policy, dict):
            return cls(rows, pc.binary_join_element_wise("~", pa.array(policy.ravel()).cast(pa.string()), ""))
        actions = list(policy.values())
        if any(isinstance(action, tuple) for action in actions):
            actions = list(map(_flat_action, actions, table.table.values()))
        id_text = lru_cache(maxsize=None, typed=True)(codec.id_text)  # 1 and True are equal, and are different actions
        return cls(rows, pa.array([None if action is None else id_text(action) for action in actions], pa.string()))

    def state(self, index: int) -> dict[str, Any]:
        row = self.rows.slice(index, 1).to_pylist()[0]
        values = row["values"][:_MOST_ACTIONS]
        actions = row["actions"] or map(codec.id_text, range(len(values)))
        greedy = None if self.greedy is None else self.greedy[index].as_py()
        return {"values": list(zip(actions, values, strict=False)), "greedy": greedy, "width": len(row["values"])}


class _Comparison:
    """A version beside another, or beside none. States that only the other has come after its own.

    Attributes:
        names, value: Each state's JSON, and its best value.
        change, turned: Its largest change, or -1 if it has none; and whether its greedy action is another.
        before: Its place in the other version, or -1.
    """

    def __init__(self, table: QTable, other: QTable | None) -> None:
        differences = None if other is None else table.diff(other)  # first, since it takes the most memory
        self.new, self.old = _Version.read(table), None if other is None else _Version.read(other)
        self.names, self.size = self.new.rows["state"].combine_chunks(), self.new.rows.num_rows
        former = self.names[:0] if self.old is None else self.old.rows["state"].combine_chunks()
        self.before = np.arange(self.size)
        if not former.equals(self.names):
            self.names = pa.concat_arrays([self.names, former.filter(pc.invert(pc.is_in(former, self.names)))])
            self.before = _places(self.names, former)
        total = len(self.names)
        self.value = np.append(_best_values(self.new.rows["values"]), np.full(total - self.size, np.nan))
        self.change = np.full(total, -1.0) if differences is None else _changes(differences, self.names)
        self.turned = np.zeros(total, bool)
        if self.old is not None and self.new.greedy is not None and self.old.greedy is not None:
            both = np.flatnonzero(self.before[: self.size] >= 0)
            differs = pc.not_equal(self.new.greedy.take(both), self.old.greedy.take(self.before[both]))
            self.turned[both] = to_numpy(differs.fill_null(False))

    def row(self, index: int) -> dict[str, Any]:
        return {
            "state": _printed(self.names[index : index + 1])[0],
            "after": self.new.state(index) if index < self.size else None,
            "before": self.old.state(self.before[index]) if self.old and self.before[index] >= 0 else None,
        }

    def overview(self) -> dict[str, Any]:
        mapped, greedy = slice(0, min(self.size, _MOST_MAPPED)), self.new.greedy
        values = to_numpy(pc.list_flatten(self.new.rows["values"]))
        finite = values[np.isfinite(values)]
        return {
            "states": self.size,
            "range": [finite.min(), finite.max()] if len(finite) else [0, 0],
            "not_finite": len(values) - len(finite),
            "changed": int((self.change >= 0).sum()),
            "turned": int(self.turned.sum()),
            "has_policy": greedy is not None,
            "map": {
                "state": _printed(self.names[mapped]),
                "value": self.value[mapped],
                "greedy": None if greedy is None else greedy[mapped].to_pylist(),
                "change": self.change[mapped],
                "turned": self.turned[mapped],
            },
        }


# The latest one, since turning a page or typing a state asks for it again. A stored version never changes.
_kept: dict[Hashable, _Comparison] = {}


def versions(book: Book, arguments: Arguments) -> dict[str, Any]:
    run = arguments.run(book)
    agents: dict[str, list[dict[str, Any]]] = {}
    for table in run.qtables():
        saved = {"step": table.step, "saved_at": table.saved_at.timestamp()}
        agents.setdefault(codec.id_text(table.agent), []).append(saved)
    return {"agents": list(agents.items())}


def states(book: Book, arguments: Arguments) -> dict[str, Any]:
    """A page of the states of `version`, a map of them all, and what has changed since the version `against`.

    States are given as Python prints them, and actions as id text.
    """
    agent = arguments.text("agent")
    saved = [table for table in arguments.run(book).qtables() if codec.id_text(table.agent) == agent]
    if not saved:
        raise NotFound(f"that run has no Q-table of the agent {agent!r}; choose another")
    table = _chosen(saved, arguments.whole("version"))
    other = _chosen(saved, arguments.whole("against")) if arguments.has("against") else None
    key = tuple(None if one is None else stored_key(one) for one in (table, other))
    if key not in _kept:
        _kept.clear()
        _kept[key] = _Comparison(table, other)
    compared = _kept[key]
    listed = _listed(compared, arguments)
    page = Page.of(arguments, len(listed), _PAGE_STATES)
    return compared.overview() | page._asdict() | {"page": list(map(compared.row, listed[page.rows].tolist()))}


def _listed(compared: _Comparison, arguments: Arguments) -> Array:
    """The places of the states that `show` and `find` leave, in `order`."""
    shows = {"all": np.ones(len(compared.names), bool), "changed": compared.change >= 0, "policy": compared.turned}
    kept = shows[arguments.choice("show", shows, "all")]
    if wanted := arguments.text("find", "").strip():
        kept = kept & _matching(compared.names, wanted)
    places, order = np.flatnonzero(kept), arguments.choice("order", _ORDERS, "state")
    if order == "state":
        return places
    return places[np.argsort(-(compared.value if order == "value" else compared.change)[places], kind="stable")]


def _matching(names: pa.Array, wanted: str) -> Array:
    """The state that `wanted` is, as Python or as JSON has it, or else all those that it is a part of."""
    for exact in filter(None, (state_json(wanted), wanted)):
        if (is_it := to_numpy(pc.equal(names, exact))).any():
            return is_it
    plain, part = pc.replace_substring(names, " ", ""), wanted.replace(" ", "")
    found = to_numpy(pc.match_substring(plain, part))
    for printed, stored in _AS_JSON.items():
        part = part.replace(printed, stored)
    return np.asarray(found | to_numpy(pc.match_substring(plain, part)))


def _chosen(saved: list[QTable], version: int) -> QTable:
    if version >= len(saved):
        raise NotFound(f"that agent has no Q-table version {version}; choose another")
    if (size := state_count(saved[version])) > _MOST_STATES:
        raise BadQuery(
            f"version {version} has {size:,} states, and the dashboard shows at most {_MOST_STATES:,}; "
            "read it in Python with run.qtable()"
        )
    return saved[version]


def _flat_action(action: Any, row: Any) -> Any:
    """The values of a row with several axes are stored flat, and the page heads them with their places."""
    is_index = isinstance(row, np.ndarray) and isinstance(action, tuple)
    return int(np.ravel_multi_index(action, row.shape)) if is_index else action


def _printed(names: pa.Array) -> list[str]:
    texts = names.to_pylist()
    try:
        return list(map(repr, codec.loads_keys(texts)))
    except ValueError:  # Python refuses to print a whole number of thousands of digits
        return list(texts)


def _places(names: Any, among: Any) -> Array:
    """Where each name lies in `among`, or -1."""
    return to_numpy(pc.index_in(names, among).fill_null(-1)).astype(np.int64)


def _best_values(values: pa.ChunkedArray) -> Array:
    lengths = to_numpy(pc.list_value_length(values)).astype(np.int64)
    best = np.full(len(lengths), np.nan)
    if (filled := lengths > 0).any():
        best[filled] = np.fmax.reduceat(to_numpy(pc.list_flatten(values)), (np.cumsum(lengths) - lengths)[filled])
    return best


def _changes(differences: pa.Table, names: pa.Array) -> Array:
    """Each state's largest change, or -1 if it has none. A value that came, went or became NaN changed infinitely."""
    before, after = (to_numpy(differences[side].fill_null(np.nan)) for side in ("before", "after"))
    with np.errstate(all="ignore"):
        sizes = np.abs(after - before)
    changed = differences["state"].combine_chunks().dictionary_encode()
    largest = np.full(len(changed.dictionary) + 1, -1.0)  # the last is for the states that are not among them
    np.maximum.at(largest, to_numpy(changed.indices), np.where(np.isnan(sizes), np.inf, sizes))
    return largest[_places(names, changed.dictionary)]
