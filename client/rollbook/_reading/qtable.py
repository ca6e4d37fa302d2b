"""A stored version of a Q-table."""

import datetime
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import BadQuery, Damaged, RollbookError
from rollbook._base.limits import MIB
from rollbook._columns import codec
from rollbook._columns.column import Column
from rollbook._columns.layout import CODED, Kind, Layout
from rollbook._protocol import qtable
from rollbook._reading.qtable_diff import differences
from rollbook._reading.run_tables import RunTables
from rollbook._store.arrow import from_arrow, to_numpy

_EPOCH = datetime.datetime.fromtimestamp(0, datetime.timezone.utc)
_LAYOUTS = dict.fromkeys(qtable.CHECKED_COLUMNS, CODED) | {"values": Layout(Kind.ARRAY, "float64", (-1,))}
_PUBLIC_COLUMNS = ["agent", "version", "step", "saved_at", "index", "state", "actions", "values"]
_KEPT_BYTES = 16 * MIB  # a smaller table is read only once


class QTable:
    """One version of one agent's Q-table. Its states are read when they are first asked for.

    Attributes:
        agent: The id that it was saved under.
        version: Its place among that agent's versions, in order of saving.
        step: The clock when it was saved.
        saved_at: And the time.
    """

    def __init__(self, tables: RunTables, first_row: dict[str, Any], version: int) -> None:
        self.agent: Hashable = codec.id_value(first_row["agent"])
        self.version = version
        self.step: int = first_row["step"]
        self.saved_at = _EPOCH + datetime.timedelta(microseconds=first_row["saved_at"])
        self._tables = tables
        self._key = {name: first_row[name] for name in ("writer", "agent", "version")}
        self._states: int = first_row["states"]
        self._kept: list[dict[str, Column]] | None = None

    def __repr__(self) -> str:
        return f"<rollbook.QTable of {self.agent!r}, version {self.version}, at step {self.step}>"

    @property
    def table(self) -> Any:
        """The array or the mapping as it was saved, key order included. Each use makes a new copy, yours to write to.

        Raises:
            RollbookError: It is damaged. The other versions can still be read.
        """
        if (chunks := self._kept) is None:
            rows, chunks = self._checked([])
            self._kept = chunks if rows.nbytes <= _KEPT_BYTES else None
        if self._array_form is not None:
            return qtable.restore_array(self._array_form, chunks)
        table = qtable.restore_mapping(chunks)
        if len(table) < self._states:
            raise RollbookError(
                f"{self!r} has states that are stored alike, as an Enum and its name are, so no mapping can hold them "
                "all; to_arrow() has each one's row"
            )
        return table

    def to_arrow(self) -> pa.Table:
        """Its rows of the `qtables` table, one for each state."""
        rows = self._rows(_PUBLIC_COLUMNS)
        return rows.set_column(1, "version", pa.array(np.full(rows.num_rows, self.version)))

    def policy(self) -> Any:
        """The best action by state: the first on a tie, and a NaN only if there is nothing else.

        An array gives an array of indexes along its last axis. A mapping gives a dict from state to the action's
        name or index (a tuple, in an array of several axes), or to None if the state has no actions.

        Raises:
            RollbookError: It has one number for each state, and so no actions to choose from.
        """
        table = self.table
        if isinstance(table, dict) and not any(isinstance(row, (int, float, np.generic)) for row in table.values()):
            return {state: _best_action(row) for state, row in table.items()}
        if isinstance(table, dict) or table.ndim == 1 or not table.shape[-1]:
            raise BadQuery(f"{self!r} has no value for each action, so it has no policy; read its table instead")
        return (table == np.fmax.reduce(table, axis=-1, keepdims=True)).argmax(axis=-1)

    def diff(self, other: "QTable") -> pa.Table:
        """`state`, `action`, `before` (`other`'s value) and `after` (this one's), where they differ.

        `state` is JSON, as in `to_arrow`. `action` is an index, or id text if any actions have names. A value that
        one table lacks is null, and NaN equals NaN. Rows are in this table's order, then those that only `other` has.
        """
        if not isinstance(other, QTable):
            raise TypeError(f"diff takes another QTable, such as run.qtable(version=0), not {type(other).__name__}")
        columns = ["state", "actions", "values", "form", "exact"]
        return differences(other._rows(columns), self._rows(columns))

    @cached_property
    def _array_form(self) -> str | None:
        """None for a mapping."""
        pieces = self._pieces(["agent", "form"], index=[0, None])
        form: str | None = pieces[0]["form"][0].as_py()
        try:
            return form if form is not None and "table" in codec.loads(form) else None
        except (ValueError, TypeError):
            raise Damaged(f"{self!r} is damaged, as its form cannot be read; use another version") from None

    def _pieces(self, columns: list[str], **filters: Any) -> list[pa.Table]:
        pieces = []
        for piece in self._tables.scan("qtables", columns, self._key | filters):
            # A filter takes `~1` both for an id's text and for the string itself.
            is_own = pc.equal(piece["agent"], self._key["agent"])
            if pc.any(is_own).as_py():
                pieces.append(piece if pc.all(is_own).as_py() else piece.filter(is_own))
        if not pieces:
            raise RollbookError(f"{self!r} is no longer in the store, or has been superseded; list the versions again")
        return pieces

    def _rows(self, columns: list[str]) -> pa.Table:
        return self._checked(columns)[0].select(columns)[: self._states]

    def _checked(self, more: list[str]) -> tuple[pa.Table, list[dict[str, Column]]]:
        names = qtable.CHECKED_COLUMNS if self._array_form is None else ("values", "exact")
        pieces = self._pieces(list(dict.fromkeys([*names, "agent", "chunk", "checksum", *more])))
        rows = pa.concat_tables(sorted(pieces, key=lambda piece: piece["chunk"][0].as_py()))
        if not self._states:
            return rows, []
        firsts = to_numpy(rows["chunk"])
        starts = [0, *(np.flatnonzero(firsts[1:] != firsts[:-1]) + 1).tolist()]
        chunks = []
        for start, stop in zip(starts, [*starts[1:], rows.num_rows], strict=True):
            part = rows[start:stop]
            columns = {name: from_arrow(part[name], _LAYOUTS[name]) for name in names}
            if qtable.checksum(columns) != part["checksum"][0].as_py() or firsts[start] != start:
                raise Damaged(f"{self!r} fails its checksum from state {start:,} on; use another version")
            chunks.append(columns)
        return rows, chunks


def stored_key(table: QTable) -> tuple[str, str, int]:
    """Return the writer, the agent's id text and the writer's own version number, which identify the table's rows."""
    return table._key["writer"], table._key["agent"], table._key["version"]


def state_count(table: QTable) -> int:
    """Return the number of states, without reading them."""
    return table._states


def verify_qtable(table: QTable) -> None:
    """Read the table, and raise `RollbookError` if it is gone or fails its checksum."""
    table._checked([])


def list_qtables(tables: RunTables) -> list[QTable]:
    """Every whole version, in order of saving."""
    first = tables.read("qtables", ["saved_at", "writer", "agent", "version", "step", "states"], {"index": [0, None]})
    rows = first.set_column(0, "saved_at", first["saved_at"].cast(pa.int64())).to_pylist()
    # A wall clock may be set back. Within a writer, its own count decides.
    latest: dict[tuple[str, str], int] = {}
    for row in sorted(rows, key=lambda row: row["version"]):
        owner = row["writer"], row["agent"]
        row["order"] = latest[owner] = max(row["saved_at"], latest.get(owner, row["saved_at"]))
    versions: dict[str, int] = {}
    found = []
    for row in sorted(rows, key=lambda row: (row["order"], row["version"])):
        versions[row["agent"]] = versions.get(row["agent"], -1) + 1
        found.append(QTable(tables, row, versions[row["agent"]]))
    return found


def _best_action(row: Any) -> Any:
    values = (
        row.ravel().tolist() if isinstance(row, np.ndarray) else list(row.values() if isinstance(row, dict) else row)
    )
    if not values:
        return None
    best = max((at for at, value in enumerate(values) if value == value), key=values.__getitem__, default=0)
    if isinstance(row, np.ndarray) and row.ndim > 1:
        return tuple(map(int, np.unravel_index(best, row.shape)))
    return list(row)[best] if isinstance(row, dict) else best
