"""The catalog's SQLite file. It is in the user's cache folder, so a store may be read-only, or shared by hosts."""

import contextlib
import hashlib
import json
import os
import socket
import sqlite3
import time
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import platformdirs

from rollbook._store.store import RunFolder, Store
from rollbook._version import __version__
from rollbook.v1 import runs_pb2

_Result = TypeVar("_Result")
_SCHEMA = """
create table if not exists runs (
    project text, run text, name text, started integer, stamp text, read_at real, data blob, crc integer,
    unique (project, run));
create index if not exists by_name on runs (name);
create index if not exists by_start on runs (project, started, run);
create index if not exists unsettled on runs (project) where stamp = '';
create table if not exists looks (project text primary key, data blob, crc integer);
create table if not exists results (
    project text, run text, scoring text, version text, made_at real, data blob, crc integer,
    unique (project, run, scoring));
pragma user_version = 1;
"""
_BUSY_SECONDS = 5.0
_UNUSED_SECONDS = 30 * 86_400  # after which another store's catalog is removed
UNSETTLED = ""  # the stamp of a run that has to be read anew each time


class Entry(NamedTuple):
    folder: RunFolder
    stamp: str  # the sizes and times of its records and edits
    data: bytes  # its `Run`, without writers


class Look(NamedTuple):
    """What the catalog last saw of a project as a whole."""

    sweep_at: float  # when to look at all its runs again
    swept_at: float
    notes: list[str]
    changed_nanos: int | None  # of its folder of records


class KeptResults(NamedTuple):
    version: str  # of the run
    made_at: float
    data: bytes


def catalog_folder() -> Path:
    return Path(os.environ.get("ROLLBOOK_CACHE") or platformdirs.user_cache_path("rollbook")).expanduser() / "catalogs"


def with_database(store: Store, work: Callable[["Database"], _Result]) -> _Result:
    """Do `work`, which may be begun again. A damaged file is made anew, and one in memory is the last resort."""
    # A home folder may be shared between hosts, where SQLite's locks may not hold.
    name = json.dumps([store.identity, socket.gethostname(), __version__, _SCHEMA])
    path = catalog_folder() / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.sqlite"
    for _ in range(2):
        try:
            if not path.exists():
                _make_room(path.parent)
        except OSError:
            break
        try:
            with contextlib.closing(Database(path)) as database:
                return work(database)
        except (sqlite3.Error, UnicodeDecodeError) as error:  # which quotes a damaged schema
            if "locked" in str(error):
                break
            with contextlib.suppress(OSError):
                path.unlink()
    with contextlib.closing(Database(":memory:")) as database:
        return work(database)


def _make_room(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds configs
    for other in os.scandir(folder):
        with contextlib.suppress(OSError):
            if ".sqlite" in other.name and time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                os.unlink(other)


class Database:
    """For one thread. Any method raises `sqlite3.Error` if the file is damaged; each row has a checksum for that."""

    def __init__(self, path: Path | str) -> None:
        self._connection = sqlite3.connect(path, timeout=_BUSY_SECONDS)
        try:
            self._connection.execute("pragma synchronous = normal")
            if not self._connection.execute("pragma user_version").fetchone()[0]:
                self._connection.executescript(f"begin immediate; {_SCHEMA} commit;")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def check(self) -> None:
        """The rows' checksums do not cover the indexes."""
        if self._connection.execute("pragma integrity_check(1)").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError("an index is damaged")

    def look(self, project: str) -> Look | None:
        rows = self._checked("select project, data, crc from looks where project = ?", project)
        return Look(*json.loads(rows[0][1])) if rows else None

    def put_look(self, project: str, look: Look) -> None:
        with self._connection:
            self._connection.execute("replace into looks values (?, ?, ?)", _sealed(project, json.dumps(look).encode()))

    def entries(self, project: str) -> list[Entry]:
        return self._entries("project = ?", project)

    def named(self, project: str, name: str) -> list[Entry]:
        return self._entries("name = ? and +project = ?", name, project)

    def newest(self, project: str, count: int) -> list[Entry]:
        return self._entries("project = ? order by started desc, run desc limit ?", project, count)

    def unsettled(self, project: str) -> list[Entry]:
        return self._entries("project = ? and stamp = ''", project, index="indexed by unsettled")

    def run_folders(self, project: str) -> set[str]:
        return {row[0] for row in self._connection.execute("select run from runs where project = ?", [project])}

    def count(self, project: str) -> int:
        return int(self._connection.execute("select count(*) from runs where project = ?", [project]).fetchone()[0])

    def put(self, runs: Iterable[tuple[Entry, runs_pb2.Run]], gone: Collection[RunFolder], read_at: float) -> None:
        """Another process may have read a run since, and then its entry stays."""
        rows = [
            (*_sealed(*entry.folder, entry.stamp, entry.data), run.name, run.started_at_micros, read_at, time.time())
            for entry, run in runs
        ]
        with self._connection:
            self._connection.executemany(
                "replace into runs (project, run, stamp, data, crc, name, started, read_at) "
                "select ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8 where not exists "
                "(select 1 from runs where project = ?1 and run = ?2 and read_at > ?8 and read_at <= ?9)",
                rows,
            )
            for table in ("runs", "results"):
                self._connection.executemany(f"delete from {table} where project = ? and run = ?", gone)

    def results(self, folder: RunFolder, scoring: str) -> KeptResults | None:
        query = (
            "select project, run, version, made_at, data, crc from results where (project, run, scoring) = (?, ?, ?)"
        )
        rows = self._checked(query, *folder, scoring)
        return KeptResults(*rows[0][2:5]) if rows else None

    def put_results(self, scoring: str, results: Iterable[tuple[RunFolder, KeptResults]]) -> None:
        with self._connection:
            self._connection.executemany(
                "replace into results (scoring, project, run, version, made_at, data, crc) values (?,?,?,?,?,?,?)",
                [(scoring, *_sealed(*folder, *kept)) for folder, kept in results],
            )

    def _entries(self, condition: str, *values: Any, index: str = "") -> list[Entry]:
        rows = self._checked(f"select project, run, stamp, data, crc from runs {index} where {condition}", *values)
        return [Entry(RunFolder(project, run), stamp, data) for project, run, stamp, data, _ in rows]

    def _checked(self, query: str, *values: Any) -> list[tuple[Any, ...]]:
        """Rows that end in their `data` and their `crc`."""
        rows = self._connection.execute(query, values).fetchall()
        if not all(type(row[-2]) is bytes and _crc(row[:-1]) == row[-1] for row in rows):
            raise sqlite3.DatabaseError("a row fails its checksum")
        return rows


def _crc(row: tuple[Any, ...]) -> int:
    return zlib.crc32(row[-1], zlib.crc32(repr(row[:-1]).encode()))


def _sealed(*row: Any) -> tuple[Any, ...]:
    return (*row, _crc(row))
