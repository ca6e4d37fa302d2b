"""What a store makes of a writer that calls: how its time relates to the run's, and whether it comes too late.

A writer's *skew* is what readers add to its times to get the store's. A server measures it when it is called from the
writer's own host, and under a second counts as none. On a folder it is what it takes for the writer to start after all
that the run has reached, and after its id's deletion. A writer that neither applies to has the skew of the process
that it is a fork or a copy of, if that is on the same host.
"""

import contextlib
from collections import deque

from rollbook._base.errors import RollbookError
from rollbook._base.times import SILENCE_SECONDS, now_micros
from rollbook._log.replay import replay
from rollbook._reading.unflushed import Unflushed
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import Store
from rollbook._transport.interface import TurnedAway
from rollbook.v1 import runs_pb2, service_pb2

_UNCOMPARED_MICROS = 300_000_000  # by which two hosts' times may differ if nothing has compared them


class RunEnded(TurnedAway):
    """A copy was unpickled after its original had ended."""

    def __init__(self) -> None:
        super().__init__(service_pb2.TurnedAway.REASON_RUN_ENDED)


def must_be_known(store: Store, hello: service_pb2.Hello) -> bool:
    """Whether a writer that the store does not know has its earlier batches in another store."""
    return hello.acknowledged > 0 and hello.place != store.place


def completed(first: runs_pb2.Writer, later: runs_pb2.Writer) -> runs_pb2.Writer:
    """`first`, with the fields that only `later` has. A server of an older release leaves out what it does not know."""
    writer = runs_pb2.Writer()
    writer.CopyFrom(later)
    writer.ClearField("run_user")  # whose the run is was settled when the writer first came
    writer.MergeFrom(first)
    writer.owner = first.owner
    writer.tags[:] = first.tags or later.tags  # merging has joined the two lists
    return writer


def as_known(store: Store, writer: runs_pb2.Writer, stored: runs_pb2.WriterRecord | None) -> runs_pb2.Writer:
    """The writer with all that the store knows of it. A copy without a skew may get one from its original."""
    writer = completed(writer if stored is None else stored.writer, writer)
    if stored is None and not writer.HasField("skew_micros") and (record := _original(store, writer)) is not None:
        original = record.writer
        if original.host == writer.host:
            if original.HasField("skew_micros"):
                writer.skew_micros = original.skew_micros
        elif (early := original.started_at_micros + original.skew_micros - writer.started_at_micros) > 0:
            writer.skew_micros = early
    return writer


def is_late_copy(store: Store, writer: runs_pb2.Writer) -> bool:
    """Whether it was unpickled after its original had ended. Its rows are discarded if so, so a doubt counts as no."""
    record = _original(store, writer) if writer.HasField("unpickled_at_micros") else None
    if record is None or not record.status.end:
        return False
    ended_at, original = _reached(record), record.writer
    if record.status.end == runs_pb2.END_LOST:  # it lived on for a while after its last batch
        ended_at += int(SILENCE_SECONDS * 1e6)
    if original.host != writer.host and not (original.HasField("skew_micros") and writer.HasField("skew_micros")):
        ended_at += _UNCOMPARED_MICROS
    skew = (
        writer.skew_micros if writer.HasField("skew_micros") or original.host != writer.host else original.skew_micros
    )
    return writer.unpickled_at_micros + skew > ended_at


def skew_in_folder(store: Store, writer: runs_pb2.Writer) -> int:
    """For a writer that has only just begun, where there is no server to tell the time.

    What the run has already reached cannot lie in the future. If it seems to, this host is behind.
    """
    original = _original(store, writer)
    if original is not None:  # a pool may make thousands of copies, so each looks no further
        others, skew = [original], original.writer.skew_micros if original.writer.host == writer.host else 0
    else:
        keys = [key for key in store.record_keys(writer.project, writer.run) if key != store.record_key(writer)]
        others, skew = [record for key in keys if (record := _latest(store, key)) is not None], 0
    tombstone = store.read_tombstone(writer) or runs_pb2.Tombstone()
    reached = max([tombstone.deleted_at_micros, *map(_reached, others)])
    if reached <= now_micros() + skew:
        return skew
    has_ended = original is not None and original.status.end
    return reached + 1 - ((has_ended and writer.unpickled_at_micros) or writer.started_at_micros)


def _original(store: Store, writer: runs_pb2.Writer) -> runs_pb2.WriterRecord | None:
    if not (writer.parent.isascii() and writer.parent.isalnum() and len(writer.parent) <= 32):
        return None
    return _latest(store, store.record_key(runs_pb2.Writer(project=writer.project, run=writer.run, id=writer.parent)))


def _latest(store: Store, key: str) -> runs_pb2.WriterRecord | None:
    """Another writer's record, with what its journal adds if that is within reach. None if it is damaged."""
    try:
        if (found := store.read_record(key)) is None or found.status.end:
            return found
        with contextlib.ExitStack() as stack:
            # The segments first, since a flush writes the record before it removes one.
            segments = Unflushed(store).open(found, stack) or []
            record = runs_pb2.WriterRecord()
            record.CopyFrom(store.read_record(key) or found)
            for segment in segments:
                deque(replay(segment, record, rows=False), maxlen=0)
        return record
    except StoreUnavailable:
        raise
    except (RollbookError, OSError):
        return None


def _reached(record: runs_pb2.WriterRecord) -> int:
    """The writer's last sign of life, in the store's time."""
    writer, status = record.writer, record.status
    return max(writer.started_at_micros, status.time_micros) + (status.skew_micros or writer.skew_micros)
