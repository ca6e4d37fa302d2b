"""Turns the arguments of `Run.save`, and the media of `Run.log`, into versions for the writer."""

import os
from pathlib import Path
from typing import Any

from rollbook._base.arguments import check_text, nearest_step
from rollbook._base.extras import NotInstalled
from rollbook._base.times import now_micros
from rollbook._media.values import Media
from rollbook._writer.files import contents, copies
from rollbook._writer.files.queue import Version, lose
from rollbook._writer.session import Session
from rollbook.v1 import files_pb2

_MOST_REMEMBERED = 1000


def save(session: Session, source: Any, name: Any, step: Any) -> None:
    files, is_path = session.writer().files, isinstance(source, (str, os.PathLike))
    shown = os.fsdecode(source) if is_path else name if isinstance(name, str) else "a file"
    try:
        if name is None and not is_path:
            raise ValueError("only a path has a name of its own; pass name=")
        name = _name_of(session, Path(shown)) if name is None else check_text(name, "name")
        at = None if step is None else nearest_step(step)
        header = new_header(name, session.clock.value if at is None else at, at is None, now_micros())
        if files is None:
            return
        files.wait_for_room("file")
        content = copies.of_path(Path(shown).expanduser(), session.settings.spool) if is_path else _of_buffer(source)
    except (OSError, TypeError, ValueError) as error:
        lose(session.problems, shown, error)
        return
    files.add(Version(header, content))


def log_media(session: Session, header: files_pb2.FileVersion, value: Media) -> None:
    if (files := session.writer().files) is None:
        return
    try:
        check_text(header.name, "its name")
        content = contents.of_media(value, session.settings.spool)
    except (ValueError, NotInstalled) as error:
        lose(session.problems, header.name, error)
        return
    files.wait_for_room(content.kind)
    files.add(Version(header, content))


def new_header(name: str, step: int, at_own_count: bool, micros: int) -> files_pb2.FileVersion:
    return files_pb2.FileVersion(name=name, step=step, at_own_count=at_own_count, saved_at_micros=micros)


def _name_of(session: Session, path: Path) -> str:
    name, folder = session.problems.name(path.name, "a file's name"), os.path.abspath(path.parent)
    if len(folders := session.saved_from) < _MOST_REMEMBERED and folders.setdefault(name, folder) != folder:
        session.problems.notice(
            f"files from {folders[name]} and other folders are saved as versions of {name!r}; "
            "pass name= if they are different things"
        )
    return name


def _of_buffer(source: Any) -> contents.Content:
    source = source.getvalue() if hasattr(source, "getvalue") else source
    if not isinstance(source, (bytes, bytearray, memoryview)):
        raise TypeError(f"it is of type {type(source).__name__}; pass a path, bytes or a BytesIO")
    copies.check_size(memoryview(source).nbytes)
    return contents.of_bytes(bytes(source))
