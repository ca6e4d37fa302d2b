"""A run, summed up from its writers: its state, what it lost, and its size."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rollbook._base.times import SILENCE_SECONDS
from rollbook._protocol.activity import Activity
from rollbook._reading.configs import changed_keys, run_config
from rollbook._reading.labels import set_labels
from rollbook._reading.lifetimes import Lifetime, lifetimes_of
from rollbook._reading.writers import StoredWriter
from rollbook._store.pages import flushed_rows, lost_batches
from rollbook.v1 import runs_pb2

WRITERS_LOST = "writers lost"
HALF_DELETED = "its deletion has not been finished; delete it again"
# The first of these ends that the latest attempt has gives the state.
_STATES = {
    runs_pb2.END_FAILED: runs_pb2.RUN_STATE_FAILED,
    runs_pb2.END_LOST: runs_pb2.RUN_STATE_LOST,
    runs_pb2.END_EXITED: runs_pb2.RUN_STATE_EXITED,
    runs_pb2.END_FINISHED: runs_pb2.RUN_STATE_FINISHED,
}


def summarise(writers: Sequence[StoredWriter], edits: Mapping[str, runs_pb2.Edit], now_micros: int) -> runs_pb2.Run:
    """The run that `writers` make up, with its `edits` by field."""
    lifetimes = lifetimes_of([writer.record for writer in writers])
    at_work = _at_work(lifetimes)
    records, first = [lifetime.record for lifetime in lifetimes], lifetimes[0].writer
    dropped = Counter({WRITERS_LOST: count} if (count := len(lost_workers(writers, now_micros))) else {})
    for record in records:
        dropped.update(record.status.dropped)
        dropped.update(lost_batches(record))
    config, left_out = run_config(lifetimes)
    if left_out:
        dropped["config values"] += left_out
    run = runs_pb2.Run(
        project=first.project,
        id=first.run,
        user=next((record.writer.run_user for record in records if record.writer.HasField("run_user")), first.user),
        config=config,
        changed_keys=changed_keys(lifetimes),
        state=runs_pb2.RUN_STATE_RUNNING,
        started_at_micros=lifetimes[0].started if first.started_at_micros else records[0].heard_at_micros,
        heard_at_micros=max(record.heard_at_micros for record in records),
        dropped=dropped,
        steps=sum(_rows(record, "steps") for record in records),
        episodes=sum(_rows(record, "episodes") for record in records),
        size_bytes=sum(writer.size_bytes for writer in writers),
        writers=[lifetime.writer for lifetime in lifetimes],
        writer_count=len(writers),
        down_micros=_down_micros(at_work),
    )
    set_labels(run, edits)
    if not any(is_live(writer, now_micros) for writer in writers):
        ends = {_end(lifetime.record) for lifetime in _latest_attempt(lifetimes)}
        run.state = next(state for end, state in _STATES.items() if end in ends)
        run.ended_at_micros = max(lifetime.last for lifetime in at_work)
    return run


def lost_workers(writers: Sequence[StoredWriter], now_micros: int) -> list[StoredWriter]:
    """The forks and copies that vanished, and so may have taken their last steps with them."""
    return [
        writer
        for writer in writers
        if writer.record.writer.parent and _end(writer.record) == runs_pb2.END_LOST and not is_live(writer, now_micros)
    ]


def _at_work(lifetimes: Sequence[Lifetime]) -> list[Lifetime]:
    """Without those that only added a file after their original was last heard, as `rollbook render --save` does."""
    ends = {lifetime.writer.id: lifetime.last for lifetime in lifetimes}
    return [
        lifetime
        for lifetime in lifetimes
        if lifetime.started <= ends.get(lifetime.writer.parent, lifetime.started)
        or Activity.of(lifetime.writer, lifetime.record.status) != Activity()
    ] or list(lifetimes)


def _down_micros(lifetimes: Sequence[Lifetime]) -> int:
    down, alive_until = 0, None
    for lifetime in lifetimes:
        if lifetime.writer.started_at_micros:
            down += 0 if alive_until is None else max(lifetime.started - alive_until, 0)
            alive_until = max(alive_until or lifetime.started, lifetime.started, lifetime.last)
    return down


def _latest_attempt(lifetimes: Sequence[Lifetime]) -> list[Lifetime]:
    """The calls of `init` whose ends decide the run's state.

    A call begins a new attempt if it resumes, or if all before it have ended. `Activity.replaces` then says which of
    those that have ended it replaces.
    """
    inits = [lifetime for lifetime in lifetimes if not lifetime.writer.parent] or lifetimes
    has_trained = any(lifetime.activity.trained for lifetime in lifetimes)
    attempt: list[Lifetime] = []
    ended_at = 0
    for init in inits:
        if init.resume_step is not None or ended_at < init.started:
            attempt = [
                one
                for one in attempt
                if one.last >= init.started or not init.activity.replaces(one.activity, run_has_trained=has_trained)
            ]
        attempt.append(init)
        ended_at = max(ended_at, init.last)
    return attempt


def _end(record: runs_pb2.WriterRecord) -> "runs_pb2.End":
    """How a writer that is not live has ended."""
    return record.status.end or runs_pb2.END_LOST


def is_live(writer: StoredWriter, now_micros: int) -> bool:
    record = writer.record
    # Without its journal, the next news of a live writer is its next flush.
    expected_at = max(record.heard_at_micros, 0 if writer.is_whole else record.due_at_micros)
    return not record.status.end and now_micros - expected_at <= SILENCE_SECONDS * 1e6


def _rows(record: runs_pb2.WriterRecord, table: str) -> int:
    """The writer's own count covers what is still in the journal."""
    sent: int = 0 if table in record.deleted_tables else getattr(record.status, table)
    return max(sent, flushed_rows(record, table))
