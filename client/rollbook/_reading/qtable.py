"""A stored version of a Q-table."""

import datetime
from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._errors import RollbookError
from rollbook._formats import codec, qtable
from rollbook._formats.arrow import from_arrow, to_numpy
from rollbook._formats.column import Column
from rollbook._formats.layout import CODED, Kind, Layout
from rollbook._reading.run_tables import RunTables

_LAYOUTS = dict.fromkeys(qtable.CHECKED_COLUMNS, CODED) | {"values": Layout(Kind.ARRAY, "float64", (-1,))}
_PUBLIC_COLUMNS = ["agent", "version", "step", "saved_at", "index", "state", "actions", "values"]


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
        self.saved_at: datetime.datetime = first_row["saved_at"]
        self._tables = tables
        self._key = {"writer": first_row["writer"], "agent": [self.agent], "version": first_row["version"]}
        self._table: Any = None

    def __repr__(self) -> str:
        return f"<rollbook.QTable of {self.agent!r}, version {self.version}, at step {self.step}>"

    @property
    def table(self) -> Any:
        """The array or the mapping as it was saved, key order included. It is yours to write to.

        Raises:
            RollbookError: Its checksum does not hold.
        """
        if self._table is None:
            rows, chunks = self._checked([])
            form = rows["form"][0].as_py()
            self._table = qtable.restore_array(form, chunks) if _is_array(rows) else qtable.restore_mapping(chunks)
        return self._table

    def to_arrow(self) -> pa.Table:
        """Its rows of the `qtables` table, one for each state."""
        rows = self._checked(_PUBLIC_COLUMNS)[0]
        rows = rows.filter(rows["index"].is_valid()).select(_PUBLIC_COLUMNS)
        return rows.set_column(1, "version", pa.array(np.full(rows.num_rows, self.version)))

    def _checked(self, more: list[str]) -> tuple[pa.Table, list[dict[str, Column]]]:
        needed = dict.fromkeys([*qtable.CHECKED_COLUMNS, "index", "states", "chunk", "checksum", *more])
        pieces = [piece for piece in self._tables.scan("qtables", list(needed), self._key) if piece.num_rows]
        if not pieces:
            raise RollbookError(f"{self!r} is no longer in the store, or has been superseded; list the versions again")
        rows = pa.concat_tables(sorted(pieces, key=lambda piece: piece["chunk"][0].as_py()))
        if not rows["states"][0].as_py():
            return rows, []
        starts = np.flatnonzero(np.diff(to_numpy(rows["chunk"]), prepend=-1)).tolist()
        names = ("values", "exact") if _is_array(rows) else qtable.CHECKED_COLUMNS
        chunks = []
        for start, stop in zip(starts, [*starts[1:], rows.num_rows], strict=True):
            part = rows[start:stop]
            columns = {name: from_arrow(part[name], _LAYOUTS[name]) for name in names}
            if qtable.checksum(columns) != part["checksum"][0].as_py() or part["index"][0].as_py() != start:
                raise RollbookError(f"{self!r} fails its checksum from state {start:,} on; use another version")
            chunks.append(columns)
        return rows, chunks


def list_qtables(tables: RunTables) -> list[QTable]:
    """Every whole version, in order of saving."""
    first_rows = tables.read("qtables", ["writer", "agent", "version", "step", "saved_at"], {"index": [0, None]})
    versions: dict[str, int] = {}
    found = []
    for row in sorted(first_rows.to_pylist(), key=lambda row: row["saved_at"]):
        versions[row["agent"]] = versions.get(row["agent"], -1) + 1
        found.append(QTable(tables, row, versions[row["agent"]]))
    return found


def _is_array(rows: pa.Table) -> bool:
    form = rows["form"][0].as_py()
    return form is not None and "table" in codec.loads(form)
