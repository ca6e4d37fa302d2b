"""What a curve can be drawn of, and one run's values of it along the clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._errors import BadQuery
from rollbook._formats.arrow import to_numpy
from rollbook._formats.column import Array
from rollbook._reading.stored_run import StoredRun
from rollbook._recording.arguments import check_text
from rollbook.analysis._teams import team_wins
from rollbook.analysis._threads import for_each

_COMPLETED = ["terminated", "truncated"]
_OF_TEAMS = ("reward", "top_reward", "win_rate")


@dataclass(frozen=True)
class Measure:
    """`kind` is `score`, `length`, `info`, `log` or `team`, and `key` says which one of the last three."""

    kind: str
    key: str
    phase: str

    @staticmethod
    def of(metric: Any, phase: Any) -> "Measure":
        metric, phase = check_text(metric, "metric"), check_text(phase, "phase")
        kind, colon, key = metric.partition(":")
        if metric in ("score", "length"):
            return Measure(metric, "", phase)
        if not colon or kind not in ("info", "log", "team"):
            return Measure("log", metric, phase)
        if kind == "team" and key not in _OF_TEAMS:
            raise BadQuery(f"there is no metric {metric!r}; teams have {', '.join(f'team:{k}' for k in _OF_TEAMS)}")
        return Measure(kind, key, phase)

    @property
    def label(self) -> str:
        return self.key.replace("_", " ") if self.kind == "team" else self.key or self.kind

    @property
    def is_record(self) -> bool:
        """Whether its curve shows the best bin so far."""
        return (self.kind, self.key) == ("team", "top_reward")


class Points(NamedTuple):
    """Finite values, each at its step, in no set order."""

    steps: Array
    values: Array


class Reading(NamedTuple):
    by_team: dict[str | None, Points]  # none is empty; the only key is None unless the measure is of teams
    nonfinite: int  # how many values were left out for being NaN or infinite


class Offer(NamedTuple):
    """What there are curves of."""

    phases: list[str]
    infos: list[str]
    logged: list[str]
    teams: list[str]


def read(run: StoredRun, measure: Measure, start: int | None = None, stop: int | None = None) -> Reading:
    """The values from step `start` to step `stop`, both included."""
    found: dict[str | None, tuple[Array, Array]]
    if measure.kind == "log":
        rows = _scan(run, "metrics", ["step", "value"], name=measure.key, **_span(start, stop))
        found = {None: (to_numpy(rows["step"]), to_numpy(rows["value"]))}
    elif measure.kind != "team":
        rows = _valued(run, measure, [], start, stop)
        found = {None: (to_numpy(rows["step"]), to_numpy(rows["value"]))}
    else:
        found = team_wins(run, measure.phase) if measure.key == "win_rate" else _team_rewards(run, measure, start, stop)
        if len(found) > 1:
            found.pop(None, None)  # beside teams, agents without one are no team
    by_team, nonfinite = {}, 0
    for team, (steps, values) in found.items():
        if len(steps) and (steps.min() < (start or 0) or (stop is not None and steps.max() > stop)):
            within = (steps >= (start or 0)) & (steps <= (steps.max() if stop is None else stop))
            steps, values = steps[within], values[within]
        if not (finite := np.isfinite(values)).all():
            nonfinite += int((~finite).sum())
            steps, values = steps[finite], values[finite]
        if len(steps):
            by_team[team] = Points(steps, values)
    return Reading(by_team, nonfinite)


def valued_episodes(
    run: StoredRun, metric: str, phase: str, columns: Sequence[str], start: int | None = None, stop: int | None = None
) -> pa.Table:
    """`columns`, `step` and `value` of the rows of `episodes` behind a curve, with the values that are not finite.

    The value of a team's metric is the life's `total_reward`, and that of a logged one is its score.
    """
    measure = Measure.of(metric, phase)
    return _valued(run, Measure.of("score", phase) if measure.kind == "log" else measure, columns, start, stop)


def offered(run: StoredRun) -> Offer:
    found: dict[str, set[str | None]] = {name: set() for name in Offer._fields}
    for batch in run.scan("episodes", columns=["phase", "team", "info_sums"], outcome=_COMPLETED):
        found["phases"].update(batch["phase"].unique().to_pylist())
        found["teams"].update(batch["team"].unique().to_pylist())
        found["infos"].update(batch["info_sums"].keys.unique().to_pylist())
    for batch in run.scan("metrics", columns=["name"]):
        found["logged"].update(batch["name"].unique().to_pylist())
    return Offer(*(sorted(filter(None, names)) for names in found.values()))


def united(runs: Sequence[StoredRun], offer_of: Callable[[StoredRun], Offer] = offered) -> Offer:
    """What any of `runs` has curves of."""
    offers = for_each(runs, offer_of)
    return Offer(*(sorted({name for offer in offers for name in offer[at]}) for at in range(len(Offer._fields))))


def _span(start: int | None, stop: int | None) -> dict[str, slice]:
    return {} if not start and stop is None else {"step": slice(start, None if stop is None else stop + 1)}


def _scan(run: StoredRun, table: str, columns: Sequence[str], **filters: Any) -> pa.Table:
    return run.scan(table, columns=list(dict.fromkeys(columns)), **filters).read_all()


def _valued(run: StoredRun, measure: Measure, columns: Sequence[str], start: int | None, stop: int | None) -> pa.Table:
    kept, span = list(dict.fromkeys([*columns, "step"])), _span(start, stop)
    filters: dict[str, Any] = {"phase": measure.phase, "outcome": _COMPLETED, **span}
    if measure.kind == "info":
        # A batch at a time, since the sums of all keys together are far larger than those of one.
        reader = run.scan("episodes", columns=list(dict.fromkeys([*kept, "info_sums"])), **filters)
        schema = pa.schema([*map(reader.schema.field, kept), ("value", pa.float64())])
        sums = ((batch, pc.map_lookup(batch["info_sums"], measure.key, "first")) for batch in reader)
        rows = pa.Table.from_batches((batch.select(kept).append_column("value", of) for batch, of in sums), schema)
    elif measure.kind == "team":
        rows = _scan(run, "episodes", [*kept, "total_reward"], **filters)
        rows = rows.select(kept).append_column("value", rows["total_reward"])
    else:
        rows = _monitored_or_own(run, measure, kept, filters, is_whole=not span)
    return rows.filter(rows["value"].is_valid()) if rows["value"].null_count else rows


def _monitored_or_own(
    run: StoredRun, measure: Measure, kept: list[str], filters: dict[str, Any], is_whole: bool
) -> pa.Table:
    """`value` is the monitor's in a stream that has one, whose other rows are left out; elsewhere the life's own."""
    own, raw = ("total_reward", "raw_reward") if measure.kind == "score" else ("length", "raw_length")
    columns = [*kept, own, raw, "raw_reward"]
    rows = _scan(run, "episodes", columns, **filters)
    # Stream ids cost more to read than all the rest, and matter only if just some rows have a monitor's score.
    missing = rows["raw_reward"].null_count
    if missing and (missing < rows.num_rows or not is_whole):
        scored = run.scan("episodes", columns=["stream"], phase=measure.phase, raw_reward=slice(None))
        if monitored := {stream for batch in scored for stream in batch["stream"].unique().to_pylist()}:
            rows = _scan(run, "episodes", [*columns, "stream"], **filters)
            is_monitored = pc.is_in(rows["stream"], pa.array(list(monitored), pa.string()))
            rows = rows.filter(pc.or_(rows["raw_reward"].is_valid(), pc.invert(is_monitored)))
    values = rows[own] if rows[raw].null_count == rows.num_rows else pc.coalesce(rows[raw], rows[own])
    return rows.select(kept).append_column("value", values.cast(pa.float64(), safe=False))


def _team_rewards(
    run: StoredRun, measure: Measure, start: int | None, stop: int | None
) -> dict[str | None, tuple[Array, Array]]:
    rows = _valued(run, measure, ["team"], start, stop)
    teams = pc.dictionary_encode(rows["team"].combine_chunks(), null_encoding="encode")
    numbers, steps, values = to_numpy(teams.indices), to_numpy(rows["step"]), to_numpy(rows["value"])
    owned = ((team, numbers == number) for number, team in enumerate(teams.dictionary.to_pylist()))
    return {team: (steps[own], values[own]) for team, own in owned}
