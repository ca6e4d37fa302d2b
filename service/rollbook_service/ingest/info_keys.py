"""Bounds the info keys of a writer's batches taken together. Each key is a column, and costs a flush some 8 KiB."""

from collections.abc import Iterator, Sequence
from itertools import product

from rollbook._base import limits
from rollbook._columns.layout import Layout
from rollbook._protocol.batches import DecodedMessage
from rollbook._protocol.tables import INFO_COLUMNS
from rollbook._protocol.wire import Malformed

_BATCH_COLUMNS = 4 * limits.NESTED_COLUMNS
_REMEMBERED_KEYS = 16 * limits.INFO_KEYS


class InfoKeys:
    """One for each open journal. It starts empty, so it bounds what a flush meets and not a stream's whole past."""

    def __init__(self) -> None:
        self._by_stream: dict[tuple[str, str], frozenset[str]] = {}  # by stream and column
        self._remembered = 0
        self._columns: set[int] = set()  # hashes of paths, since the segment was last ended on their account

    def admit(self, batch: Sequence[DecodedMessage]) -> bool:
        """Note a batch's keys. True if its segment is as wide as one flush should be, and must end after it.

        Raises:
            Malformed: The batch passes a limit, and nothing of it is noted.
        """
        by_stream: dict[tuple[str, str], frozenset[str]] = {}
        columns: set[int] = set()
        for rows, name in product(batch, INFO_COLUMNS):
            if name in rows.columns and (layout := rows.columns[name].layout).keys:
                stream = rows.message.stream
                known = by_stream.get((stream, name), self._by_stream.get((stream, name), frozenset()))
                keys = known.union(layout.keys)
                if len(keys) > limits.INFO_KEYS:
                    raise Malformed(
                        f"stream {stream!r} would have {len(keys):,} {name} keys; the limit is {limits.INFO_KEYS:,}"
                    )
                by_stream[stream, name] = keys
                columns.update(_paths(layout, hash(name)))
                if len(columns) > _BATCH_COLUMNS:
                    raise Malformed(f"the batch passes the limit of {_BATCH_COLUMNS:,} info keys, nested ones included")
        if not by_stream:
            return False
        if self._remembered > _REMEMBERED_KEYS:
            self._by_stream, self._remembered = {}, 0
        self._remembered += sum(len(keys) - len(self._by_stream.get(name, ())) for name, keys in by_stream.items())
        self._by_stream |= by_stream
        self._columns |= columns
        if is_wide := len(self._columns) > limits.NESTED_COLUMNS:
            self._columns = set()
        return is_wide


def _paths(layout: Layout, parent: int) -> Iterator[int]:
    for key, field in zip(layout.keys, layout.fields, strict=True):
        yield (path := hash((parent, key)))
        yield from _paths(field, path)
