"""Where things lie in a store. docs/storage.md has the picture."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import platformdirs
from google.protobuf import json_format
from google.protobuf.message import Message

from rollbook._base.errors import Damaged, RollbookError
from rollbook._base.limits import MIB
from rollbook._base.times import SILENCE_SECONDS, now_micros
from rollbook._log.disk import Disk
from rollbook._log.frames import FORMAT
from rollbook._store import pages
from rollbook._store.changes import note_change
from rollbook._store.files import FileInfo, Files, FolderFiles, StoreUnavailable
from rollbook.v1 import runs_pb2

JOURNAL_ID_NAME = "replica"  # a file in a replica's journal folder, which holds its id alone while it is in use
_MARKER = "_format.json"
_PROBE = "_probe"
_PARSED_BYTES = 8 * MIB
_WORTH_KEEPING_BYTES = 4096
_Message = TypeVar("_Message", bound=Message)
_RECORD_KEY = re.compile(r"[^/]+/_writers/[^./][^/]*/[^./][^/]*\.json")
_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
# Stands for a name that only a damaged record had, and of which only the folder is left. No writer may take one.
_LOST_NAME = re.compile(r"([^._/\0][^/\0]{0,200}) \(name lost\)")


@lru_cache(maxsize=8192)  # a server asks with every batch
def path_name(name: str) -> str:
    """Any text as one safe folder name. No two texts share one, even where a file system ignores case."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    if lost := _LOST_NAME.fullmatch(name):
        return lost[1]
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "x"
    return f"{slug}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def name_for(folder: str) -> str:
    """A name whose `path_name` is `folder`, for when no record tells the real one."""
    return folder if _PLAIN_NAME.fullmatch(folder) else f"{folder} (name lost)"


def is_lost_name(name: str) -> bool:
    return _LOST_NAME.fullmatch(name) is not None


class RunFolder(NamedTuple):
    """The `path_name`s of a run's project and id."""

    project: str
    run: str

    @staticmethod
    def of(project: str, run: str) -> "RunFolder":
        return RunFolder(path_name(project), path_name(run))

    @property
    def records(self) -> str:
        """The folder of its writers' records."""
        return f"{self.project}/_writers/{self.run}"

    @property
    def edits(self) -> str:
        return f"{self.records}/edits"

    @property
    def tombstone(self) -> str:
        return f"{self.project}/_deleted/{self.run}.json"


def is_record_key(key: str) -> bool:
    return _RECORD_KEY.fullmatch(key) is not None and key.isprintable()


def is_buried(writer: runs_pb2.Writer, tombstone: runs_pb2.Tombstone | None, *, by_time: bool = True) -> bool:
    """Whether the tombstone of its run is for this writer. Judge `by_time` only with the skew that the store knows."""
    return tombstone is not None and (
        (by_time and writer.started_at_micros + writer.skew_micros <= tombstone.deleted_at_micros)
        or bool({writer.id, writer.parent} & set(tombstone.writers))
    )


def expects_write(record: runs_pb2.WriterRecord) -> bool:
    """Whether the record tells readers to look at it again soon, so that its next version needs no note."""
    return now_micros() - record.due_at_micros <= SILENCE_SECONDS * 1e6


def log_name(writer: runs_pb2.Writer) -> str:
    """The folder name of a writer's journal or spool."""
    return f"{path_name(writer.project)}.{path_name(writer.run)}.{writer.id}"


def folder_of(key: str) -> str:
    return key.rpartition("/")[0]


def writer_of(key: str) -> str:
    """The id of the writer that a record, a part or a draft of one is named after."""
    return re.split(r"[-.]", key.rpartition("/")[2].lstrip("."))[0]


class Store:
    """Projects, in a folder or a bucket. The store's own files start with `_`, which no project or table does."""

    def __init__(self, root: Path | str, disk: Disk | None = None, journal: Path | None = None) -> None:
        """`root` is a folder, or the URL of a bucket. `journal` is the folder of this process's journals."""
        self.disk = disk or Disk()
        self.url = str(root)
        self.files: Files
        self.identity: str  # tells it from any other store that this machine can reach
        if isinstance(root, Path):
            self.files = FolderFiles(root, self.disk)
            self.identity = os.path.realpath(root)
            self.inner_journal: Path | None = root / "_journal"
        else:
            from rollbook._store.bucket import BucketFiles  # recording needs no pyarrow

            self.files = bucket = BucketFiles(root)
            self.identity = f"{bucket.endpoint} {root}"
            self.inner_journal = None
        self.journal: Path = (
            journal or self.inner_journal or platformdirs.user_state_path("rollbook") / "journals" / path_name(self.url)
        )
        # By key, the records that this process will write once the bucket answers. They are read as if it had.
        self.unwritten: dict[str, runs_pb2.WriterRecord] = {}
        self._is_current = False  # a bucket's marker is known to name this format; a folder's is read each time
        self._tombstones: dict[str, runs_pb2.Tombstone] = {}
        self._parsed: dict[tuple[type, bytes], bytes] = {}  # JSON that was read lately, to its binary form

    @property
    def place(self) -> str:
        """As `Welcome.place`."""
        return hashlib.sha256(os.fsencode(self.url.rstrip("/"))).hexdigest()[:16]

    def create(self) -> None:
        """Make the place a store if it is none yet. Nothing in it is removed, and an older format stays."""
        self.files.check()
        version = self._format()
        # In a bucket, only writing shows that one may.
        if version is None or (self.files.is_remote and version == FORMAT):
            self._mark()
        elif self.files.is_remote:  # writing the old marker again could undo another replica's upgrade
            self.files.put(_PROBE, b"", shared=True)
            self.files.remove(_PROBE)
        self._is_current = self.files.is_remote and version in (None, FORMAT)

    def upgrade(self) -> None:
        """Call it before writing what an older release would misread. It also marks a store that was removed."""
        if not self._is_current and self._format() != FORMAT:
            self._mark()
        self._is_current = self.files.is_remote

    def exists(self) -> bool:
        """Raises `RollbookError` for a store of a newer format."""
        return self._format() is not None

    def _format(self) -> int | None:
        try:
            version = int(json.loads(self.files.read(_MARKER))["format"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            marker = self.files.url(_MARKER)
            raise RollbookError(f'{marker} is damaged; it should read {{"format": {FORMAT}}}') from None
        if version > FORMAT:
            raise RollbookError(f"{self.url} has format {version}, and this Rollbook reads {FORMAT}; upgrade it")
        return version

    def _mark(self) -> None:
        self.files.put(_MARKER, json.dumps({"format": FORMAT}).encode() + b"\n", shared=True)

    def projects(self, project: str | None) -> list[str]:
        """The folder of that project, or those of all."""
        if project is not None:
            return [path_name(project)]
        # The root of a volume has a lost+found, which only root may read.
        names = {*(key.partition("/")[0] for key in list(self.unwritten)), *self.files.names("")}
        return sorted(name for name in names if name[0] != "_" and name != "lost+found" and name.isprintable())

    def part_key(self, writer: runs_pb2.Writer, part: runs_pb2.Part) -> str:
        return f"{path_name(writer.project)}/{part.path}"

    def table_folder(self, writer: runs_pb2.Writer, table: str) -> str:
        return f"{path_name(writer.project)}/{table}/{path_name(writer.run)}"

    def run_files(self, writer: runs_pb2.Writer, tables: Iterable[str]) -> dict[str, int]:
        """The key and size of all that lies in those tables of the writer's run, whether a record lists it or not."""
        found = self.files.map(self.files.walk, [self.table_folder(writer, table) for table in tables])
        return {key: info.size for files in found for key, info in files.items()}

    def unlisted_parts(self, record: runs_pb2.WriterRecord) -> list[str]:
        """The parts that a flush of the writer's next segment wrote, if it ended before it could list them."""
        writer = record.writer
        tables = [name for name in self.files.names(path_name(writer.project)) if not name.startswith("_")]
        pattern = re.compile(rf".*/{writer.id}-{record.flushed + 1:08}-\d+\.parquet")
        return sorted(filter(pattern.fullmatch, self.run_files(writer, tables)))

    def record_key(self, writer: runs_pb2.Writer) -> str:
        return f"{path_name(writer.project)}/_writers/{path_name(writer.run)}/{writer.id}.json"

    def record_key_of_log(self, name: str) -> str:
        project, run, writer = name.split(".")
        return f"{project}/_writers/{run}/{writer}.json"

    def record_keys(self, project: str | None, run: str | None) -> list[str]:
        """The records of all writers of one project and run, or of all. Only the folders asked for are listed."""
        return sorted(filter(is_record_key, self.keys_of_runs(project, run)), key=lambda key: key.split("/"))

    def keys_of_runs(self, project: str | None, run: str | None) -> set[str]:
        """As `record_keys`, with all else that lies in the folders of those records, such as edits."""
        unwritten = list(self.unwritten)  # first: one leaves it only once it can be listed
        below = "_writers" if run is None else f"_writers/{path_name(run)}"
        within = re.compile(rf"{'[^/]+' if project is None else re.escape(path_name(project))}/{re.escape(below)}/")
        found = self.files.map(self.files.walk, [f"{name}/{below}" for name in self.projects(project)])
        return {*(key for files in found for key in files), *filter(within.match, unwritten)}

    def record_files(self, folder: RunFolder) -> dict[str, FileInfo]:
        """What lies among a run's records. Nothing if that cannot be listed, which `record_keys` would raise."""
        try:
            return self.files.walk(folder.records)
        except StoreUnavailable:
            raise
        except OSError:
            return {}

    def record_files_by_run(self, project: str) -> dict[str, dict[str, FileInfo]]:
        """`record_files` of each run in a project's folder, by the run's folder."""
        by_run: dict[str, dict[str, FileInfo]] = {}
        try:
            for key, info in self.files.walk(f"{project}/_writers").items():
                by_run.setdefault(key.split("/", 3)[2], {})[key] = info
        except StoreUnavailable:
            raise
        except OSError:
            return {run: self.record_files(RunFolder(project, run)) for run in self.files.names(f"{project}/_writers")}
        return by_run

    def has(self, key: str) -> bool:
        if not self.files.is_remote:
            return os.access(self.files.url(key), os.F_OK)
        try:
            with self.files.open(key):
                return True
        except FileNotFoundError:
            return False

    def read_record(self, key: str, *, only_written: bool = False) -> runs_pb2.WriterRecord | None:
        """Without its pages. Raises `Damaged`."""
        unwritten = None if only_written else self.unwritten.get(key)
        record = self.read_message(key, runs_pb2.WriterRecord())
        if record is not None and (own := self.record_key(record.writer)) != key:
            remedy = f"it belongs at {own}); move it back" if record.writer.id else "it names no writer); restore it"
            raise Damaged(f"{self.files.url(key)} is damaged ({remedy}")
        return record or unwritten

    def with_pages(self, record: runs_pb2.WriterRecord, *, may_be_gone: bool = False) -> runs_pb2.WriterRecord:
        """The record as it would be if it listed all its parts and losses itself. Raises `Damaged`."""

        def read(number: int) -> tuple[int, runs_pb2.WriterRecord]:
            page = self.read_message(key := self._page_key(record.writer, number), runs_pb2.WriterRecord())
            if not may_be_gone and (page is None or not page.ByteSize()):
                cause = "is missing or empty, though its writer's record counts it"
                raise Damaged(f"{self.files.url(key)} {cause}; restore it from a copy")
            return number, page or runs_pb2.WriterRecord()

        numbers = range(record.pages.replaced_through + 1, record.pages.count + 1)
        return pages.with_pages(record, self.files.map(read, numbers)) if record.pages.count else record

    def write_record(self, record: runs_pb2.WriterRecord, *, is_expected: bool = False) -> None:
        """It may move entries of `record` to a page. `is_expected` is `expects_write` of the record before it."""
        if (page := pages.take_page(record)) is not None:
            self.upgrade()  # a reader of format 1 would miss what the page lists
            self.write_message(self._page_key(record.writer, record.pages.count), page)
        self.write_message(self.record_key(record.writer), record)
        if not is_expected:
            self.note_change(record.writer)

    def note_change(self, writer: runs_pb2.Writer) -> None:
        note_change(self.files, *RunFolder.of(writer.project, writer.run))

    def read_tombstone(self, writer: runs_pb2.Writer, *, wait: bool = True) -> runs_pb2.Tombstone | None:
        """That of the writer's run, if it was ever deleted. Without `wait`, a bucket's is as it was last seen."""
        key = RunFolder.of(writer.project, writer.run).tombstone
        if not self.files.is_remote:
            return self.read_message(key, runs_pb2.Tombstone()) if self.has(key) else None
        if wait and (tombstone := self.read_message(key, runs_pb2.Tombstone())) is not None:
            self._tombstones[key] = tombstone
        return self._tombstones.get(key)

    def write_tombstone(self, writer: runs_pb2.Writer, tombstone: runs_pb2.Tombstone) -> None:
        key = RunFolder.of(writer.project, writer.run).tombstone
        self.write_message(key, tombstone, shared=True)
        self._tombstones[key] = tombstone
        self.note_change(writer)

    def read_message(self, key: str, message: _Message) -> _Message | None:
        """Fill `message` from a file of JSON. None if there is no such file."""
        data = None
        while True:
            try:
                before, data = data, self.files.read(key)
                return self._parse(data, message)
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno not in (errno.ELOOP, errno.EISDIR):
                    raise
                raise Damaged(f"{self.files.url(key)} is damaged ({error.strerror}); restore it from a copy") from None
            except (json_format.ParseError, UnicodeDecodeError) as error:
                if data == before:  # or else it may only have been replaced while it was read
                    raise Damaged(f"{self.files.url(key)} is damaged ({error}); restore it from a copy") from None
                message.Clear()

    def _parse(self, data: bytes, message: _Message) -> _Message:
        """Every scan reads its records anew, and parsing that of a long run takes longer than reading an episode."""
        if (known := self._parsed.get((type(message), data))) is not None:
            message.ParseFromString(known)
            return message
        json_format.Parse(data, message, ignore_unknown_fields=True)
        if len(data) > _WORTH_KEEPING_BYTES:
            if sum(len(text) for _, text in list(self._parsed)) > _PARSED_BYTES:
                self._parsed.clear()
            self._parsed[type(message), data] = message.SerializeToString()
        return message

    def write_message(self, key: str, message: Message, *, shared: bool = False) -> None:
        """Pass `shared` if another process may be writing the same key."""
        text = json_format.MessageToJson(message, preserving_proto_field_name=True, indent=1)
        self.files.put(key, text.encode() + b"\n", shared=shared)

    def journal_of(self, record: runs_pb2.WriterRecord) -> Path:
        folder = Path(record.journal) if record.journal else self.inner_journal or self.journal
        return folder / log_name(record.writer)

    def sees_journal(self, record: runs_pb2.WriterRecord) -> bool:
        """False if the writer's journal is on a server's own disk, where only that server can look."""
        if not record.owner:
            return not record.journal or Path(record.journal).is_dir()
        try:  # replicas have the same path on different disks
            return Path(record.journal, JOURNAL_ID_NAME).read_bytes().strip() == record.owner.encode()
        except OSError:
            return False

    def owners_folder(self, writer: runs_pb2.Writer) -> str:
        """Where replicas elect the writer's owners."""
        return f"{path_name(writer.project)}/_owners/{path_name(writer.run)}/{writer.id}"

    def pages_folder(self, writer: runs_pb2.Writer) -> str:
        return f"{path_name(writer.project)}/_pages/{path_name(writer.run)}/{writer.id}"

    def _page_key(self, writer: runs_pb2.Writer, number: int) -> str:
        return f"{self.pages_folder(writer)}/{number:08}.json"
