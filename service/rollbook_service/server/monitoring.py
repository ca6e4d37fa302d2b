"""The service's Prometheus metrics. docs/monitoring.md lists them."""

import contextlib
import math
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollbook._base.errors import RollbookError
from rollbook._protocol.batches import DecodedMessage
from rollbook._reading.run_tables import RunTables
from rollbook._reading.source import Source
from rollbook.v1 import runs_pb2
from rollbook_service.ingest.observer import Observer
from rollbook_service.memory import Memory
from rollbook_service.server.live_run import FORGET_SECONDS, LiveRun

MOST_RUNS = 1000
_MOST_PROJECTS = 1000
_OTHER_PROJECTS = "(others)"
_MOST_INCIDENTS = 1000
_ACK_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_FLUSH_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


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
        self._source: Callable[[], Source] | None = None
        self._lookups: dict[LiveRun, Future[None]] = {}  # of unknown streams, while they are under way
        self._lookup_thread = ThreadPoolExecutor(1, "rollbook-monitor")  # A scrape must not wait for a bucket.
        self._lock = threading.Lock()
        self._runs: dict[tuple[str, str], LiveRun] = {}
        # These outlast their runs: one that diverges often dies before the next scrape. The oldest comes first.
        self._incidents: dict[tuple[str, str, str], float] = {}
        self._projects: set[str] = set()
        self._rows = defaultdict[tuple[str, str], int](int)  # by project and table; the library's counter is slow
        batches = Counter("rollbook_batches", "Batches, by what became of them.", ["result"], registry=registry)
        self._batches = {result: batches.labels(result) for result in ("stored", "duplicate", "refused", "failed")}
        self._ack = Histogram(
            "rollbook_ack_seconds", "Time from a batch to its acknowledgement.", buckets=_ACK_BUCKETS, registry=registry
        )
        self._flush = Histogram(
            "rollbook_flush_seconds", "Time to turn a segment into Parquet.", buckets=_FLUSH_BUCKETS, registry=registry
        )
        self._failures = Counter("rollbook_flush_failures", "Flushes that failed and are retried.", registry=registry)
        self._unforwarded = Counter(
            "rollbook_forward_failures", "Calls whose owner did not answer.", ["journal"], registry=registry
        )
        self._writers = Gauge("rollbook_writers", "Writers that are connected.", registry=registry)
        self._unforwarded.labels("")  # so that a healthy server shows 0, and not no data
        ProcessCollector(registry=registry)
        registry.register(self)

    def watch_journal(self, folder: Path, size_bytes: Callable[[], int]) -> None:
        size = Gauge("rollbook_journal_bytes", "Durable bytes that are not yet Parquet.", registry=self._registry)
        free = Gauge("rollbook_disk_free_bytes", "Free space on the journal's disk.", registry=self._registry)
        disk = Gauge("rollbook_disk_size_bytes", "The size of the journal's disk.", registry=self._registry)
        size.set_function(size_bytes)
        free.set_function(lambda: _disk_bytes(folder, "free"))
        disk.set_function(lambda: _disk_bytes(folder, "total"))

    def watch_backlog(self, waiting_bytes: Callable[[], int]) -> None:
        description = "Bytes in the journals of writers whose flush is due."
        Gauge("rollbook_backlog_bytes", description, registry=self._registry).set_function(waiting_bytes)

    def watch_memory(self, memory: Memory) -> None:
        used = Gauge("rollbook_memory_claimed_bytes", "Claimed of --memory, by use.", ["use"], registry=self._registry)
        waiting = Gauge("rollbook_memory_waiting", "Work that waits for memory.", ["use"], registry=self._registry)
        for use, pool in memory.pools.items():
            used.labels(use).set_function(partial(getattr, pool, "used"))
            waiting.labels(use).set_function(partial(getattr, pool, "waiting"))

    def watch_store(self, source: Callable[[], Source]) -> None:
        """Say where to look up the streams that were described before this server started."""
        self._source = source

    def close(self) -> None:
        """Look up no more streams. It waits for a lookup that has begun."""
        self._lookup_thread.shutdown(cancel_futures=True)

    def connected(self, writer: runs_pb2.Writer) -> None:
        self._writers.inc()
        self._forget_if_deleted((writer.project, writer.run))  # a new run under its id counts from zero

    def disconnected(self, writer: runs_pb2.Writer) -> None:
        self._writers.dec()

    def stored(self, writer: runs_pb2.Writer, status: runs_pb2.WriterStatus, rows: Sequence[DecodedMessage]) -> None:
        key = (writer.project, writer.run)
        with self._lock:
            if len(self._projects) < _MOST_PROJECTS:
                self._projects.add(writer.project)
            project = writer.project if writer.project in self._projects else _OTHER_PROJECTS
            for message in rows:
                self._rows[project, message.table] += max(message.size, message.table == "qtables")
            if key not in self._runs and len(self._runs) >= MOST_RUNS:
                return
            now = self._now()
            if key not in self._runs:
                self._runs[key] = LiveRun(writer, now)
            self._note(key, self._runs[key].hear(writer, status, rows, now), now)
            if self._runs[key].has_ended:
                del self._runs[key]

    def answered(self, result: str, seconds: float) -> None:
        self._batches[result].inc()
        self._ack.observe(seconds)

    def forward_failed(self, journal: str) -> None:
        self._unforwarded.labels(journal).inc()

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
            now = self._now()
            for key, run in self._runs.items():
                self._note(key, run.give_up_on_silent_writers(now), now)
            self._runs = {key: run for key, run in self._runs.items() if not run.has_ended}
            self._incidents = {key: at for key, at in self._incidents.items() if now - at < FORGET_SECONDS}
            self._start_lookups()
            runs, incidents = list(self._runs.items()), list(self._incidents.items())
            received = CounterMetricFamily("rollbook_rows_received", "Rows made durable.", labels=["project", "table"])
            for key, count in self._rows.items():
                received.add_metric(key, count)
        yield received
        for kind, name, attribute, description in (
            (CounterMetricFamily, "steps", "steps", "Rows of steps received for a live run."),
            (CounterMetricFamily, "episodes", "episodes", "Rows of episodes received for a live run."),
            (CounterMetricFamily, "nonfinite", "nonfinite", "Rewards and logged values that were NaN or infinite."),
            (CounterMetricFamily, "dropped", "dropped", "What a live run's writers could not record."),
            (GaugeMetricFamily, "score", "score", "Smoothed score of a live run's training episodes."),
            (GaugeMetricFamily, "score_stddev", "score_stddev", "Standard deviation of the episodes in that score."),
            (GaugeMetricFamily, "transformed_reward", "transformed_reward", "As the score, for transformed rewards."),
            (GaugeMetricFamily, "last_seen_timestamp_seconds", "last_seen", "When a live run was last heard."),
        ):
            family = kind(f"rollbook_run_{name}", description, labels=["project", "run"])
            for key, run in runs:
                if (value := getattr(run, attribute)) is not None:
                    family.add_metric(key, value)
            yield family
        latest = GaugeMetricFamily(
            "rollbook_incident_timestamp_seconds",
            "When a run last had a value that was not finite, dropped something, failed, was lost or exited.",
            labels=["project", "run", "kind"],
        )
        for labels, at in incidents:
            latest.add_metric(labels, at)
        yield latest

    def _start_lookups(self) -> None:
        self._lookups = {run: lookup for run, lookup in self._lookups.items() if not lookup.done()}
        for run in self._runs.values():
            if self._source is None:
                run.learn(run.unknown_streams, transformed=set())
            elif run.unknown_streams and run not in self._lookups:
                streams = run.unknown_streams.copy()
                self._lookups[run] = self._lookup_thread.submit(self._look_up, self._source, run, streams)

    def _look_up(self, source: Callable[[], Source], run: LiveRun, streams: set[str]) -> None:
        """If the store cannot be read, the streams stay unknown, and the next scrape tries again."""
        pieces = RunTables(source(), run.first.project, run.first.run, superseded=True).scan(
            "streams", ["stream", "transformed"], {}
        )
        transformed = {row["stream"] for piece in pieces for row in piece.to_pylist() if row["transformed"]}
        with self._lock:
            run.learn(streams, transformed)

    def _note(self, key: tuple[str, str], kinds: Sequence[str], now: float) -> None:
        for kind in kinds:
            self._incidents.pop((*key, kind), None)
            self._incidents[(*key, kind)] = now
            if len(self._incidents) > _MOST_INCIDENTS:
                del self._incidents[next(iter(self._incidents))]

    def _forget_if_deleted(self, key: tuple[str, str]) -> None:
        """The store is asked, because a run may be deleted in the folder, without a word to this server."""
        with contextlib.suppress(OSError, RollbookError):  # ingest reports a tombstone that cannot be read
            if (run := self._runs.get(key)) is not None and self._is_deleted(run.first):
                with self._lock:
                    if self._runs.get(key) is run:
                        del self._runs[key]


def _disk_bytes(folder: Path, which: str) -> float:
    try:
        return float(getattr(shutil.disk_usage(folder), which))
    except OSError:  # the other metrics matter most when the disk is gone
        return math.nan
