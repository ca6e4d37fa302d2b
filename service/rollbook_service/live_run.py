"""What one server has heard of a run that is recording: the figures behind its Prometheus series."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollbook._formats.batches import Rows
from rollbook._formats.column import Array, element_counts
from rollbook._formats.scores import smoothed
from rollbook.v1 import runs_pb2

FORGET_SECONDS = 3600.0  # a silent run keeps its series for this long, so that an alert can see the silence
_SILENCE_SECONDS = 60.0  # after which a reader no longer calls a run `running`
_SETTLED_EPISODES = 60  # by then the first episode has under 5% of the weight in the smoothed score
_BAD_ENDS = {runs_pb2.END_FAILED: "failed", runs_pb2.END_LOST: "lost"}


class _Score:
    """The smoothed score, and the variance of the episodes about it, with the same weights."""

    def __init__(self, is_raw: bool) -> None:
        self.is_raw = is_raw
        self.count = 0
        self.mean: float | None = None
        self.variance: float | None = None

    def add(self, scores: Array, episodes: Array) -> None:
        """Lives of one episode count once, by their mean: a team that shares a reward is one sample, not several."""
        finite = np.isfinite(scores)
        scores, episodes = scores[finite], episodes[finite]
        if len(set(episodes.tolist())) < len(episodes):
            _, group, lives = np.unique(episodes, return_inverse=True, return_counts=True)
            scores = np.bincount(group, scores / lives[group])
        if (mean := smoothed(self.mean, scores)) is None:
            return
        shift = 0.0 if self.mean is None else self.mean - mean
        about_mean = (self.variance or 0.0) + shift * shift
        with np.errstate(over="ignore"):
            squares = np.square(scores - mean)
        # A square that overflows would stay for ever.
        self.variance = smoothed(about_mean if math.isfinite(about_mean) else None, squares)
        self.mean = mean
        self.count += len(scores)


@dataclass
class _OpenWriter:
    heard_at: float
    dropped: int


class LiveRun:
    def __init__(self, writer: runs_pb2.Writer, now: float) -> None:
        # As much of its first writer as a tombstone is held against.
        known = ("project", "run", "id", "parent", "started_at_micros")
        self.first = runs_pb2.Writer(**{name: getattr(writer, name) for name in known})
        self.last_seen = now
        self.steps = self.episodes = self.nonfinite = self.dropped = 0
        self._score = _Score(is_raw=False)
        self._writers: dict[str, _OpenWriter] = {}
        self._deciding: str | None = None  # the writer without a parent that was heard last

    @property
    def score(self) -> float | None:
        return self._score.mean

    @property
    def score_stddev(self) -> float | None:
        """None until there have been enough episodes to trust it and the score."""
        variance = self._score.variance
        return None if variance is None or self._score.count < _SETTLED_EPISODES else math.sqrt(variance)

    @property
    def has_ended(self) -> bool:
        return not self._writers

    def hear(
        self, writer: runs_pb2.Writer, status: runs_pb2.WriterStatus, rows: Sequence[Rows], now: float
    ) -> list[str]:
        """Take in one batch, and return the kinds of incident that it shows."""
        steps, episodes, nonfinite = self.steps, self.episodes, self.nonfinite
        for message in rows:
            self._add(message)
        # With `sample`, a NaN reward may show only in its episode's total.
        incidents = ["nonfinite"] if self.nonfinite > nonfinite or any(map(_has_nonfinite_total, rows)) else []

        known = self._writers.pop(writer.id, None)
        before = known.dropped if known else 0
        dropped = max(before, sum(status.dropped.values()))
        self.dropped += dropped - before
        # A status holds totals. Those of a writer that began on another server, or before a restart, are old news.
        began_elsewhere = not known and (
            status.steps > self.steps - steps or status.episodes > self.episodes - episodes
        )
        if dropped > before and not began_elsewhere:
            incidents.append("dropped")

        self.last_seen = now
        if not status.end:
            self._writers[writer.id] = _OpenWriter(now, dropped)
        if not writer.parent:
            self._deciding = writer.id
            if status.end in _BAD_ENDS:
                incidents.append(_BAD_ENDS[status.end])
        return incidents

    def give_up_on_silent_writers(self, now: float) -> None:
        """Only the silence of the writer that decides the run's state is an alarm.

        An attempt that was killed and then resumed to its end is none, nor is a worker that was killed with its pool.
        """
        if not any(now - writer.heard_at < _SILENCE_SECONDS for writer in self._writers.values()):
            self._writers = {id: writer for id, writer in self._writers.items() if id == self._deciding}
        self._writers = {id: writer for id, writer in self._writers.items() if now - writer.heard_at < FORGET_SECONDS}

    def _add(self, rows: Rows) -> None:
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
        if raw.count and not self._score.is_raw:
            self._score = _Score(is_raw=True)
        column = raw if self._score.is_raw else rows.columns["total_reward"]
        completed = element_counts(outcome) != len("interrupted")  # the three outcomes differ in length
        kept = completed[column.rows]
        self._score.add(column.data[kept], rows.columns["episode"].data[column.rows][kept])


def _has_nonfinite_total(rows: Rows) -> bool:
    return rows.table == "episodes" and not np.isfinite(rows.columns["total_reward"].data).all()
