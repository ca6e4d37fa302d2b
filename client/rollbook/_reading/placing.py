"""Puts a writer's rows on its run's clock. It reads what that takes only once a row asks for it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns.column import Array
from rollbook._reading.clock import LoggedClock, RunClock, Samples
from rollbook._reading.lifetimes import Lifetime, resumers
from rollbook._store.arrow import flat, to_numpy
from rollbook._store.schemas import stored_schema

# For each table with a `step`: when a row was made, and what says whether the user gave its step.
NEEDS = {
    "episodes": ["ended_at"],
    "metrics": ["time", "nth", "name"],
    "qtables": ["saved_at", "at_own_count"],
    "files": ["saved_at", "at_own_count"],
}

# Gives some columns of a table as they are stored, for each of some writers.
ReadStored = Callable[[Sequence[Lifetime], str, list[str]], Iterable[Iterable[pa.Table]]]


@dataclass(frozen=True)
class Placement:
    """Puts one writer's rows on the run's clock. It can be pickled."""

    writer: str
    skew: int
    clock: RunClock | LoggedClock | None  # None if the writer's own count is the run's clock
    # In a run that takes no steps, each name's values are counted: from its entry here, or else from `counts_from`.
    counts_from: int | None = None
    counts_before: dict[str, int] = field(default_factory=dict)
    # The last moment before a later attempt resumed. An episode that is closed after it still belongs before it.
    until: int = 2**62

    def steps(self, own_times: Array, steps: Array) -> Array:
        if self.clock is None:
            return steps
        return self.clock.place(self.writer, np.minimum(own_times + self.skew, self.until), steps)

    def apply(self, table: str, rows: pa.Table) -> pa.Table:
        steps = to_numpy(rows["step"])
        if table == "metrics" and self.counts_from is not None:
            names = rows["name"].combine_chunks().dictionary_encode()
            firsts = [self.counts_before.get(name, self.counts_from) for name in names.dictionary.to_pylist()]
            nth = to_numpy(rows["nth"].fill_null(0))
            placed = np.where(nth < 0, steps, np.array(firsts, np.int64)[to_numpy(names.indices)] + nth)
        else:
            placed = self.steps(to_numpy(rows[NEEDS[table][0]].cast(pa.int64())), steps)
        if table != "episodes":
            is_own = rows["nth"].is_valid() if table == "metrics" else rows["at_own_count"].fill_null(False)
            placed = np.where(to_numpy(is_own), placed, steps)
        return rows.set_column(rows.column_names.index("step"), "step", flat(placed))


class Placements:
    """Gives a `Placement` for each writer of one run. The writers are in order of start."""

    def __init__(self, lifetimes: Sequence[Lifetime], read: ReadStored) -> None:
        self._lifetimes = lifetimes
        self._read = read
        self._resumed = [lifetime for lifetime in lifetimes if lifetime.resume_step is not None]

    def of(self, lifetime: Lifetime, table: str) -> Placement | None:
        """None if the writer's rows of that table lie where they are stored."""
        id = lifetime.writer.id
        if not lifetime.writer.HasField("first_step"):
            return None
        if self._takes_no_steps:
            return self._counting(lifetime) if table == "metrics" else Placement(id, lifetime.skew, self._logged_clock)
        if len(self._lifetimes) == 1:
            return None
        later = resumers(lifetime, self._resumed)
        until = min((other.started - 1 for other in self._resumed if other.writer.id in later), default=Placement.until)
        return Placement(id, lifetime.skew, self._clock, until=until)

    def _counting(self, lifetime: Lifetime) -> Placement:
        return Placement(lifetime.writer.id, lifetime.skew, None, *self._counts[lifetime.writer.id])

    @cached_property
    def _logged_clock(self) -> LoggedClock:
        """It stands at the step that was given last, or at the furthest count of any name if that is greater.

        Each name is counted by itself, so the count of the latest value would go back and forth between the names.
        """
        # Each has times, steps, and what they are: counted, given, or the step of a resume.
        counted, given, resumed = range(3)
        events = [np.array([[0], [0], [resumed]])]
        metrics = self._read(self._lifetimes, "metrics", ["step", *NEEDS["metrics"]])
        for lifetime, pieces in zip(self._lifetimes, metrics, strict=True):
            if lifetime.resume_step is not None:
                events.append(np.array([[lifetime.started - 1], [lifetime.resume_step], [resumed]]))
            for rows in pieces:
                nth = to_numpy(rows["nth"].fill_null(0))
                times = to_numpy(rows["time"].cast(pa.int64())) + lifetime.skew
                steps = to_numpy(self._counting(lifetime).apply("metrics", rows)["step"])
                kinds = np.where(to_numpy(rows["nth"].is_null()), given, counted)
                events.append(np.stack([times, steps, kinds])[:, nth >= 0])  # a timer's figures have no step
        everything = np.concatenate(events, axis=1)
        times, steps, kinds = everything[:, np.argsort(everything[0], kind="stable")]
        last_given = steps[np.maximum.accumulate(np.arange(len(steps)) * (kinds != counted))]
        attempts = np.split(np.where(kinds == counted, steps, last_given.min()), np.flatnonzero(kinds == resumed)[1:])
        furthest = np.concatenate([np.maximum.accumulate(counts) for counts in attempts])
        return LoggedClock(times, np.maximum(last_given, furthest))

    @cached_property
    def _samples(self) -> dict[str, Samples]:
        lifetimes = [lifetime for lifetime in self._lifetimes if lifetime.writer.HasField("first_step")]
        pieces = self._read(lifetimes, "clock", ["time", "before", "step", "cause", "sets"])
        return {
            lifetime.writer.id: _samples(own, lifetime.skew) for lifetime, own in zip(lifetimes, pieces, strict=True)
        }

    @cached_property
    def _clock(self) -> RunClock:
        return RunClock(self._lifetimes, self._samples)

    @cached_property
    def _takes_no_steps(self) -> bool:
        return not any(lifetime.has_moved for lifetime in self._lifetimes) and not any(
            len(s.time) for s in self._samples.values()
        )

    @cached_property
    def _counts(self) -> dict[str, tuple[int, dict[str, int]]]:
        """Each writer counts on from the writers that had stopped when it began. Those that overlap count alike."""
        stopped = [
            lifetime for lifetime in self._lifetimes[:-1] if lifetime.last_recorded < self._lifetimes[-1].started
        ]
        metrics = self._read(stopped, "metrics", ["name", "nth"])
        logged = {_id(lifetime): _counted(own) for lifetime, own in zip(stopped, metrics, strict=True)}
        stopped.sort(key=lambda lifetime: -lifetime.last_recorded)
        found: dict[str, tuple[int, dict[str, int]]] = {}
        first, reached = 0, dict[str, int]()
        for lifetime in self._lifetimes:
            while stopped and stopped[-1].last_recorded < lifetime.started and _id(stopped[-1]) in found:
                id = _id(stopped.pop())
                ends = {name: found[id][1].get(name, found[id][0]) + count for name, count in logged[id].items()}
                reached = reached | {name: max(end, reached.get(name, 0)) for name, end in ends.items()}
            if lifetime.resume_step is not None:
                first, reached = lifetime.resume_step, {}
            found[_id(lifetime)] = first, reached
        return found


def _id(lifetime: Lifetime) -> str:
    return lifetime.writer.id


def _counted(metrics: Iterable[pa.Table]) -> Counter[str]:
    """By name, the values that were logged without a step."""
    counts = Counter[str]()
    for rows in metrics:
        groups = rows.group_by("name").aggregate([("nth", "max")]).drop_null().to_pylist()
        counts |= Counter({group["name"]: group["nth_max"] + 1 for group in groups})
    return counts


def _samples(pieces: Iterable[pa.Table], skew: int) -> Samples:
    rows = pa.concat_tables(list(pieces) or [stored_schema("clock").empty_table()])
    # A host's time may be set back. The order in which they were sent holds all the same.
    time = np.maximum.accumulate(to_numpy(rows["time"].cast(pa.int64()))) + skew
    is_step, is_trainer = (to_numpy(pc.equal(rows["cause"], cause)) for cause in ("step", "trainer"))
    before, step, sets = (to_numpy(rows[name]) for name in ("before", "step", "sets"))
    return Samples(time, before, step, sets, ~is_step, is_trainer)
