"""Where things lie in a store. docs/storage.md has the picture."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from rollbook._errors import RollbookError
from rollbook._formats.disk import Disk
from rollbook.v1 import runs_pb2

FORMAT = 1
_Message = TypeVar("_Message", bound=Message)
_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def path_name(name: str) -> str:
    """Any text as one safe folder name. No two texts share one, even where a file system ignores case."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "x"
    return f"{slug}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def log_name(writer: runs_pb2.Writer) -> str:
    """The folder name of a writer's journal or spool."""
    return f"{path_name(writer.project)}.{path_name(writer.run)}.{writer.id}"


class Store:
    """A folder of projects. The store's own files start with `_`, which no project or table does."""

    def __init__(self, root: Path, disk: Disk | None = None) -> None:
        self.root = root
        self.journal = root / "_journal"  # unless a server is told otherwise
        self.disk = disk or Disk()
        self._marker = root / "_format.json"

    def create(self) -> None:
        """Make the folder a store if it is none yet. Nothing in it is removed."""
        if not self.exists():
            self.disk.put(self._marker, json.dumps({"format": FORMAT}).encode() + b"\n", shared=True)

    def exists(self) -> bool:
        """Raises `RollbookError` for a store of a newer format."""
        try:
            version = int(json.loads(self._marker.read_bytes())["format"])
        except (FileNotFoundError, NotADirectoryError):
            return False
        except (ValueError, KeyError, TypeError):
            raise RollbookError(f'{self._marker} is damaged; it should read {{"format": {FORMAT}}}') from None
        if version > FORMAT:
            raise RollbookError(f"{self.root} has format {version}, and this Rollbook reads {FORMAT}; upgrade it")
        return True

    def part_file(self, writer: runs_pb2.Writer, part: runs_pb2.Part) -> Path:
        return self.root / path_name(writer.project) / part.path

    def table_folder(self, writer: runs_pb2.Writer, table: str) -> Path:
        return self.root / path_name(writer.project) / table / path_name(writer.run)

    def unlisted_parts(self, record: runs_pb2.WriterRecord) -> list[Path]:
        """The parts that a flush of the writer's next segment wrote, if it ended before it could list them."""
        writer = record.writer
        project, prefix = self.root / path_name(writer.project), f"{writer.id}-{record.flushed + 1:08}-"
        runs = [self.table_folder(writer, table) for table in _names(project) if not table.startswith("_")]
        return [path for run in runs for path in sorted(run.rglob(f"{prefix}*.parquet"))]

    def record_file(self, writer: runs_pb2.Writer) -> Path:
        return self.record_file_of_log(log_name(writer))

    def record_file_of_log(self, name: str) -> Path:
        project, run, writer = name.split(".")
        return self.root / project / "_writers" / run / f"{writer}.json"

    def record_files(self, project: str | None, run: str | None) -> list[Path]:
        """The records of all writers of one project and run, or of all. Only the folders asked for are listed."""
        projects = _names(self.root) if project is None else [path_name(project)]
        folders = [self.root / name / "_writers" for name in projects]
        runs = [folder / name for folder in folders for name in (_names(folder) if run is None else [path_name(run)])]
        return [folder / name for folder in runs for name in _names(folder) if name.endswith(".json")]

    def read_record(self, path: Path) -> runs_pb2.WriterRecord | None:
        return _read_message(path, runs_pb2.WriterRecord())

    def write_record(self, record: runs_pb2.WriterRecord) -> None:
        self.disk.put(self.record_file(record.writer), _json(record))

    def read_tombstone(self, writer: runs_pb2.Writer) -> runs_pb2.Tombstone | None:
        """That of the writer's run, if it was ever deleted."""
        return _read_message(self._tombstone_file(writer), runs_pb2.Tombstone())

    def write_tombstone(self, writer: runs_pb2.Writer, tombstone: runs_pb2.Tombstone) -> None:
        self.disk.put(self._tombstone_file(writer), _json(tombstone), shared=True)

    def journal_of(self, record: runs_pb2.WriterRecord) -> Path:
        return (Path(record.journal) if record.journal else self.journal) / log_name(record.writer)

    def _tombstone_file(self, writer: runs_pb2.Writer) -> Path:
        return self.root / path_name(writer.project) / "_deleted" / f"{path_name(writer.run)}.json"


def _read_message(path: Path, message: _Message) -> _Message | None:
    try:
        return json_format.Parse(path.read_bytes(), message, ignore_unknown_fields=True)
    except FileNotFoundError:
        return None
    except (json_format.ParseError, UnicodeDecodeError) as error:
        raise RollbookError(f"{path} is damaged ({error}); restore it from a copy") from None


def _json(message: Message) -> bytes:
    return json_format.MessageToJson(message, preserving_proto_field_name=True, indent=1).encode() + b"\n"


def _names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
