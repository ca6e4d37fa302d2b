"""Checks that a run's files hold what was acknowledged, once, and agree with each other. It changes nothing."""

import contextlib
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._errors import RollbookError
from rollbook._formats.frames import SegmentReader
from rollbook._formats.limits import MIB
from rollbook._formats.log import segments
from rollbook._formats.replay import DAMAGED, REFUSED, replay
from rollbook._formats.schemas import TABLES
from rollbook._formats.store import Store, path_name
from rollbook._reading.folder import FolderSource
from rollbook._reading.qtable import list_qtables
from rollbook._reading.run_tables import RunTables
from rollbook._reading.writers import StoredWriter
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.deletion import files_under, writer_of

_Finding = tuple[str, str]  # its kind, and its detail
_LIFE = ["stream", "episode", "agent", "life"]
_EXAMPLES = 3


def verify(store: Store, run: service_pb2.RunKey) -> Iterator[service_pb2.VerifyResponse]:
    """Whatever is wrong with one run, which may be live.

    With an empty id: whatever keeps a run of the project, or without one of any project, from being listed.
    """
    if not run.id:
        yield from _check_listing(store, run.project or None)
        return
    key = runs_pb2.Writer(project=run.project, run=run.id)
    # Listed before the records are read: a part that is flushed in between is then in its record, or beyond it.
    unlisted = {path for table in TABLES for path in _parts_under(store.table_folder(key, table))}
    for path in store.record_files(run.project, run.id):
        own = {part for part in unlisted if writer_of(part) == path.stem}
        unlisted -= own
        try:
            with contextlib.ExitStack() as stack:
                if (record := store.read_record(path)) is None:
                    continue
                for kind, detail in _check_writer(store, StoredWriter(store, path, record, stack), own):
                    yield service_pb2.VerifyResponse(kind=kind, writer=path.stem, detail=detail)
        except (RollbookError, OSError) as error:
            yield service_pb2.VerifyResponse(kind="damage", writer=path.stem, detail=str(error))
    yield from (service_pb2.VerifyResponse(kind=kind, detail=detail) for kind, detail in _strays(unlisted))


def _check_listing(store: Store, project: str | None) -> Iterator[service_pb2.VerifyResponse]:
    projects = "[!_.]*" if project is None else path_name(project)
    folders = [folder for table in TABLES for folder in store.root.glob(f"{projects}/{table}/*")]
    recorded = set()
    for path in store.record_files(project, None):
        recorded.add((path.parents[2].name, path.parent.name))
        try:
            store.read_record(path)
        except (RollbookError, OSError) as error:
            yield service_pb2.VerifyResponse(kind="damage", writer=path.stem, detail=str(error))
    for folder in folders:
        if (folder.parents[1].name, folder.name) not in recorded:
            parts = [folder] if folder.suffix == ".parquet" else _parts_under(folder)
            yield from (service_pb2.VerifyResponse(kind=kind, detail=detail) for kind, detail in _strays(parts))


def _parts_under(folder: Path) -> list[Path]:
    return [path for path in files_under(folder) if path.suffix == ".parquet"]


def _strays(paths: Iterable[Path]) -> Iterator[_Finding]:
    for path in filter(Path.exists, sorted(paths)):
        yield "stray", f"{path} is in no writer's record, so tools that read the folder see rows that Rollbook does not"


def _check_writer(store: Store, writer: StoredWriter, parts: set[Path]) -> Iterator[_Finding]:
    # The journal before the record: a flush lists its parts before it removes their segment.
    may_be_flushing = bool(segments(store.journal_of(writer.record)))
    record = store.read_record(store.record_file(writer.record.writer)) or writer.record
    unlisted = parts - {store.part_file(record.writer, part) for part in record.parts}
    yield from _strays(unlisted - set(store.unlisted_parts(record) if may_be_flushing else ()))
    broken = [finding for part in record.parts for finding in _check_part(store.part_file(record.writer, part), part)]
    yield from broken
    losses = list(_check_batches(store, record))
    yield from losses
    for reason, count in sorted(writer.record.status.dropped.items()):
        yield "dropped", f"{reason}: {count:,}"
    if not broken:
        yield from _check_counts(writer, complete=not losses)
        if "steps" not in record.deleted_tables:
            yield from _check_episodes(writer)
        yield from _check_qtables(store, writer)


def _check_part(path: Path, part: runs_pb2.Part) -> Iterator[_Finding]:
    crc = size = 0
    try:
        with path.open("rb") as file:
            while block := file.read(4 * MIB):
                crc, size = zlib.crc32(block, crc), size + len(block)
    except FileNotFoundError:
        yield "missing", f"{path}, with {part.rows:,} rows of {part.table}, is gone"
    except OSError as error:
        yield "damage", f"{path} cannot be read: {error.strerror}"
    else:
        if (crc, size) != (part.crc32, part.size_bytes):
            yield "damage", f"{path}, with {part.rows:,} rows of {part.table}, fails its checksum"


def _check_batches(store: Store, flushed: runs_pb2.WriterRecord) -> Iterator[_Finding]:
    record = runs_pb2.WriterRecord()
    record.CopyFrom(flushed)
    damage: list[str] = []
    with contextlib.ExitStack() as stack:
        readers = []
        for path in segments(store.journal_of(record)):
            with contextlib.suppress(FileNotFoundError):
                readers.append(stack.enter_context(SegmentReader(path)))
        record = store.read_record(store.record_file(record.writer)) or record  # it has what was flushed meanwhile
        for reader in readers:
            deque(replay(reader, record), maxlen=0)
            damage += map(str, reader.damage)
    for loss in record.losses:
        which = f"batch {loss.first}" if loss.first == loss.last else f"batches {loss.first} to {loss.last}"
        yield {REFUSED: "refused", DAMAGED: "damage"}.get(loss.reason, "gap"), f"{which}: {loss.detail}"
    for place in dict.fromkeys(damage):
        if not any(place in loss.detail for loss in record.losses):
            yield "damage", place


def _read(writer: StoredWriter, table: str, columns: list[str]) -> Iterator[pa.Table]:
    return (rows for unit in writer.units(table) for rows in unit.read(columns, ()))


def _check_counts(writer: StoredWriter, complete: bool) -> Iterator[_Finding]:
    """A writer counts the rows that it sends. While it lives, its count may include some that are on their way."""
    record = writer.record
    for table in ("steps", "episodes"):
        sent, stored = getattr(record.status, table), sum(rows.num_rows for rows in _read(writer, table, ["episode"]))
        ended = complete and record.status.end in (runs_pb2.END_FINISHED, runs_pb2.END_FAILED)
        if sent and ended and stored != sent and table not in record.deleted_tables:
            yield "mismatch", f"the writer sent {sent:,} rows of {table}, and the store has {stored:,}"


def _check_episodes(writer: StoredWriter) -> Iterator[_Finding]:
    described = [
        rows.filter(rows["has_steps"])
        for rows in _read(writer, "episodes", [*_LIFE, "length", "total_reward", "has_steps"])
    ]
    if not described:
        return
    lives = pa.concat_tables(described)
    counts = lives.group_by(_LIFE).aggregate([([], "count_all")])
    yield from _disagreements(counts.filter(pc.greater(counts["count_all"], 1)), "have more than one row of episodes")
    sums = [_life_sums(rows) for rows in _read(writer, "steps", [*_LIFE, "action", "reward"])]
    if not sums:
        yield from _disagreements(lives, "have has_steps and no steps")
        return
    names = ("rows", "actions", "reward", "size")
    totals = pa.concat_tables(sums).group_by(_LIFE).aggregate([(name, "sum") for name in names])
    joined = lives.join(totals, _LIFE, join_type="left outer")
    rows, actions, reward, size = (joined[f"{name}_sum"].fill_null(0).to_numpy() for name in names)
    length, total = joined["length"].to_numpy(), joined["total_reward"].to_numpy()
    wrong_length = (rows == 0) | ((actions != length) & ((actions > 0) | (rows != length)))
    with np.errstate(invalid="ignore", over="ignore"):  # the two sums add in different orders, so they may round apart
        wrong_reward = np.isfinite(size) & ~(np.abs(reward - total) <= 1e-9 * size)
    yield from _disagreements(joined.filter(wrong_length), "have a length that their steps do not")
    yield from _disagreements(
        joined.filter(wrong_reward & ~wrong_length), "have a total_reward that their steps do not"
    )


def _life_sums(steps: pa.Table) -> pa.Table:
    reward = steps["reward"].fill_null(0.0)
    columns = {"actions": steps["action"].is_valid().cast(pa.int64()), "reward": reward, "size": pc.abs(reward)}
    numbers = pa.table({name: steps[name] for name in _LIFE} | columns)
    sums = numbers.group_by(_LIFE).aggregate([([], "count_all"), *((name, "sum") for name in columns)])
    return pa.table(
        {name: sums[name] for name in _LIFE}
        | {"rows": sums["count_all"]}
        | {name: sums[f"{name}_sum"] for name in columns}
    )


def _disagreements(lives: pa.Table, what: str) -> Iterator[_Finding]:
    if lives.num_rows:
        first = lives.select(_LIFE).sort_by([(name, "ascending") for name in _LIFE])[:_EXAMPLES].to_pylist()
        examples = "; ".join(f"{life['agent']} in episode {life['episode']} of {life['stream']}" for life in first)
        yield "mismatch", f"lives that {what}: {lives.num_rows:,}, such as {examples}"


def _check_qtables(store: Store, writer: StoredWriter) -> Iterator[_Finding]:
    own = writer.record.writer
    saved = {
        (row["agent"], row["version"])
        for rows in _read(writer, "qtables", ["agent", "version"])
        for row in rows.group_by(["agent", "version"]).aggregate([]).to_pylist()
    }
    if not saved:
        return
    for table in list_qtables(RunTables(FolderSource(store), own.project, own.run, superseded=True)):
        if table._key["writer"] == own.id:
            saved.discard((table._key["agent"], table._key["version"]))
            try:
                table._checked([])
            except RollbookError as error:
                yield "qtable", str(error)
    # A live writer may be sending the rest.
    for agent, version in sorted(saved) if writer.record.status.end else ():
        yield "qtable", f"the Q-table of {agent!r} that this writer saved as version {version} is not whole"
