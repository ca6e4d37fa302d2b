"""The Parquet file of one stream, as MARLAX's notebooks read it."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
import secrets
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook._base import hooks
from rollbook._base.arguments import is_unicode
from rollbook._columns.column import numbers_where
from rollbook._log.disk import Disk
from rollbook._store.arrow import flat, text_array, to_arrow
from rollbook.compat.marlax._frames import Frames

_ROW_GROUP_FRAMES = 100_000
_MOST_STEM_BYTES = 200
_DRAFT = ".rollbook-{}.tmp"  # pandas, given the folder, skips names with a leading dot
_NOT_FOR_A_NAME = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\ud800-\udfff]|%(?=[0-9A-F]{2})")


def file_stem(who: str, regime_idx: Any) -> str:
    """`<who>_<regime_idx>`, with whatever a single file name cannot hold written as in a URL."""
    stem = _NOT_FOR_A_NAME.sub(
        lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogatepass")), f"{who}_{regime_idx}"
    )
    if len(raw := stem.encode()) <= _MOST_STEM_BYTES:
        return stem
    return f"{raw[: _MOST_STEM_BYTES - 17].decode(errors='ignore')}~{hashlib.sha256(raw).hexdigest()[:16]}"


def earlier_name(path: Path, number: int) -> Path:
    """Where the `number`th oldest holder of a name is kept, from 1."""
    return path.with_name(f"{path.stem}.earlier-{number}{path.suffix}")


def set_aside(path: Path) -> None:
    """Free a name, and keep what had it."""
    if os.path.lexists(path):
        names = (earlier_name(path, number) for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))


class LegacyFile:
    """Grows under a hidden name, and takes `path` only when it is whole. Methods raise `OSError`."""

    def __init__(self, path: Path, regime_idx: Any, agents: int) -> None:
        hooks.watch_forks()
        self._path = path
        self._regime = _one_value(regime_idx)
        self._waiting: list[pa.RecordBatch] = []
        numbers = range(1, agents + 1)
        self._schema = pa.schema(
            [("regime_idx", self._regime.type), ("frame_idx", pa.int64()), ("reward_loc", pa.string())]
            + [(name, pa.bool_()) for name in ("activated", "collected", "terminated")]
            + [("steps_without_reward", pa.int64())]
            + [(f"a{number}{axis}", pa.int64()) for number in numbers for axis in "xy"]
            + [(f"r{number}", pa.float64()) for number in numbers]
        )
        Disk().make_folders(path.parent)
        _remove_dead_drafts(path.parent)
        self._draft = path.with_name(_DRAFT.format(secrets.token_hex(8)))
        self._sink = pa.OSFile(bytes(self._draft), "wb")
        _files.add(self)
        with contextlib.suppress(OSError):  # where there are no locks, no draft is taken for dead either
            fcntl.flock(self._sink.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._writer = pq.ParquetWriter(
            self._sink,
            self._schema,
            compression="zstd",
            use_dictionary=[name for name in self._schema.names if name != "frame_idx"],
            column_encoding={"frame_idx": "DELTA_BINARY_PACKED"},
        )

    def write(self, frames: Frames) -> None:
        if not len(frames):
            return
        located = to_arrow(numbers_where(frames.reward_loc, frames.reward_loc >= 0), pa.int64())
        columns = [
            self._regime.take(flat(np.zeros(len(frames), np.int32))),
            flat(frames.frame_idx),
            text_array(frames.places).take(located),
            *map(flat, (frames.activated, frames.collected, frames.terminated, frames.steps_without_reward)),
            *(flat(axis) for position in frames.positions for axis in position),
            *map(flat, frames.rewards),
        ]
        self._waiting.append(pa.RecordBatch.from_arrays(columns, schema=self._schema))
        if sum(map(len, self._waiting)) >= _ROW_GROUP_FRAMES:
            self._write_waiting()

    def finish(self, *, keep_earlier: bool) -> None:
        self._write_waiting()
        self._writer.close()
        disk = Disk()
        disk.sync(self._sink.fileno())
        if keep_earlier:
            set_aside(self._path)
        disk.rename(self._draft, self._path)
        disk.sync_path(self._path.parent)
        self._sink.close()

    def discard(self) -> None:
        """Never raises: the failure that led here is the one to report."""
        for step in (self._writer.close, self._sink.close, self._draft.unlink):
            with contextlib.suppress(OSError, pa.ArrowException):
                step()

    def _write_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            self._writer.write_table(pa.Table.from_batches(waiting))

    def _disown(self) -> None:
        """In a forked child, whose copy of the writer would add a footer to the parent's file as it is freed."""
        if not self._sink.closed:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._sink.fileno())


def _one_value(value: Any) -> pa.Array:
    if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return flat(np.array([value]))
    text = None if value is None else str(value)
    return text_array([text if text is None or is_unicode(text) else ascii(text)])


def _remove_dead_drafts(folder: Path) -> None:
    """A crash leaves a draft that nothing can read. An empty one may be a live one that is not locked yet."""
    for draft in folder.glob(_DRAFT.format("*")):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            if draft.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()


def _disown_inherited() -> None:
    for file in _files:
        file._disown()


_files: "weakref.WeakSet[LegacyFile]" = weakref.WeakSet()
hooks.on_fork(in_child=_disown_inherited)
