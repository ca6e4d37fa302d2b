"""What a curve can be drawn of, and one run's values of it along the clock."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.arguments import check_text
from rollbook._base.errors import BadQuery
from rollbook._columns.column import Array
from rollbook._measures.envs import Env, Envs, StreamEnv
from rollbook._measures.threads import for_each_sound
from rollbook._measures.training_time import TIME_COLUMN, micros_of_training
from rollbook._measures.wins import team_wins
from rollbook._reading.stored_run import StoredRun, summary_of
from rollbook._store.arrow import flat, to_numpy

FINAL_SHARE = Fraction(1, 10)
IMPORTED_SCORE = "imported_score"  # in an imported run's config: the name of the logged metric that is its score
_COMPLETED = ["terminated", "truncated"]
_VECTOR = "total_reward_vector"
_OF_TEAMS = ("reward", "top_reward", "win_rate")


@dataclass(frozen=True)
class Measure:
    """`kind` is `score`, `length`, `info`, `log` or `team`.

    `key` says which one of the last three. For a score it is empty, or the number of one objective of a vector reward.
    """

    kind: str
    key: str
    phase: str

    @staticmethod
    def of(metric: Any, phase: Any) -> "Measure":
        metric, phase = check_text(metric, "metric"), check_text(phase, "phase")
        kind, colon, key = metric.partition(":")
        if metric in ("score", "length"):
            return Measure(metric, "", phase)
        if kind == "score" and key.isascii() and key.isdigit() and len(key) < 10:
            return Measure(kind, str(int(key)), phase)
        if not colon or kind not in ("info", "log", "team"):
            return Measure("log", metric, phase)
        if kind == "team" and key not in _OF_TEAMS:
            raise BadQuery(f"there is no metric {metric!r}; teams have {', '.join(f'team:{k}' for k in _OF_TEAMS)}")
        return Measure(kind, key, phase)

    @property
    def label(self) -> str:
        if self.kind == "score" and self.key:
            return f"score:{self.key}"
        return self.key.replace("_", " ") if self.kind == "team" else self.key or self.kind

    @property
    def is_reward(self) -> bool:
        return self.kind == "score" or (self.kind == "team" and self.key != "win_rate")

    @property
    def is_record(self) -> bool:
        """Whether its curve shows the best bin so far."""
        return (self.kind, self.key) == ("team", "top_reward")

    def envs(self, streams: Sequence[StreamEnv]) -> Envs:
        if self.kind == "log":
            return Envs.of_logs(streams)
        return Envs.of_episodes(streams, self.phase, is_reward=self.is_reward)


_TRAINING_SCORE = Measure("score", "", "train")


class Points(NamedTuple):
    """Finite values, each at its step, in no set order."""

    steps: Array
    values: Array
    micros: Array | None = None  # of training until each, if `read` was asked for them

    def only(self, kept: Array) -> "Points":
        return Points(self.steps[kept], self.values[kept], None if self.micros is None else self.micros[kept])

    def final(self, share: Fraction = FINAL_SHARE) -> float:
        """The mean over the last `share` of the steps up to the last value."""
        largest = int(self.steps.max())
        after = math.floor(largest * (1 - share)) if share < 1 and largest else -1
        with np.errstate(all="ignore"):
            return float(self.values[self.steps > after].mean())


class EnvValues(NamedTuple):
    """The values of a measure that one run has in one env."""

    by_team: dict[str | None, Points]  # none is empty; the only key is None unless the measure is of teams
    nonfinite: int = 0  # how many values were left out for being NaN or infinite
    lost: int = 0  # how many lives were left out because one of their rewards could not be kept


class AvailableMeasures(NamedTuple):
    """The phases, info keys, logged names, teams and scores of which a curve can be drawn."""

    phases: list[str]
    infos: list[str]
    logged: list[str]
    teams: list[str]
    scores: list[str]  # the metrics `score`, and `score:<i>` for each objective


def read(
    run: StoredRun, measure: Measure, envs: Envs, start: int | None = None, stop: int | None = None, timed: bool = False
) -> dict[Env, EnvValues]:
    """The values from step `start` to step `stop`, both included. Each of `envs` has an entry."""
    name = measure.key if measure.kind == "log" else imported_score(run) if measure == _TRAINING_SCORE else None
    time = TIME_COLUMN["episodes" if name is None else "metrics"]
    timing = ["writer", time] * timed
    if name is not None:
        rows = _scan(run, "metrics", ["step", "value", *timing], name=name, **_span(start, stop))
    elif measure.kind == "team" and measure.key == "win_rate":
        rows = team_wins(run, measure.phase)
        rows = rows.filter(within(to_numpy(rows["step"]), start, stop))
        rows = _with_writers(run, rows) if timed else rows
    else:
        rows = _valued(run, measure, [*envs.columns, *["team"] * (measure.kind == "team"), *timing], start, stop)
    if timed:
        rows = rows.append_column("micros", flat(micros_of_training(run, rows, time))).drop_columns(timing)
    return {env: EnvValues({}) for env in envs.distinct} | {env: _reading(own) for env, own in envs.split(rows)}


def imported_score(run: StoredRun) -> str | None:
    """The logged metric that stands for the score in training, in a run that has no episodes of its own."""
    name = run.config.get(IMPORTED_SCORE)
    return name if isinstance(name, str) and not summary_of(run).episodes else None


def interrupted(run: StoredRun, phase: str | None, columns: Sequence[str] = ()) -> pa.Table:
    """`step`, and `stream` if `columns` has it, of each episode in which a life was cut short. None is all phases."""
    filters = {"outcome": "interrupted"} | ({} if phase is None else {"phase": phase})
    keys = ["episode", *columns]
    rows = _scan(run, "episodes", [*keys, "step"], **filters)
    # Only where two lives have one number is it worth reading whether they are of one stream.
    if not columns and len(numbers := rows["episode"].unique()) < rows.num_rows:
        keys.append("stream")
        rows = _scan(run, "episodes", [*keys, "step"], episode=numbers.to_pylist(), **filters)
    episodes = rows.group_by(keys, use_threads=False).aggregate([("step", "max")])
    return episodes.select(list(columns)).append_column("step", episodes["step_max"])


def valued_episodes(
    run: StoredRun,
    metric: str,
    phase: str,
    columns: Sequence[str],
    start: int | None = None,
    stop: int | None = None,
    superseded: bool = False,
) -> pa.Table:
    """`columns`, `step` and `value` of the rows of `episodes` behind a curve.

    It has the values that are not finite, and a null where a reward was lost. The value of a team's metric is the
    life's `total_reward`, and that of a logged one is its score.
    """
    measure = Measure.of(metric, phase)
    return _valued(
        run, Measure.of("score", phase) if measure.kind == "log" else measure, columns, start, stop, superseded
    )


def offered(run: StoredRun) -> AvailableMeasures:
    found: dict[str, set[str | None]] = {name: set() for name in AvailableMeasures._fields}
    for batch in run.scan("episodes", columns=["phase", "team", "info_sums", _VECTOR], outcome=_COMPLETED):
        found["scores"].update(score_metrics(batch[_VECTOR]))
        found["phases"].update(batch["phase"].unique().to_pylist())
        found["teams"].update(batch["team"].unique().to_pylist())
        found["infos"].update(batch["info_sums"].keys.unique().to_pylist())
    for batch in run.scan("metrics", columns=["name"]):
        found["logged"].update(batch["name"].unique().to_pylist())
    if imported_score(run) is not None:
        found["phases"].add("train")
        found["scores"].add("score")
    return AvailableMeasures(*(sorted(filter(None, names)) for names in found.values()))


def score_metrics(vectors: pa.Array | pa.ChunkedArray) -> list[str]:
    """Those that some lives have, given their `total_reward_vector`."""
    objectives = pc.max(pc.list_value_length(vectors)).as_py() or 0
    return ["score"] * bool(vectors.null_count) + [f"score:{number}" for number in range(objectives)]


def united(
    runs: Sequence[StoredRun], available_in: Callable[[StoredRun], AvailableMeasures] = offered
) -> AvailableMeasures:
    """What any of `runs` has curves of."""
    of_runs = for_each_sound(runs, available_in).values()
    return AvailableMeasures(
        *(
            sorted({name for available in of_runs for name in available[at]})
            for at in range(len(AvailableMeasures._fields))
        )
    )


def within(steps: Array, start: int | None, stop: int | None) -> Array:
    return (steps >= (start or 0)) & (stop is None or steps <= stop)


def _span(start: int | None, stop: int | None) -> dict[str, slice]:
    return {} if not start and stop is None else {"step": slice(start, None if stop is None else stop + 1)}


def _scan(run: StoredRun, table: str, columns: Sequence[str], **filters: Any) -> pa.Table:
    return run.scan(table, columns=list(dict.fromkeys(columns)), **filters).read_all()


def _with_writers(run: StoredRun, rows: pa.Table) -> pa.Table:
    """Add the `writer` of each row's `stream`."""
    owners = _scan(run, "episodes", ["stream", "writer"]).group_by("stream").aggregate([("writer", "min")])
    return rows.append_column("writer", owners["writer_min"].take(pc.index_in(rows["stream"], owners["stream"])))


def _reading(rows: pa.Table) -> EnvValues:
    found = {None: rows}
    if "team" in rows.column_names:
        teams = rows["team"].unique().to_pylist()
        if teams != [None]:  # beside teams, agents without one are no team
            found = {team: rows.filter(pc.equal(rows["team"], team)) for team in teams if team is not None}
    by_team: dict[str | None, Points] = {}
    nonfinite, lost = 0, sum(own["value"].null_count for own in found.values())
    for team, own in found.items():
        own = own.filter(own["value"].is_valid()) if own["value"].null_count else own
        points = Points(*(to_numpy(own[name]) for name in ("step", "value", "micros") if name in own.column_names))
        if len(points.steps) and points.steps.min() < 0:
            points = points.only(points.steps >= 0)
        if not (finite := np.isfinite(points.values)).all():
            nonfinite += int((~finite).sum())
            points = points.only(finite)
        if len(points.steps):
            by_team[team] = points
    return EnvValues(by_team, nonfinite, lost)


def _valued(
    run: StoredRun,
    measure: Measure,
    columns: Sequence[str],
    start: int | None,
    stop: int | None,
    superseded: bool = False,
) -> pa.Table:
    kept, span = list(dict.fromkeys([*columns, "step"])), _span(start, stop)
    filters: dict[str, Any] = {"phase": measure.phase, "outcome": _COMPLETED, "superseded": superseded, **span}
    if measure.kind == "info":
        # A batch at a time, since the sums of all keys together are far larger than those of one.
        reader = run.scan("episodes", columns=list(dict.fromkeys([*kept, "info_sums"])), **filters)
        schema = pa.schema([*map(reader.schema.field, kept), ("value", pa.float64())])
        sums = ((batch, pc.map_lookup(batch["info_sums"], measure.key, "first")) for batch in reader)
        rows = pa.Table.from_batches((batch.select(kept).append_column("value", of) for batch, of in sums), schema)
        return rows.filter(rows["value"].is_valid()) if rows["value"].null_count else rows
    if measure.kind == "score" and measure.key:
        return _objective(_scan(run, "episodes", [*kept, "total_reward", _VECTOR], **filters), int(measure.key), kept)
    if measure.kind == "team":
        rows = _without_vectors(_scan(run, "episodes", [*kept, "total_reward", _VECTOR], **filters))
        return rows.select(kept).append_column("value", rows["total_reward"])
    return _monitored_or_own(run, measure, kept, filters, is_whole=not span)


def _objective(rows: pa.Table, number: int, kept: list[str]) -> pa.Table:
    """In a run with vector rewards, a life that has no total of either kind has lost a reward, and is null."""
    lengths = pc.list_value_length(rows[_VECTOR])
    has_it = pc.greater(lengths, number).fill_null(False)
    is_lost = pc.and_(lengths.is_null(), rows["total_reward"].is_null())
    rows = rows.filter(pc.or_(has_it, is_lost) if pc.any(has_it).as_py() else has_it)
    return rows.select(kept).append_column("value", pc.list_element(rows[_VECTOR], number))


def _without_vectors(rows: pa.Table) -> pa.Table:
    """A life whose total is a vector has no one score, and has not lost it."""
    return rows if rows[_VECTOR].null_count == rows.num_rows else rows.filter(rows[_VECTOR].is_null())


def _monitored_or_own(
    run: StoredRun, measure: Measure, kept: list[str], filters: dict[str, Any], is_whole: bool
) -> pa.Table:
    """In a stream with a monitor or with games, `value` is that of the whole game, and other lives are left out.

    Elsewhere it is the life's own.
    """
    own, raw = ("total_reward", "raw_reward") if measure.kind == "score" else ("length", "raw_length")
    columns = [*kept, own, raw, "raw_reward"]
    rows = _scan(run, "episodes", [*columns, "game"], **filters)
    # Stream ids cost more to read than all the rest, and matter only if just some rows end a game.
    missing, has_games = rows["raw_reward"].null_count, rows["game"].null_count < rows.num_rows
    if missing and (missing < rows.num_rows or has_games or not is_whole):
        scope = {name: filters[name] for name in ("phase", "superseded")}
        signs: list[dict[str, Any]] = [{"raw_reward": slice(None)}, *[{"game": slice(None)}] * has_games]
        batches = (batch for sign in signs for batch in run.scan("episodes", columns=["stream"], **scope, **sign))
        if monitored := {stream for batch in batches for stream in batch["stream"].unique().to_pylist()}:
            rows = _scan(run, "episodes", [*columns, "stream"], **filters)
            is_monitored = pc.is_in(rows["stream"], pa.array(list(monitored), pa.string()))
            rows = rows.filter(pc.or_(rows["raw_reward"].is_valid(), pc.invert(is_monitored)))
    if measure.kind == "score" and rows[own].null_count and pc.coalesce(rows[raw], rows[own]).null_count:
        if _VECTOR not in kept:  # it is read only now, as few runs have any
            return _monitored_or_own(run, measure, [*kept, _VECTOR], filters, is_whole).select([*kept, "value"])
        rows = rows.filter(pc.or_(rows[raw].is_valid(), rows[_VECTOR].is_null()))
    values = rows[own] if rows[raw].null_count == rows.num_rows else pc.coalesce(rows[raw], rows[own])
    return rows.select(kept).append_column("value", values.cast(pa.float64(), safe=False))
