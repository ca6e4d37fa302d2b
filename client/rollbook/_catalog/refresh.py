"""Brings the catalog into line with the files, for one question.

A *sweep* compares the size and the time of every record with the catalog, and a list of all runs always takes one. A
question about a few runs takes a sweep about once a minute. In between it follows the notes that Rollbook leaves with
each change and the time of the folder of records, and then checks only the runs that it is about to return.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from rollbook._catalog.database import UNSETTLED, Database, Entry, Look
from rollbook._reading.folder import FolderSource
from rollbook._store import changes
from rollbook._store.files import FileInfo
from rollbook._store.store import RunFolder, Store
from rollbook.v1 import runs_pb2

_SWEEP_SECONDS = 60.0
_REST_PER_SWEEP = 50  # a store in which listing the records takes long is swept more seldom
_RACE_SECONDS = 2.0  # a file that changed this lately may change again within the same tick of its clock
_COPIED_SECONDS = 300.0  # a new note that is older than the last sweep by this much came with a copy
_MOST_CHECKED_IN_BUCKET = 32  # runs, since each takes a request
_SAVED_AT_ONCE = 500
_Files = Mapping[str, FileInfo]


class Refresh:
    """It reads no run twice."""

    def __init__(self, store: Store, source: FolderSource, database: Database, journaled: set[RunFolder]) -> None:
        """`journaled` are the runs that have a journal, which may hold news whatever their records say."""
        self._store = store
        self._source = source
        self._database = database
        self._journaled = journaled
        self._read: dict[RunFolder, runs_pb2.Run | None] = {}  # None for one that is gone
        self._swept: set[str] = set()
        self._unwritten: dict[RunFolder, set[str]] = {}
        for key in list(store.unwritten):
            project, _, run, _ = key.split("/")
            self._unwritten.setdefault(RunFolder(project, run), set()).add(key)

    def sweep(self, project: str) -> list[runs_pb2.Run]:
        """All runs of the project."""
        began, files = time.time(), self._store.files
        notes, changed = changes.notes(files, project), self._changed_nanos(project)
        by_run: dict[str, dict[str, FileInfo]] = {run: {} for own, run in self._unwritten if own == project}
        by_run |= self._store.record_files_by_run(project)
        buried = {name.removesuffix(".json") for name in files.names(f"{project}/_deleted")}
        rest = max(_SWEEP_SECONDS, _REST_PER_SWEEP * (time.time() - began))
        runs, stale = [], dict[RunFolder, _Files]()
        for folder, stamp, data in self._database.entries(project):
            own = by_run.pop(folder.run, {})
            if stamp == UNSETTLED or stamp != _stamp(own) or folder.run in buried or folder in self._journaled:
                stale[folder] = own
            else:
                runs.append(runs_pb2.Run.FromString(data))
        stale |= {RunFolder(project, run): own for run, own in by_run.items()}
        self._read_anew(stale, began, lambda folder: folder.run in buried)
        self._database.put_look(project, Look(time.time() + rest, began, notes, changed))
        self._swept.add(project)
        return [*runs, *filter(None, map(self._read.get, stale))]

    def catch_up(self, project: str) -> None:
        """Learn which runs the project has, at a cost that does not grow with their number."""
        look = self._database.look(project)
        if look is None or not look.swept_at <= time.time() < look.sweep_at:
            self._database.check()
            self.sweep(project)
            return
        notes, changed = changes.notes(self._store.files, project), self._changed_nanos(project)
        new = set(notes).difference(look.notes)
        may_have_missed = len(new) == len(notes) and (look.notes or len(notes) >= changes.KEPT_NOTES)
        if may_have_missed or any(changes.micros_of(note) / 1e6 < look.swept_at - _COPIED_SECONDS for note in new):
            self.sweep(project)
            return
        runs = {*map(changes.run_of, new), *(run for own, run in self._unwritten if own == project)}
        if changed is not None and (changed != look.changed_nanos or changed < 0):
            runs |= self._database.run_folders(project) ^ set(self._store.files.names(f"{project}/_writers"))
        self._read_anew(dict.fromkeys(RunFolder(project, run) for run in runs), time.time())
        if (notes, changed) != (look.notes, look.changed_nanos):
            self._database.put_look(project, look._replace(notes=notes, changed_nanos=changed))

    def has_swept(self, project: str) -> bool:
        return project in self._swept

    def current(self, select: Callable[[], list[Entry]], more: Iterable[RunFolder] = ()) -> list[runs_pb2.Run]:
        """The runs that `select` gives, once their entries agree with their files, and `more`."""
        self._read_anew(dict.fromkeys(more := list(more)), time.time())
        checked = set[RunFolder]()
        while True:
            began, entries = time.time(), select()
            unread = [entry for entry in entries if entry.folder not in self._read and entry.folder not in checked]
            stale: dict[RunFolder, _Files | None] = {
                folder: None for folder, stamp, _ in unread if stamp == UNSETTLED or folder in self._journaled
            }
            doubted = [one for one in unread if one.folder not in stale and one.folder.project not in self._swept]
            if doubted and (not self._store.files.is_remote or len(doubted) <= _MOST_CHECKED_IN_BUCKET):
                found = self._store.files.map(self._store.record_files, [entry.folder for entry in doubted])
                stale |= {one.folder: own for one, own in zip(doubted, found, strict=True) if _stamp(own) != one.stamp}
            checked.update(entry.folder for entry in unread)
            if not stale:
                break
            self._read_anew(stale, began)
        runs = {folder: runs_pb2.Run.FromString(data) for folder, _, data in entries if folder not in self._read}
        read = {*more, *(entry.folder for entry in entries)}.difference(runs)
        return [*runs.values(), *filter(None, map(self._read.get, read))]

    def _read_anew(
        self,
        runs: Mapping[RunFolder, _Files | None],
        listed_at: float,
        has_tombstone: Callable[[RunFolder], bool] = lambda _: True,
    ) -> None:
        """Each run comes with its files as they were at `listed_at` or later, if they have been listed."""

        def read(folder: RunFolder) -> tuple[RunFolder, runs_pb2.Run | None, str]:
            files = self._store.record_files(folder) if (given := runs[folder]) is None else given
            keys = {*files, *self._unwritten.get(folder, ())}
            # Without keys it lists the folder itself, and so tells a run that is gone from one that cannot be read.
            if (summary := self._source.summary(folder, keys or None, has_tombstone=has_tombstone(folder))) is None:
                return folder, None, UNSETTLED
            del summary.run.writers[:]
            is_racing = any(info.changed_nanos / 1e9 > listed_at - _RACE_SECONDS for info in files.values())
            is_settled = summary.is_settled and not is_racing and folder not in self._unwritten
            return folder, summary.run, _stamp(files) if is_settled else UNSETTLED

        results = self._store.files.map(read, [one for one in runs if one not in self._read and one.run.isprintable()])
        while some := list(islice(results, _SAVED_AT_ONCE)):
            self._read |= {folder: run for folder, run, _ in some}
            entries = ((Entry(folder, stamp, run.SerializeToString()), run) for folder, run, stamp in some if run)
            self._database.put(entries, [folder for folder, run, _ in some if run is None], listed_at)

    def _changed_nanos(self, project: str) -> int | None:
        """-1 if it is too recent to go by."""
        changed = self._store.files.changed_nanos(f"{project}/_writers")
        return -1 if changed is not None and changed / 1e9 > time.time() - _RACE_SECONDS else changed


def _stamp(files: _Files) -> str:
    return "\n".join(sorted([f"{key.rpartition('/')[2]!a} {size} {changed}" for key, (size, changed) in files.items()]))
