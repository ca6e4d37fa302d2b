"""The service's Prometheus metrics. docs/service.md lists them."""

import contextlib
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollbook._errors import RollbookError
from rollbook._formats.batches import Rows
from rollbook._formats.column import element_counts
from rollbook._formats.scores import smoothed
from rollbook.v1 import runs_pb2
from rollbook_service.observer import Observer

MOST_RUNS = 1000
_MOST_PROJECTS = 1000
_OTHER_PROJECTS = "(others)"
_FORGET_SECONDS = 3600.0  # a silent run keeps its series for this long, so that an alert can see the silence
_ACK_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_FLUSH_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


@dataclass
class _LiveRun:
    last_seen: float
    first: runs_pb2.Writer  # as much of its first writer as a tombstone is held against
    writers: dict[str, int] = field(default_factory=dict)  # those that have not ended, with their drops so far
    steps: int = 0
    episodes: int = 0
    nonfinite: int = 0
    dropped: int = 0
    score: float | None = None
    has_raw_scores: bool = False

    def add(self, rows: Rows) -> None:
        if rows.table in ("steps", "metrics"):
            numbers = rows.columns["reward" if rows.table == "steps" else "value"].data
            self.nonfinite += len(numbers) - int(np.isfinite(numbers).sum())
        if rows.table == "steps":
            self.steps += rows.size
        elif rows.table == "episodes" and rows.size:
            self.episodes += rows.size
            if rows.message.phase == "train":
                self._add_scores(rows)

    def _add_scores(self, rows: Rows) -> None:
        outcome, raw = rows.columns["outcome"], rows.columns["raw_reward"]
        if raw.count and not self.has_raw_scores:
            self.has_raw_scores, self.score = True, None
        column = raw if self.has_raw_scores else rows.columns["total_reward"]
        completed = element_counts(outcome) != len("interrupted")  # the three outcomes differ in length
        self.score = smoothed(self.score, column.data[completed[column.rows]])


class Monitor(Observer, Collector):
    def __init__(
        self,
        registry: CollectorRegistry,
        now: Callable[[], float] = time.time,
        is_deleted: Callable[[runs_pb2.Writer], bool] = lambda writer: False,
    ) -> None:
        self._registry = registry
        self._now = now
        self._is_deleted = is_deleted
        self._lock = threading.Lock()
        self._runs: dict[tuple[str, str], _LiveRun] = {}
        self._projects: set[str] = set()
        self._rows = Counter("rollbook_rows_received", "Rows made durable.", ["project", "table"], registry=registry)
        self._batches = Counter("rollbook_batches", "Batches, by what became of them.", ["result"], registry=registry)
        self._ack = Histogram(
            "rollbook_ack_seconds", "Time from a batch to its acknowledgement.", buckets=_ACK_BUCKETS, registry=registry
        )
        self._flush = Histogram(
            "rollbook_flush_seconds", "Time to turn a segment into Parquet.", buckets=_FLUSH_BUCKETS, registry=registry
        )
        self._failures = Counter("rollbook_flush_failures", "Flushes that failed and are retried.", registry=registry)
        self._writers = Gauge("rollbook_writers", "Writers that are connected.", registry=registry)
        for result in ("stored", "duplicate", "refused", "failed"):
            self._batches.labels(result)
        ProcessCollector(registry=registry)
        registry.register(self)

    def watch_journal(self, folder: Path, size_bytes: Callable[[], int]) -> None:
        size = Gauge("rollbook_journal_bytes", "Durable bytes that are not yet Parquet.", registry=self._registry)
        free = Gauge("rollbook_disk_free_bytes", "Free space on the journal's disk.", registry=self._registry)
        size.set_function(size_bytes)
        free.set_function(lambda: _free_bytes(folder))

    def connected(self, writer: runs_pb2.Writer) -> None:
        self._writers.inc()
        self._forget_if_deleted((writer.project, writer.run))  # a new run under its id counts from zero

    def disconnected(self, writer: runs_pb2.Writer) -> None:
        self._writers.dec()

    def stored(self, writer: runs_pb2.Writer, status: runs_pb2.WriterStatus, rows: Sequence[Rows]) -> None:
        key = (writer.project, writer.run)
        with self._lock:
            if len(self._projects) < _MOST_PROJECTS:
                self._projects.add(writer.project)
            project = writer.project if writer.project in self._projects else _OTHER_PROJECTS
            for message in rows:
                self._rows.labels(project, message.table).inc(max(message.size, message.table == "qtables"))
            if key not in self._runs and len(self._runs) >= MOST_RUNS:
                return
            if key not in self._runs:
                known = {
                    name: getattr(writer, name) for name in ("project", "run", "id", "parent", "started_at_micros")
                }
                self._runs[key] = _LiveRun(self._now(), runs_pb2.Writer(**known))
            run = self._runs[key]
            run.last_seen = self._now()
            for message in rows:
                run.add(message)
            before = run.writers.get(writer.id, 0)
            run.writers[writer.id] = max(before, sum(status.dropped.values()))
            run.dropped += run.writers[writer.id] - before
            if status.end:
                del run.writers[writer.id]
            if not run.writers:
                del self._runs[key]

    def answered(self, result: str, seconds: float) -> None:
        self._batches.labels(result).inc()
        self._ack.observe(seconds)

    def flushed(self, seconds: float) -> None:
        self._flush.observe(seconds)

    def flush_failed(self) -> None:
        self._failures.inc()

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            keys = list(self._runs)
        for key in keys:
            self._forget_if_deleted(key)
        with self._lock:
            self._runs = {key: run for key, run in self._runs.items() if self._now() - run.last_seen < _FORGET_SECONDS}
            runs = list(self._runs.items())
        for kind, name, attribute, description in (
            (CounterMetricFamily, "steps", "steps", "Rows of steps received for a live run."),
            (CounterMetricFamily, "episodes", "episodes", "Rows of episodes received for a live run."),
            (CounterMetricFamily, "nonfinite", "nonfinite", "Rewards and logged values that were NaN or infinite."),
            (CounterMetricFamily, "dropped", "dropped", "What a live run's writers could not record."),
            (GaugeMetricFamily, "score", "score", "Smoothed score of a live run's training episodes."),
            (GaugeMetricFamily, "last_seen_timestamp_seconds", "last_seen", "When a live run was last heard."),
        ):
            family = kind(f"rollbook_run_{name}", description, labels=["project", "run"])
            for key, run in runs:
                if (value := getattr(run, attribute)) is not None:
                    family.add_metric(key, value)
            yield family

    def _forget_if_deleted(self, key: tuple[str, str]) -> None:
        """The store is asked, because a run may be deleted in the folder, without a word to this server."""
        with contextlib.suppress(OSError, RollbookError):  # ingest reports a tombstone that cannot be read
            if (run := self._runs.get(key)) is not None and self._is_deleted(run.first):
                with self._lock:
                    if self._runs.get(key) is run:
                        del self._runs[key]


def _free_bytes(folder: Path) -> float:
    try:
        return shutil.disk_usage(folder).free
    except OSError:  # the other metrics matter most when the disk is gone
        return math.nan
