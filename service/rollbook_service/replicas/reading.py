"""Reads that include what the other replicas have not flushed: each read first copies that to its own disk."""

import contextlib
import copy
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from rollbook._base.errors import warn
from rollbook._base.limits import MIB
from rollbook._book.book import Book
from rollbook._catalog.source import StoreSource
from rollbook._log.frames import FrameKind, SegmentReader, framed
from rollbook._log.segments import segments
from rollbook._protocol.tables import SPECS
from rollbook._reading.folder import ScanShare, pieces_of
from rollbook._reading.source import Listing
from rollbook._reading.unflushed import Unflushed
from rollbook._store.store import Store, log_name, path_name
from rollbook._transport.interface import CallFailed
from rollbook.v1 import runs_pb2, service_pb2
from rollbook.v1.replicas_pb2 import Replica
from rollbook.v1.service_pb2 import ReadJournalRequest, ReadJournalResponse, RunKey
from rollbook_service.ownership.membership import SCRATCH
from rollbook_service.ownership.roster import Roster
from rollbook_service.replicas.peers import Peers, Unreachable

_MESSAGE_BYTES = 2 * MIB
_CONSULTED = ("streams", "episodes", "annotations", "clock", "amendments")  # a scan of any table may need these


def journal_responses(store: Store, request: ReadJournalRequest) -> Iterator[ReadJournalResponse]:
    """The answer to another replica."""
    wanted = {tuple(name and path_name(name) for name in (run.project, run.id)) for run in request.runs}

    def is_wanted(name: str) -> bool:
        parts = name.split(".")
        return len(parts) == 3 and not wanted.isdisjoint(itertools.product((parts[0], ""), (parts[1], "")))

    for record in list(store.unwritten.values()):
        if is_wanted(log_name(record.writer)):
            yield ReadJournalResponse(unwritten=record)
    for name in filter(is_wanted, os.listdir(store.journal)):
        with contextlib.ExitStack() as stack:
            for segment in _opened(store.journal / name, stack):
                data = None if request.whole else _abridged(segment, request.tables)
                for start in range(0, len(data) if data else segment.size, _MESSAGE_BYTES):
                    piece = data[start : start + _MESSAGE_BYTES] if data else segment.read(start, _MESSAGE_BYTES)
                    yield ReadJournalResponse(
                        folder=name, segment=segment.path.name, data=piece, size_bytes=segment.size
                    )


def _opened(folder: Path, stack: contextlib.ExitStack) -> list[SegmentReader]:
    readers = []
    for path in segments(folder) if folder.is_dir() else ():
        with contextlib.suppress(FileNotFoundError):  # it has been flushed
            readers.append(stack.enter_context(SegmentReader(path)))
    return readers


def _abridged(segment: SegmentReader, tables: Collection[str]) -> bytes | None:
    """The segment with only those tables' rows. None if it is damaged, which its reader should see."""
    frames = [frame for frame in segment.frames() if frame.kind != FrameKind.HELLO]
    unwanted = [table.batch_field for table in SPECS.values() if table.name not in tables]
    # A run's summary needs the last batch, and the one with the config updates.
    batches = [frame for frame in frames if frame.kind == FrameKind.BATCH]
    newest = segment.payload(batches[-1]) if batches and not tables else None
    config_batch = service_pb2.RecordRequest.FromString(newest or b"").batch.status.config_batch
    kept = []
    for frame in frames:
        is_batch = frame.kind == FrameKind.BATCH
        is_needed = not is_batch or tables or frame is batches[-1] or frame.number == config_batch
        payload = segment.payload(frame) if is_needed else b""
        if payload is None:
            return None
        if is_batch and payload:
            request = service_pb2.RecordRequest.FromString(payload)
            for field in unwanted:
                request.batch.ClearField(field)
            payload = request.SerializeToString()
        kept.append(framed(FrameKind(frame.kind), frame.number, frame.time_micros, payload))
    return None if segment.damage else b"".join(kept)


class Gathered(Unflushed):
    """This replica's journal, and copies of the others'.

    The copies are made before any record is read. A flush lists its parts before it removes their segment, so
    whatever a copy lacks is in the record, and the record says what to skip in a copy.
    """

    def __init__(self, store: Store, tell: Callable[[str], None]) -> None:
        self.store = copy.copy(store)  # which also lists the writers whose records the others have yet to write
        self.store.unwritten = dict(store.unwritten)
        super().__init__(self.store, tell)
        self.absent: dict[str, str] = {}  # by journal, why it could not be copied
        self._folders = [store.journal]
        self._sizes: dict[Path, int] = {}  # of the segments that were copied
        self._told: set[str] = set()

    def fetch(self, replica: Replica, responses: Iterator[ReadJournalResponse], stack: contextlib.ExitStack) -> None:
        """Copy what a replica sends. It is removed when `stack` closes."""
        copied = None
        try:
            for response in responses:
                if response.HasField("unwritten"):
                    self.store.unwritten[self.store.record_key(response.unwritten.writer)] = response.unwritten
                    continue
                if copied is None:
                    (self.store.journal / SCRATCH).mkdir(exist_ok=True)
                    copied = Path(tempfile.mkdtemp(prefix=f"{replica.journal}-", dir=self.store.journal / SCRATCH))
                    stack.callback(shutil.rmtree, copied, ignore_errors=True)
                folder = copied / Path(response.folder).name
                folder.mkdir(exist_ok=True)
                with (path := folder / Path(response.segment).name).open("ab") as file:
                    file.write(response.data)
                self._sizes[path] = response.size_bytes
        except Unreachable as error:
            self.absent[replica.journal] = str(error)
        except (CallFailed, OSError) as error:  # a full disk too, since runs are found and deleted by reading
            self.absent[replica.journal] = str(Unreachable(replica, error))
        else:
            self._folders += [copied] if copied else []

    def open(self, record: runs_pb2.WriterRecord, stack: contextlib.ExitStack) -> list[SegmentReader] | None:
        found = [segment for folder in self._folders for segment in _opened(folder / log_name(record.writer), stack)]
        for segment in found:
            segment.original_size = self._sizes.get(segment.path, segment.size)
        if record.owner in self.absent and not found and not record.status.end:
            self.tell_of(record.owner)
            return None
        return found

    def _journal_folders(self) -> list[Path]:
        return self._folders

    def missed(self, record: runs_pb2.WriterRecord) -> None:
        """`open` has told of it."""

    def whereabouts(self, record: runs_pb2.WriterRecord) -> str:
        return f"another replica's journal, and {self.absent[record.owner]}"

    def tell_of(self, journal: str) -> None:
        if journal not in self._told:
            self._told.add(journal)
            self.tell(f"{self.absent[journal]}, so the rows that it has not flushed are left out")


class ReplicaSource:
    """A `Source`. `tell` hears of each replica whose absence matters, before the first result."""

    def __init__(
        self, store: Store, roster: Roster, peers: Peers, journal: str, tell: Callable[[str], None] = warn
    ) -> None:
        self._store = store
        self._roster = roster
        self._peers = peers
        self._journal = journal
        self._tell = tell

    def runs(self, request: service_pb2.ListRunsRequest) -> Listing:
        ids = [request.run] if request.HasField("run") else request.ids
        tables = ["metrics", *_CONSULTED] if request.HasField("scoring") else []
        with self.gathered([RunKey(project=request.project, id=id) for id in ids or [""]], tables) as gathered:
            found = StoreSource(gathered.store, unflushed=gathered).runs(request)
            for journal in () if ids else gathered.absent:  # it may have runs that nobody else knows of
                gathered.tell_of(journal)
            return found

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        return pieces_of(self.scan_in_shares(request))

    def scan_in_shares(self, request: service_pb2.ScanRequest) -> Generator[ScanShare, None, None]:
        with self.gathered(request.runs, [request.table, *_CONSULTED]) as gathered:
            yield from StoreSource(gathered.store, unflushed=gathered).scan_in_shares(request)

    @contextlib.contextmanager
    def gathered(self, runs: Sequence[RunKey], tables: Sequence[str] = (), whole: bool = False) -> Iterator[Gathered]:
        request = ReadJournalRequest(runs=runs, tables=tables, whole=whole)
        others = [replica for replica in self._roster.live() if replica.journal != self._journal]
        gathered = Gathered(self._store, self._tell)
        with contextlib.ExitStack() as stack:

            def fetch(replica: Replica) -> None:
                gathered.fetch(replica, self._peers.ask(self._roster, replica, "ReadJournal", request), stack)

            with ThreadPoolExecutor(16, "rollbook-gather") as threads:
                list(threads.map(fetch, others))
            yield gathered


def open_book(root: Path | str, folder: Path, peers: Peers, journal: str) -> Book:
    """All projects as a replica sees them, for another process on its machine."""
    store = Store(root, journal=folder)
    return Book(ReplicaSource(store, Roster(store), peers, journal), store.url, None)
