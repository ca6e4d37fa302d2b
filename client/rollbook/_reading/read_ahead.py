"""Hides a bucket's latency from a scan over many small parts, by fetching the next ones while one is decoded."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from rollbook._base.limits import MIB
from rollbook._reading.filters import Condition
from rollbook._reading.parts import may_match
from rollbook._reading.writers import StoredWriter
from rollbook._store.prefetch import Prefetch
from rollbook._store.store import Store

_SMALL_BYTES = MIB // 2  # of a larger part, only the columns and row groups that are asked for are fetched


class ReadAhead:
    """The `PartFiles` of one scan, for one thread at a time."""

    def __init__(self, store: Store, table: str, conditions: Sequence[Condition]) -> None:
        self.is_remote = store.files.is_remote
        self._store = store
        self._table = table
        self._conditions = conditions
        self._keys: list[str] = []
        self._places: dict[str, int] = {}
        self._prefetch = Prefetch(store.files.read, self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._store.files,)  # another process reads other parts

    def expect(self, writer: StoredWriter) -> None:
        """Say whose parts come next."""
        for part in writer.parts if self.is_remote else ():
            if part.table == self._table and part.size_bytes <= _SMALL_BYTES and may_match(part, self._conditions):
                self._keys.append(self._store.part_key(writer.record.writer, part))
                self._places[self._keys[-1]] = len(self._keys) - 1

    def url(self, key: str) -> str:
        return self._store.files.url(key)

    def open(self, key: str) -> contextlib.AbstractContextManager[pa.NativeFile]:
        if (place := self._places.get(key)) is None:
            return self._store.files.open(key)
        return contextlib.closing(pa.BufferReader(self._prefetch.result(place)))

    def close(self) -> None:
        """From now on a part is fetched when it is opened."""
        self._places = {}
        self._prefetch.close()
