"""Keeps a writer's record short, by moving its older parts and losses to pages, which are written once."""

from collections import Counter
from collections.abc import Collection, Iterable

from rollbook.v1 import runs_pb2

_PAGE_ENTRIES = 64


def take_page(record: runs_pb2.WriterRecord) -> runs_pb2.WriterRecord | None:
    """If `record` lists enough for a page, take that out of it. Store the page before the record."""
    # A loss beyond `flushed` is only suspected, and may yet be withdrawn.
    certain = sum(loss.first <= record.flushed for loss in record.losses)
    if certain + sum(1 + len(part.qtables) for part in record.parts) < _PAGE_ENTRIES:
        return None
    pages = record.pages
    for part in record.parts:
        pages.rows[part.table] += part.rows
        pages.size_bytes[part.table] += part.size_bytes
    for loss in record.losses[:certain]:
        pages.lost[loss.reason] += loss.last - loss.first + 1
    record.has_placeholder |= certain > 0  # what those batches declared is no longer at hand
    pages.count += 1
    page = runs_pb2.WriterRecord(parts=record.parts, losses=record.losses[:certain])
    del record.parts[:], record.losses[:certain]
    return page


def with_pages(
    record: runs_pb2.WriterRecord, pages: Iterable[tuple[int, runs_pb2.WriterRecord]]
) -> runs_pb2.WriterRecord:
    """A copy of `record` that lists all its parts and losses itself, given its pages in order."""
    whole, deleted_through = runs_pb2.WriterRecord(), dict(record.pages.deleted_through)
    for number, page in pages:
        whole.parts.extend(part for part in page.parts if number > deleted_through.get(part.table, 0))
        whole.losses.extend(page.losses)
    whole.MergeFrom(record)
    whole.ClearField("pages")
    return whole


def unlist(record: runs_pb2.WriterRecord, tables: Collection[str]) -> None:
    """Take all parts of those tables out of `record` and its pages."""
    kept = [part for part in record.parts if part.table not in tables]
    del record.parts[:]
    record.parts.extend(kept)
    for table in set(tables).intersection(record.pages.rows):
        del record.pages.rows[table], record.pages.size_bytes[table]
        record.pages.deleted_through[table] = record.pages.count


def flushed_rows(record: runs_pb2.WriterRecord, table: str) -> int:
    return record.pages.rows.get(table, 0) + sum(part.rows for part in record.parts if part.table == table)


def flushed_bytes(record: runs_pb2.WriterRecord) -> int:
    return sum(record.pages.size_bytes.values()) + sum(part.size_bytes for part in record.parts)


def lost_batches(record: runs_pb2.WriterRecord) -> Counter[str]:
    """By reason."""
    lost = Counter(dict(record.pages.lost))
    for loss in record.losses:
        lost[loss.reason] += loss.last - loss.first + 1
    return lost
