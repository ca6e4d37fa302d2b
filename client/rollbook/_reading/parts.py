"""Reads one part, and as little of it as the filters allow."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook._base.errors import Damaged, RollbookError
from rollbook._protocol.tables import SPECS
from rollbook._reading.filters import Condition, RowTest, matching, with_tested
from rollbook._store.arrow import as_read, to_numpy
from rollbook._store.files import StoreUnavailable
from rollbook._store.part_ranges import listed_ranges
from rollbook._store.schemas import stored_schema
from rollbook._store.store import folder_of
from rollbook.v1 import runs_pb2

# Spelling these out for every row is over half the cost of a row group, of which an episode wants a few rows.
_LABELS = ("run", "writer", "stream", "phase", "agent")


class PartFiles(Protocol):
    """As much of `Files` as reading a part takes."""

    is_remote: bool

    def url(self, key: str) -> str: ...

    def open(self, key: str) -> contextlib.AbstractContextManager[pa.NativeFile]: ...


def may_match(part: runs_pb2.Part, conditions: Sequence[RowTest]) -> bool:
    """As far as its writer's record tells."""
    if ranges := listed_ranges(part):
        return all(test.meets(*ranges[test.column]) for test in _on(conditions, *ranges))
    tests = _on(conditions, "agent", "version")
    return not part.qtables or any(
        all(test.meets(value := getattr(share, test.column), value) for test in tests) for share in part.qtables
    )


def _on(conditions: Sequence[RowTest], *columns: str) -> list[Condition]:
    return [test for test in conditions if isinstance(test, Condition) and test.column in columns]


@contextlib.contextmanager
def _opened(files: PartFiles, key: str, part: runs_pb2.Part, encoded: Sequence[str] = ()) -> Iterator[pq.ParquetFile]:
    """Text columns among `encoded` are read as dictionaries."""
    path = files.url(key)
    try:
        with (
            files.open(key) as data,
            pq.ParquetFile(
                data, read_dictionary=encoded, page_checksum_verification=True, pre_buffer=files.is_remote
            ) as file,
        ):
            if file.metadata.num_rows != part.rows:
                raise ValueError(f"it has {file.metadata.num_rows:,} rows, and its writer's record says {part.rows:,}")
            yield file
    except FileNotFoundError:
        raise Damaged(f"{path} is missing, though its writer's record lists it; restore it from a copy") from None
    except (MemoryError, StoreUnavailable):
        raise
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        cause = " ".join(str(error).split())
        if getattr(error, "errno", None):  # the system refused, and the file may be sound
            raise RollbookError(f"{path} cannot be read: {cause}") from None
        raise Damaged(f"{path} is damaged ({cause}); restore it from a copy") from None


def part_schema(files: PartFiles, key: str, part: runs_pb2.Part, by_folder: dict[str, pa.Schema]) -> pa.Schema:
    if (folder := folder_of(key)) not in by_folder:
        with _opened(files, key, part) as file:
            by_folder[folder] = file.schema_arrow
    return by_folder[folder]


def read_part(
    files: PartFiles, key: str, part: runs_pb2.Part, columns: Sequence[str], conditions: Sequence[RowTest]
) -> Iterator[pa.Table]:
    """Those columns, of the rows that pass the conditions."""
    if not may_match(part, conditions):
        return
    encoded = [name for name in with_tested((), conditions) if name not in columns]
    encoded += [name for name in _LABELS if name in columns] if _on(conditions, "episode") else []
    added = [name for name in with_tested(columns, conditions) if name in SPECS[part.table].added]
    encoded = [name for name in encoded if name not in added]  # pyarrow would fail on one that the part lacks
    with _opened(files, key, part, encoded) as file:
        leaves = (
            {file.schema.column(index).path: index for index in range(file.metadata.num_columns)} if conditions else {}
        )
        absent = [name for name in added if name not in file.schema_arrow.names]
        for number in range(file.num_row_groups):
            statistics = partial(_statistics, file.metadata.row_group(number), leaves)
            verdicts = [test.verdict(statistics) for test in conditions]
            if False in verdicts:
                continue
            in_doubt = [test for test, verdict in zip(conditions, verdicts, strict=True) if verdict is None]
            wanted = [name for name in with_tested(columns, in_doubt) if name not in absent] or ["run"]
            # From a bucket, a second request costs more than the rows that it would save.
            if not files.is_remote and (by_episode := _on(in_doubt, "episode")):
                pieces = _around_episodes(file, number, wanted, by_episode[0])
            else:
                pieces = iter([file.read_row_group(number, wanted)])
            for rows in pieces:
                for name in absent:
                    field = stored_schema(part.table).field(name)
                    rows = rows.append_column(field, pa.nulls(rows.num_rows, field.type))
                yield as_read(_spelled_out(matching(rows, in_doubt, columns)))


def _statistics(group: pq.RowGroupMetaData, leaves: dict[str, int], column: str) -> Any:
    return group.column(leaves[column]).statistics if column in leaves else None


def _around_episodes(file: pq.ParquetFile, group: int, columns: list[str], test: Condition) -> Iterator[pa.Table]:
    """A row group up to the last row that passes `test`. Often there is none, as lanes' episodes overlap in time."""
    passing = np.flatnonzero(to_numpy(test.mask(file.read_row_group(group, ["episode"], use_threads=False))))
    missing = int(passing[-1]) + 1 if len(passing) else 0
    for batch in file.iter_batches(missing, [group], columns) if missing else ():
        yield pa.Table.from_batches([batch])
        if (missing := missing - len(batch)) <= 0:
            return


def _spelled_out(rows: pa.Table) -> pa.Table:
    for at, field in enumerate(rows.schema):
        if pa.types.is_dictionary(field.type):
            rows = rows.set_column(at, field.with_type(pa.string()), rows.column(at).cast(pa.string()))
    return rows
