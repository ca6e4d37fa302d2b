"""What kind of work a writer did, as its status tells it. That decides which attempt gives a run its state."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rollbook._columns import unpack
from rollbook._columns.column import Column
from rollbook.v1 import runs_pb2


def note_rows(status: runs_pb2.WriterStatus, table: str, columns: Mapping[str, Column]) -> None:
    """Bring a writer's status up to date with some rows that it sends."""
    size = next(iter(columns.values())).size
    if table == "steps":
        status.steps += size
    elif table == "episodes":
        status.episodes += size
    elif table == "clock" and not status.trained_at_micros:
        moves = zip(columns["time"].data.tolist(), unpack.raw_strings(columns["cause"]), strict=True)
        status.trained_at_micros = next((time for time, cause in moves if cause != b"given"), 0)
    elif table == "metrics" and size:
        furthest = int((columns["step"].data + np.maximum(columns["nth"].filled(), 0)).max())
        status.logged_until = max(furthest, status.logged_until) if status.HasField("logged_until") else furthest


@dataclass(frozen=True)
class Activity:
    """The work of one writer, or with `|` that of an `init` and its workers together."""

    trained: bool = False  # it took steps of phase `train`
    played: bool = False  # it recorded steps or episodes of any phase
    set_clock: bool = False  # it resumed, or its count has left the place where it began
    logged_until: float = -np.inf

    @staticmethod
    def of(writer: runs_pb2.Writer, status: runs_pb2.WriterStatus) -> "Activity":
        first_step = writer.first_step if writer.HasField("first_step") else writer.resume_step
        has_moved = status.ByteSize() > 0 and status.clock != first_step
        return Activity(
            trained=status.trained_at_micros > 0 if status.HasField("trained_at_micros") else has_moved,
            played=bool(status.steps or status.episodes),
            set_clock=has_moved or writer.HasField("resume_step"),
            logged_until=status.logged_until if status.HasField("logged_until") else -np.inf,
        )

    def __or__(self, other: "Activity") -> "Activity":
        return Activity(
            self.trained or other.trained,
            self.played or other.played,
            self.set_clock or other.set_clock,
            max(self.logged_until, other.logged_until),
        )

    @property
    def only_evaluated(self) -> bool:
        return self.played and not self.trained

    def replaces(self, earlier: "Activity", *, run_has_trained: bool) -> bool:
        """Whether this `init` takes the place of an earlier one that has ended, so that the earlier end is forgotten.

        An offline learner takes no training steps, and may evaluate. What tells its next attempt from an evaluator is
        that it logs beyond the step at which the earlier one stopped.
        """
        if self.trained:
            return True
        if earlier.trained:
            return self.set_clock and not self.played
        if not self.only_evaluated:
            return self.set_clock or not earlier.set_clock
        was_evaluator = earlier.only_evaluated and (run_has_trained or earlier.logged_until == -np.inf)
        return was_evaluator or self.logged_until > earlier.logged_until
