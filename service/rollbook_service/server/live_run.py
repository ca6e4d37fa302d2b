"""What one server has heard of a run that is recording: the figures behind its Prometheus series."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollbook._base.times import SILENCE_SECONDS
from rollbook._columns.column import Array, element_counts
from rollbook._columns.recent_score import smoothed
from rollbook._protocol.activity import Activity
from rollbook._protocol.batches import DecodedMessage
from rollbook.v1 import runs_pb2

FORGET_SECONDS = 3600.0  # a silent run keeps its series for this long, so that an alert can see the silence
_SETTLED_EPISODES = 60  # by then the first episode has under 5% of the weight in the smoothed score
_BAD_ENDS = {runs_pb2.END_FAILED: "failed", runs_pb2.END_LOST: "lost"}


class _Score:
    """The smoothed score, and the variance of the episodes about it, with the same weights."""

    def __init__(self, is_raw: bool) -> None:
        self.is_raw = is_raw
        self.streams: set[str] = set()  # whose episodes are in it
        self.count = 0
        self.mean: float | None = None
        self.variance: float | None = None

    def add(self, scores: Array, episodes: Array) -> None:
        """Lives of one episode count once, by their mean: a team that shares a reward is one sample, not several."""
        if np.count_nonzero(finite := np.isfinite(scores)) < len(scores):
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
    is_copy: bool
    batch: int  # its latest, counted over the run


class LiveRun:
    def __init__(self, writer: runs_pb2.Writer, now: float) -> None:
        # As much of its first writer as a tombstone is held against.
        known = ("project", "run", "id", "parent", "started_at_micros")
        self.first = runs_pb2.Writer(**{name: getattr(writer, name) for name in known})
        self.last_seen = now
        self.steps = self.episodes = self.nonfinite = self.dropped = 0
        self._scores = {is_transformed: _Score(is_raw=False) for is_transformed in (False, True)}
        self._writers: dict[str, _OpenWriter] = {}
        self._is_transformed: dict[str, bool] = {}  # by stream
        # These have episodes in the score, but were described before this server heard the run, as before a restart.
        self.unknown_streams: set[str] = set()
        self._batches = 0
        # These three are by the id of a writer that `init` made.
        self._first_batches: dict[str, int] = {}
        self._bad_ends: dict[str, tuple[str, int]] = {}  # the kind of incident, and its batch
        self._activities = defaultdict[str, Activity](Activity)  # its own, and those of its copies
        self._lost_workers: set[str] = set()

    @property
    def score(self) -> float | None:
        """None while it may hold transformed rewards, which is until `learn` has settled the unknown streams."""
        return None if self.unknown_streams else self._scores[False].mean

    @property
    def score_stddev(self) -> float | None:
        """None until there have been enough episodes to trust it and the score."""
        score = self._scores[False]
        return (
            None
            if self.unknown_streams or score.variance is None or score.count < _SETTLED_EPISODES
            else math.sqrt(score.variance)
        )

    @property
    def transformed_reward(self) -> float | None:
        """As `score`, for the streams whose rewards are not the env's own. These stay out of the score."""
        return self._scores[True].mean

    @property
    def has_ended(self) -> bool:
        return not self._writers

    def hear(
        self, writer: runs_pb2.Writer, status: runs_pb2.WriterStatus, rows: Sequence[DecodedMessage], now: float
    ) -> list[str]:
        """Take in one batch, and return the kinds of incident that it shows."""
        steps, episodes, nonfinite = self.steps, self.episodes, self.nonfinite
        for message in sorted(rows, key=lambda message: message.table == "episodes"):  # after what describes them
            self._add(message)
        # With `sample`, a NaN reward may show only in its episode's total.
        incidents = ["nonfinite"] if self.nonfinite > nonfinite or any(map(_has_nonfinite_total, rows)) else []

        known = self._writers.pop(writer.id, None)
        before = known.dropped if known else 0
        dropped = max(before, sum(status.dropped.values()) if status.dropped else 0)
        self.dropped += dropped - before
        # A status holds totals. Those of a writer that began on another server, or before a restart, are old news.
        began_elsewhere = not known and (
            status.steps > self.steps - steps or status.episodes > self.episodes - episodes
        )
        if dropped > before and not began_elsewhere:
            incidents.append("dropped")

        self.last_seen = now
        self._batches += 1
        if not status.end:
            self._writers[writer.id] = _OpenWriter(now, dropped, bool(writer.parent), self._batches)
        self._activities[writer.parent or writer.id] |= Activity.of(writer, status)
        if not writer.parent:
            self._first_batches.setdefault(writer.id, self._batches)
            if status.end in _BAD_ENDS:
                self._bad_ends[writer.id] = _BAD_ENDS[status.end], self._batches
            elif status.end == runs_pb2.END_EXITED:
                incidents.append("exited")
        elif status.end == runs_pb2.END_LOST:
            incidents += self._lose_worker(writer.id)
        # The alert takes a run that is heard after its failure for resumed, so the failure is repeated until it is.
        self._bad_ends = {id: end for id, end in self._bad_ends.items() if not self._is_replaced(id, end[1])}
        return [*incidents, *(kind for kind, _ in self._bad_ends.values())]

    def learn(self, streams: set[str], transformed: set[str]) -> None:
        """Take the store's word on which of `streams` are transformed, unless a batch has said so since."""
        for stream in streams & self.unknown_streams:
            self._mark(stream, stream in transformed)

    def give_up_on_silent_writers(self, now: float) -> list[str]:
        """Forget them, and return the kinds of incident that this shows.

        The silence of a writer that decides the run's state is an alarm, so that one is kept for an hour. An attempt
        that was killed and then resumed is none. A silent worker counts as a loss, unless all its run is silent.
        """
        silent = {id: writer for id, writer in self._writers.items() if now - writer.heard_at >= SILENCE_SECONDS}
        deciding = {id for id, one in silent.items() if not one.is_copy and not self._is_replaced(id, one.batch)}
        is_outage = bool(deciding) and len(silent) == len(self._writers)
        incidents = []
        for id, writer in silent.items():
            if writer.is_copy and not is_outage:
                incidents += self._lose_worker(id)
            if id not in deciding or now - writer.heard_at >= FORGET_SECONDS:
                del self._writers[id]
        return incidents

    def _is_replaced(self, id: str, batch: int) -> bool:
        """Whether a new attempt began after that batch of a writer. One that only evaluates replaces no trainer."""
        activities = self._activities
        has_trained = any(activity.trained for activity in activities.values())
        return any(
            first > batch and activities[other].replaces(activities[id], run_has_trained=has_trained)
            for other, first in self._first_batches.items()
        )

    def _lose_worker(self, id: str) -> list[str]:
        if id in self._lost_workers:
            return []
        self._lost_workers.add(id)
        self.dropped += 1
        return ["dropped"]

    def _add(self, rows: DecodedMessage) -> None:
        for name in {"steps": ("reward", "reward_vector"), "metrics": ("value",)}.get(rows.table, ()):
            self.nonfinite += _nonfinite(rows.columns[name].data)
        if rows.table == "steps":
            self.steps += rows.size
        elif rows.table == "streams":
            self._mark(rows.message.id, rows.message.transformed)
        elif rows.table == "amendments" and rows.message.HasField("transformed"):
            self._mark(rows.message.stream, rows.message.transformed)
        elif rows.table == "episodes" and rows.size:
            self.episodes += rows.size
            if rows.message.phase == "train":
                self._add_scores(rows)

    def _mark(self, stream: str, is_transformed: bool) -> None:
        self._is_transformed[stream] = is_transformed
        self.unknown_streams.discard(stream)
        if stream in self._scores[not is_transformed].streams:  # its episodes so far were of the other kind too
            self._scores[not is_transformed] = _Score(is_raw=False)

    def _add_scores(self, rows: DecodedMessage) -> None:
        outcome, raw = rows.columns["outcome"], rows.columns["raw_reward"]
        is_transformed = self._is_transformed.get(rows.message.stream, False)
        # Where lives make up games, only the last one has the game's figure.
        if (raw.count or rows.columns["game"].count) and not self._scores[is_transformed].is_raw:
            self._scores[is_transformed] = _Score(is_raw=True)
        score = self._scores[is_transformed]
        column = raw if score.is_raw else rows.columns["total_reward"]
        completed = element_counts(outcome) != len("interrupted")  # the three outcomes differ in length
        present = slice(None) if column.present is None else column.present
        if np.count_nonzero(kept := completed[present]):
            score.streams.add(rows.message.stream)
            if rows.message.stream not in self._is_transformed:
                self.unknown_streams.add(rows.message.stream)
            score.add(column.data[kept], rows.columns["episode"].data[present][kept])


def _has_nonfinite_total(rows: DecodedMessage) -> bool:
    totals = ("total_reward", "total_reward_vector") if rows.table == "episodes" else ()
    return any(_nonfinite(rows.columns[name].data) for name in totals)


def _nonfinite(numbers: Array) -> int:
    return len(numbers) and len(numbers) - int(np.count_nonzero(np.isfinite(numbers)))
