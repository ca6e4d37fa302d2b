"""One table as one Parquet file, in the types that the reader gives."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook._base.limits import MIB
from rollbook_service.cli.export.job import Job, Plan, drafts
from rollbook_service.cli.export.selection import Advance
from rollbook_service.cli.output import counted

_GROUP_BYTES = 32 * MIB
_MOST_PIECES = 2048  # each costs some kilobytes, however few its rows


def plan(job: Job) -> Plan:
    def write(advance: Advance) -> str:
        with drafts([job.out]) as (draft,):
            count = write_parquet(draft, job.selection.rows(job.table, advance))
        return f"{counted(count, 'row')} of {job.table}"

    return Plan([job.out], write)


def write_parquet(path: Path, pieces: Iterator[pa.Table]) -> int:
    """Write one or more pieces of one schema, gathering small ones into row groups. Returns the number of rows."""
    group = [next(pieces)]
    size, count = group[0].nbytes, len(group[0])
    with (
        pa.OSFile(bytes(path), "w") as file,
        pq.ParquetWriter(file, group[0].schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for piece in pieces:
            if size >= _GROUP_BYTES or len(group) >= _MOST_PIECES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
            group.append(piece)
            size, count = size + piece.nbytes, count + len(piece)
        writer.write_table(pa.concat_tables(group))
    return count
