"""How long a run had been training when it recorded a row.

Time passes while any of the run's calls of `init` trains. That is from its first stream in phase `train`, or without
one from the call, to the last episode or logged value of it or its workers that no resumed attempt has superseded. So
ranks that overlap count once, and neither the downtime between two attempts nor work that was done again counts at all.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbook._columns.column import Array
from rollbook._measures.numbering import Numbering
from rollbook._reading.source import find_runs
from rollbook._reading.stored_run import StoredRun, tables_of
from rollbook._store.arrow import to_numpy
from rollbook.v1 import runs_pb2

TIME_COLUMN = {"episodes": "ended_at", "metrics": "time"}


class _Moments(NamedTuple):
    """Who recorded some rows, at what time and at what step."""

    writer: Array  # its number
    time: Array  # microseconds, in the store's time
    step: Array

    @staticmethod
    def of(batches: Sequence[pa.RecordBatch], time: str, writers: Numbering) -> list["_Moments"]:
        return [
            _Moments(writers.of_column(rows["writer"]), to_numpy(rows[time].cast(pa.int64())), to_numpy(rows["step"]))
            for rows in batches
        ]

    @staticmethod
    def joined(pieces: Sequence["_Moments"]) -> "_Moments":
        return _Moments(*map(np.concatenate, zip(*pieces, strict=True)))

    def only(self, kept: Array) -> "_Moments":
        return _Moments(*(column[kept] for column in self))


def micros_of_training(run: StoredRun, rows: pa.Table, time: str) -> Array:
    """For each of `rows`, which have `writer`, `step` and the column that `time` names.

    In a run that has a stream in phase `train`, an `init` without one does not train. It may be an evaluator that works
    through the checkpoints a day later, so its rows lie at the time when training reached their step.
    """
    if not rows.num_rows:
        return np.empty(0, np.int64)
    numbering = Numbering()
    wanted = _Moments.of(rows.to_batches(), time, numbering)
    # A live run may have been resumed since `rows` were read, and they must have a time all the same.
    recorded = list(wanted)
    for table, column in TIME_COLUMN.items():
        for batch in run.scan(table, columns=["writer", column, "step"]):
            recorded += _Moments.of([batch], column, numbering)
    writers = _writers(run)
    inits = [_init_of(str(id), writers) for id in numbering.values]
    first_streams = _first_streams(run, writers)
    training = first_streams.keys() & inits or set(inits)
    trains = np.array([init in training for init in inits])

    asked, moments = _Moments.joined(wanted), _Moments.joined(recorded)
    moments = moments.only(trains[moments.writer])
    starts, ends = _periods(
        moments, inits, {init: _began(writers.get(init), first_streams.get(init)) for init in training}
    )
    micros = _elapsed(starts, ends, asked.time)
    if (is_apart := ~trains[asked.writer]).any():
        micros[is_apart] = _when_reached(moments.step, _elapsed(starts, ends, moments.time), asked.step[is_apart])
    return micros


def _writers(run: StoredRun) -> dict[str, runs_pb2.Writer]:
    found = find_runs(tables_of(run).source, run.project, run=run.id)
    return {writer.id: writer for summary in found for writer in summary.writers}


def _init_of(id: str, writers: Mapping[str, runs_pb2.Writer]) -> str:
    return (writers[id].parent or id) if id in writers else id


def _first_streams(run: StoredRun, writers: Mapping[str, runs_pb2.Writer]) -> dict[str, int]:
    """For each `init` that has a stream in phase `train`, when the first was created."""
    rows = run.scan("streams", columns=["writer", "created_at"], phase="train").read_all()
    streams = zip(rows["created_at"].cast(pa.int64()).to_pylist(), rows["writer"].to_pylist(), strict=True)
    return {_init_of(id, writers): created for created, id in sorted(streams, reverse=True)}


def _began(init: runs_pb2.Writer | None, first_stream: int | None) -> int:
    """0 if that is not known, since a client in another language need not send either time."""
    called = init.started_at_micros + init.skew_micros if init is not None and init.started_at_micros else 0
    return max(called, first_stream or 0)


def _periods(moments: _Moments, inits: Sequence[str], began: Mapping[str, int]) -> tuple[Array, Array]:
    """The starts and the ends of the periods of training, in order. None overlaps another."""
    first, last = np.full(len(inits), np.iinfo(np.int64).max), np.full(len(inits), np.iinfo(np.int64).min)
    np.minimum.at(first, moments.writer, moments.time)
    np.maximum.at(last, moments.writer, moments.time)
    spans: dict[str, tuple[int, int]] = {}
    for init, start, end in zip(inits, first.tolist(), last.tolist(), strict=True):
        if start > end:
            continue
        start = min(start, began[init] or start)  # the values of an imported run are older than its writer
        known = spans.get(init, (start, end))
        spans[init] = min(start, known[0]), max(end, known[1])
    starts, ends = np.array(sorted(spans.values()), np.int64).T
    ends = np.maximum.accumulate(ends)
    return np.append(starts[0], np.maximum(starts[1:], ends[:-1])), ends


def _elapsed(starts: Array, ends: Array, times: Array) -> Array:
    lengths = ends - starts
    period = (np.searchsorted(starts, times, "right") - 1).clip(0)
    elapsed: Array = (np.cumsum(lengths) - lengths)[period] + np.clip(times - starts[period], 0, lengths[period])
    return elapsed


def _when_reached(steps: Array, micros: Array, wanted: Array) -> Array:
    """When the clock first came to each of `wanted`. Between two of `steps` it is taken to rise evenly."""
    order = np.argsort(micros, kind="stable")
    reached, first = np.unique(np.maximum.accumulate(np.append(0, steps[order])), return_index=True)
    found: Array = np.rint(np.interp(wanted, reached, np.append(0, micros[order])[first]))
    return found
