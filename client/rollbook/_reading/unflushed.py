"""Where a reader finds the batches that are acknowledged and not yet Parquet."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from rollbook._base.errors import warn
from rollbook._log.frames import SegmentReader
from rollbook._log.segments import segments
from rollbook._store.store import RunFolder, Store
from rollbook.v1 import runs_pb2


class Unflushed:
    """Finds the unflushed batches in the journals on this machine's disks."""

    def __init__(self, store: Store, tell: Callable[[str], None] = warn) -> None:
        """`tell` hears of whatever a read has to leave out."""
        self._store = store
        self.tell = tell

    def runs(self) -> set[RunFolder]:
        """Those that have a journal within reach. What it holds is in no record, and no note tells of it."""
        found = set()
        for folder in self._journal_folders():
            with contextlib.suppress(OSError):
                found |= {RunFolder(*name.split(".")[:2]) for name in os.listdir(folder) if name.count(".") == 2}
        return found

    def _journal_folders(self) -> Iterable[Path]:
        return {self._store.journal, self._store.inner_journal or self._store.journal}

    def open(self, record: runs_pb2.WriterRecord, stack: contextlib.ExitStack) -> list[SegmentReader] | None:
        """The writer's segments, oldest first and open until `stack` closes. None if its journal is out of reach."""
        if not self._store.sees_journal(record):
            return None
        readers = []
        for path in segments(self._store.journal_of(record)):
            with contextlib.suppress(FileNotFoundError):
                readers.append(stack.enter_context(SegmentReader(path)))
        return readers

    def whereabouts(self, record: runs_pb2.WriterRecord) -> str:
        """Of a journal that is out of reach."""
        return f"the journal {record.journal}, which is out of reach; verify through its server"

    def missed(self, record: runs_pb2.WriterRecord) -> None:
        """Tell the user that rows are being read without those of this writer's journal."""
        if record.due_at_micros:
            self.tell(
                f"the latest rows of run {record.writer.name or record.writer.run!r} are still in its server's "
                "journal, and are left out; read through that server to have them"
            )
