"""The tables of one run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rollbook._base.errors import BadQuery
from rollbook._protocol.tables import SPECS
from rollbook._reading.filters import check_columns, to_messages
from rollbook._reading.ordering import in_order
from rollbook._reading.source import Source
from rollbook.v1 import service_pb2


@dataclass(frozen=True)
class RunTables:
    source: Source
    project: str
    id: str
    superseded: bool = False

    def scan(
        self, table: str, columns: Sequence[str] | None, filters: Mapping[str, Any], as_recorded: bool = False
    ) -> Iterator[pa.Table]:
        """As `Source.scan`."""
        request = scan_request([self], table, columns, filters, self.superseded)
        request.as_recorded = as_recorded
        return self.source.scan(request)

    def read(self, table: str, columns: Sequence[str] | None, filters: Mapping[str, Any]) -> pa.Table:
        """The whole of a table, in its documented order."""
        check_columns(table, ())
        listed = columns is not None and not isinstance(columns, str) and len(columns)
        wanted = list(dict.fromkeys((*columns, *SPECS[table].order))) if columns is not None and listed else columns
        rows = pa.concat_tables(self.scan(table, wanted, filters))
        by_stream = rows.num_rows > 1 and SPECS[table].order[0] == "stream"
        rows = in_order(rows, table, self.read("streams", ["stream"], {})["stream"].to_pylist() if by_stream else [])
        return rows if columns is None else rows.select(list(columns))


def scan_request(
    runs: Iterable[RunTables],
    table: str,
    columns: Sequence[str] | None,
    filters: Mapping[str, Any],
    superseded: bool = False,
) -> service_pb2.ScanRequest:
    """Raises `BadQuery` for a table, a column or a filter that there cannot be."""
    if isinstance(columns, str) or (columns is not None and not len(columns)):
        raise BadQuery(f"columns must be a list of one or more names, not {columns!r}")
    check_columns(table, [*(columns or ()), *filters])
    return service_pb2.ScanRequest(
        runs=[service_pb2.RunKey(project=run.project, id=run.id) for run in runs],
        table=table,
        columns=columns,
        filters=to_messages(filters),
        superseded=superseded,
    )
