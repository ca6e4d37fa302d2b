"""A table as a Ray Dataset. The driver decides what is to be read and what is hidden, and the workers read it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rollbook._base.errors import RollbookError
from rollbook._base.extras import require_extra
from rollbook._book.book import Book
from rollbook._columns.layout import Join, holds
from rollbook._reading.folder import FolderSource, SelectedRows
from rollbook._reading.run_tables import scan_request
from rollbook._reading.source import Source
from rollbook._reading.stored_run import StoredRun, without_damaged
from rollbook._reading.unify import conform, recorded_layout
from rollbook._store.arrow import layout_of
from rollbook.v1 import service_pb2

if TYPE_CHECKING:
    import ray.data

_EXPANSION = 5  # a guess at bytes in memory for each in a part, by which Ray sizes its first tasks


@dataclass(frozen=True)
class _WorkerRows:
    """Rows that any worker can read."""

    read: Callable[[], Iterator[pa.Table]]
    stored_bytes: int


def to_ray(
    book: Book,
    table: str,
    *,
    run: str | StoredRun | Iterable[str | StoredRun] | None = None,
    columns: Sequence[str] | None = None,
    superseded: bool = False,
    **filters: Any,
) -> "ray.data.Dataset":
    """The rows that `StoredRun.scan` gives, over many runs, as a lazy Ray Dataset with one schema and no set order.

    Of a folder or a bucket it holds what is stored at this call. Workers read the parts themselves, so each needs
    Rollbook and must reach the store; rows that are still in a journal are read here and now. Of a server, each run is
    one read, made when the Dataset is used.

    Args:
        run: An id, a name or a stored run, or a list of them; by default all the book's runs.
        columns, filters: As for `StoredRun.scan`. Other columns, and row groups that a filter rules out, are not read.

    Raises:
        RollbookError: Ray is not installed, or no one column can hold the values; the message names a filter to add.
    """
    if not isinstance(book, Book):
        raise TypeError(f"book must be what rollbook.open returns, not {type(book).__name__}; pass a run as run=")
    require_extra("to_ray", "ray", "ray", "pandas", "fsspec")
    runs = _runs(book, run)
    request = scan_request([one._tables for one in runs], table, columns, filters, bool(superseded))
    source, shares, unflushed = book._source, list[_WorkerRows](), list[pa.Table]()
    if isinstance(source, FolderSource):
        folder = None if source._store.files.is_remote else source._store.files.url("")
        with source.select(request) as (schema, selections):
            for selection in selections:
                if (part := selection.unit.part) is None:
                    unflushed += _selected(selection, schema, None)
                else:
                    selection = replace(selection, overlay=selection.overlay.detached())
                    shares.append(_WorkerRows(partial(_selected, selection, schema, folder), part.size_bytes))
    else:
        schema = next(source.scan(request)).schema
        for one in runs:
            own = scan_request([one._tables], table, columns, filters, bool(superseded))
            own.as_recorded = True
            shares.append(_WorkerRows(partial(_served, source, own, schema), one._summary.size_bytes))
    return _dataset(table, schema, shares, unflushed)


def _runs(book: Book, wanted: Any) -> list[StoredRun]:
    if wanted is None:
        return without_damaged(book.runs())
    listed = wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    runs = (one if isinstance(one, StoredRun) else book.run(one) for one in listed)
    return list({(run.project, run.id): run for run in runs}.values())


def _selected(selection: SelectedRows, schema: pa.Schema, folder: str | None) -> Iterator[pa.Table]:
    if folder is not None and not os.path.isdir(folder):
        raise RollbookError(f"this Ray node has no {folder}; mount it on every node, or open its server or bucket")
    return (conform(rows, schema) for rows in selection.read(schema.names))


def _served(source: Source, request: service_pb2.ScanRequest, schema: pa.Schema) -> Iterator[pa.Table]:
    targets = {field.name: layout for field in schema if (layout := layout_of(field)) is not None}
    for rows in source.scan(request):
        for name, target in targets.items():
            if rows[name].null_count < len(rows) and not holds(target, recorded_layout(rows.schema, name), Join.FORCE):
                raise RollbookError(f"a live run has recorded a new type of {name} since to_ray; call it again")
        if rows.num_rows:
            yield conform(rows, schema)


def _read(shares: Sequence[_WorkerRows], schema: pa.Schema) -> Iterator[pa.Table]:
    is_empty = True
    for share in shares:
        for rows in share.read():
            is_empty = False
            yield rows
    if is_empty:
        yield schema.empty_table()  # or a Dataset with no rows would forget its columns


def _groups(shares: Sequence[_WorkerRows], most: int) -> list[list[_WorkerRows]]:
    """At most that many, of neighbours, and of about equal size."""
    sizes = np.array([share.stored_bytes + 1 for share in shares], float)
    numbers = ((np.cumsum(sizes) - sizes / 2) * most / sizes.sum()).astype(int).tolist()
    groups: dict[int, list[_WorkerRows]] = {}
    for index, share in enumerate(shares):
        groups.setdefault(index if len(shares) <= most else numbers[index], []).append(share)
    return list(groups.values())


def _dataset(table: str, schema: pa.Schema, shares: list[_WorkerRows], unflushed: list[pa.Table]) -> "ray.data.Dataset":
    import ray.data
    from ray.data.block import BlockMetadata

    def size_bytes(group: Sequence[_WorkerRows]) -> int:
        return _EXPANSION * sum(share.stored_bytes for share in group)

    class Parts(ray.data.Datasource):  # type: ignore[misc]
        def get_name(self) -> str:
            return f"Rollbook{table.title()}"

        def estimate_inmemory_data_size(self) -> int:
            return size_bytes(shares)

        def get_read_tasks(self, parallelism: int, per_task_row_limit: int | None = None, **_: Any) -> list[Any]:
            return [
                ray.data.ReadTask(
                    partial(_read, group, schema),
                    BlockMetadata(num_rows=None, size_bytes=size_bytes(group), exec_stats=None),
                    schema=schema,
                    per_task_row_limit=per_task_row_limit,
                )
                for group in _groups(shares, parallelism)
            ]

    if not shares:
        return ray.data.from_arrow(unflushed or schema.empty_table())
    parts = ray.data.read_datasource(Parts())
    return parts.union(ray.data.from_arrow(unflushed)) if unflushed else parts
