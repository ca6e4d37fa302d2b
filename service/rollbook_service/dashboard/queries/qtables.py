"""A run's Q-tables: their versions, and one version's states beside another's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, QTable
from rollbook._errors import NotFound, RollbookError
from rollbook._formats import codec
from rollbook._formats.arrow import to_numpy
from rollbook._formats.column import Array
from rollbook_service.dashboard.queries.arguments import Arguments

_PAGE_STATES = 50
_MOST_ACTIONS = 64  # that a row shows
_MOST_MAPPED = 10_000  # states
_SHOWS = ("all", "changed", "policy")
_ORDERS = ("state", "value", "change")


@dataclass
class _Version:
    rows: pa.Table
    greedy: Array | None  # each state's best action, as text; None if there are no actions to choose from

    @classmethod
    def read(cls, table: QTable) -> "_Version":
        rows = table.to_arrow()
        try:
            policy = table.policy()
        except RollbookError:
            return cls(rows, None)
        if not isinstance(policy, dict):
            return cls(rows, policy.ravel().astype(str))
        actions = list(policy.values())
        if any(isinstance(action, tuple) for action in actions):
            actions = list(map(_flat_action, actions, table.table.values()))
        labels = {action: None if action is None else _label(codec.id_text(action)) for action in set(actions)}
        return cls(rows, np.array([labels[action] for action in actions], object))

    def state(self, index: int) -> dict[str, Any]:
        row = self.rows.select(["actions", "values"]).slice(index, 1).to_pylist()[0]
        values = row["values"][:_MOST_ACTIONS]
        actions = [_label(name) for name in row["actions"] or map(str, range(len(values)))]
        greedy = None if self.greedy is None else self.greedy[index]
        return {"values": list(zip(actions, values, strict=False)), "greedy": greedy, "width": len(row["values"])}


def versions(book: Book, arguments: Arguments) -> dict[str, Any]:
    run = arguments.run(book)
    agents: dict[str, list[dict[str, Any]]] = {}
    for table in run.qtables():
        saved = {"step": table.step, "saved_at": table.saved_at.timestamp()}
        agents.setdefault(codec.id_text(table.agent), []).append(saved)
    return {"agents": list(agents.items())}


def states(book: Book, arguments: Arguments) -> dict[str, Any]:
    """A page of the states of `version`, a map of them all, and what has changed since the version `against`.

    States that only `against` has come after the others.
    """
    agent = arguments.text("agent")
    saved = [table for table in arguments.run(book).qtables() if codec.id_text(table.agent) == agent]
    table = _chosen(saved, arguments.whole("version"))
    other = _chosen(saved, arguments.whole("against")) if arguments.has("against") else None
    new, old = _Version.read(table), None if other is None else _Version.read(other)
    names, size = new.rows["state"].combine_chunks(), new.rows.num_rows
    if old is not None:
        former = old.rows["state"].combine_chunks()
        names = pa.concat_arrays([names, former.filter(pc.invert(pc.is_in(former, names)))])
    value = np.append(_best_values(new.rows["values"]), np.full(len(names) - size, np.nan))
    change, turned, before = np.full(len(names), -1.0), np.zeros(len(names), bool), np.full(len(names), -1)
    if old is not None and other is not None:
        before = _places(names, former)
        change = _changes(table.diff(other), names)
        if new.greedy is not None and old.greedy is not None:
            both = np.flatnonzero(before[:size] >= 0)
            turned[both] = new.greedy[both] != old.greedy[before[both]]

    kept = {"all": np.ones(len(names), bool), "changed": change >= 0, "policy": turned}[
        arguments.choice("show", _SHOWS, "all")
    ]
    if wanted := arguments.text("find", "").replace(" ", ""):
        plain = pc.replace_substring(names, " ", "")
        exact = to_numpy(pc.equal(plain, wanted))
        kept = kept & (exact if exact.any() else to_numpy(pc.match_substring(plain, wanted)))
    chosen = np.flatnonzero(kept)
    if (order := arguments.choice("order", _ORDERS, "state")) != "state":
        chosen = chosen[np.argsort(-(value if order == "value" else change)[chosen], kind="stable")]
    offset = min(arguments.whole("offset", 0), max(len(chosen) - 1, 0)) // _PAGE_STATES * _PAGE_STATES
    page = [
        {
            "state": names[index].as_py(),
            "after": new.state(index) if index < size else None,
            "before": old.state(before[index]) if old is not None and before[index] >= 0 else None,
        }
        for index in chosen[offset : offset + _PAGE_STATES].tolist()
    ]
    mapped = slice(0, min(size, _MOST_MAPPED))
    flat = to_numpy(pc.list_flatten(new.rows["values"]))
    finite = flat[np.isfinite(flat)]
    return {
        "states": size,
        "range": [finite.min(), finite.max()] if len(finite) else [0, 0],
        "not_finite": len(flat) - len(finite),
        "changed": int((change >= 0).sum()),
        "turned": int(turned.sum()),
        "has_policy": new.greedy is not None,
        "matches": len(chosen),
        "offset": offset,
        "page_size": _PAGE_STATES,
        "page": page,
        "map": {
            "state": names[mapped].to_pylist(),
            "value": value[mapped],
            "greedy": None if new.greedy is None else new.greedy[mapped],
            "change": change[mapped],
            "turned": turned[mapped],
        },
    }


def _chosen(saved: list[QTable], version: int) -> QTable:
    if version >= len(saved):
        raise NotFound(f"that agent has no Q-table version {version}; choose another")
    return saved[version]


def _flat_action(action: Any, row: Any) -> Any:
    """The values of a row with several axes are stored flat, and the page heads them with their places."""
    is_index = isinstance(row, np.ndarray) and isinstance(action, tuple)
    return int(np.ravel_multi_index(action, row.shape)) if is_index else action


def _label(id_text: str) -> str:
    return id_text.removeprefix("~")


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
    largest = np.full(len(names), -1.0)
    np.maximum.at(largest, _places(differences["state"], names), np.where(np.isnan(sizes), np.inf, sizes))
    return largest
