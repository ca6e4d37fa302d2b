"""Which versions of Q-tables a writer has, from its record where that tells, so that no table is read to list them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rollbook._reading.filters import Condition, RowTest, matching
from rollbook._reading.writers import StoredRows
from rollbook._store.part_rows import QTABLE_HEADER
from rollbook._store.schemas import stored_schema
from rollbook.v1 import runs_pb2

_KNOWN = {"writer", "index", *QTABLE_HEADER}  # of a version's first row


def shares_in(unit: StoredRows) -> Sequence[runs_pb2.QTableShare]:
    """Raises `Damaged` only where the record does not list them."""
    if unit.qtables:
        return unit.qtables
    shares = []
    for rows in unit.read([*QTABLE_HEADER, "index"], ()):
        columns = {name: rows[name] for name in QTABLE_HEADER} | {
            "saved_at": rows["saved_at"].cast(pa.int64()),
            "has_first": pc.equal(rows["index"], 0).fill_null(True),
        }
        groups = pa.table(columns).group_by(QTABLE_HEADER, use_threads=False)
        found = groups.aggregate([([], "count_all"), ("has_first", "any")])
        names = {"count_all": "rows", "has_first_any": "has_first"}
        shares += [runs_pb2.QTableShare(**row) for row in found.rename_columns(names).to_pylist()]
    return shares


def partial_versions(shares: Iterable[runs_pb2.QTableShare]) -> list[tuple[str, int]]:
    """The agent and the number of each version that lacks some of its rows."""
    counts = Counter[tuple[str, int, int]]()
    for share in shares:
        counts[share.agent, share.version, share.states] += share.rows
    return [(agent, version) for (agent, version, states), count in counts.items() if count != max(states, 1)]


def only_lists(columns: Iterable[str], conditions: Sequence[Condition]) -> bool:
    """Whether a scan of `qtables` wants only the first row of each version, and of that only what a share has."""
    firsts = (test.any_of for test in conditions if test.column == "index" and test.any_of is not None)
    return _KNOWN.issuperset([*columns, *(test.column for test in conditions)]) and any(
        set(values.to_pylist()) <= {0, None} for values in firsts
    )


def first_rows(writer: str, shares: Iterable[runs_pb2.QTableShare]) -> StoredRows:
    """The first row of each version, for a scan that `only_lists`."""
    schema = pa.schema(field for field in stored_schema("qtables") if field.name in _KNOWN)
    rows = [
        {name: getattr(share, name) for name in QTABLE_HEADER}
        | {"writer": writer, "index": 0 if share.states else None}
        for share in shares
        if share.has_first
    ]

    def read(columns: Sequence[str], conditions: Sequence[RowTest]) -> Iterator[pa.Table]:
        yield matching(pa.Table.from_pylist(rows, schema), conditions, columns)

    return StoredRows(lambda: schema, read)
