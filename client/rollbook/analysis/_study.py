"""The runs behind one statistic over seeds: their values, their lines, and what is left out of those."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rollbook._base.errors import BadQuery, NotFound, warn
from rollbook._columns.column import Array
from rollbook._measures.envs import TRANSFORMED, streams_of, value_name
from rollbook._measures.measures import Measure, Points, interrupted, read, united
from rollbook._measures.threads import for_each_sound
from rollbook._reading.stored_run import StoredRun, listed
from rollbook.analysis._bins import lines
from rollbook.analysis._bootstrap import Bootstrap, Estimates
from rollbook.analysis._captions import Caption
from rollbook.analysis._experiments import Experiment, differing_keys, experiments
from rollbook.analysis._groups import Label, Member, group_labels, grouped
from rollbook.analysis._normalization import scales_from

_Kept = TypeVar("_Kept")


class Seed(NamedTuple):
    """A run is one seed of a task, however many envs it played there."""

    run: StoredRun
    task: Label
    places: list[int]  # of its members


class Line(NamedTuple):
    """The seeds of one experiment that have a value for one team."""

    experiment: int
    team: str | None
    seeds: list[Seed]

    @property
    def tasks(self) -> list[Label]:
        """That of each seed."""
        return [seed.task for seed in self.seeds]

    def split(self) -> list["Line"]:
        """A line for each task, in order."""
        return [self._replace(seeds=[self.seeds[at] for at in places]) for places in grouped(self.tasks).values()]


class _LeftOut(NamedTuple):
    nonfinite: int
    lost: int
    interrupted: int


class Study(Generic[_Kept]):
    """Making one reads the runs, warns of what is left out or pooled, and raises if a name is wrong.

    `by_member` has what `keep` made of the values of each member's teams, unless that was None. With `timed`,
    those values have their times of training. With `tasks_apart`, no line spans tasks, so a run may be without one.
    """

    def __init__(
        self,
        runs: Sequence[StoredRun],
        measure: Measure,
        by: Any,
        task: Any,
        normalize: Any,
        *,
        keep: Callable[[Points], _Kept | None],
        timed: bool = False,
        tasks_apart: bool = False,
    ) -> None:
        def of_run(run: StoredRun) -> list[tuple[Member, dict[str | None, _Kept], _LeftOut]]:
            envs = measure.envs(streams_of(run))
            cut = {} if measure.kind == "log" else dict(envs.split(interrupted(run, measure.phase, envs.columns)))
            found = []
            for env, (by_team, nonfinite, lost) in read(run, measure, envs, timed=timed).items():
                kept = {team: one for team, points in by_team.items() if (one := keep(points)) is not None}
                found.append((Member(run, env), kept, _LeftOut(nonfinite, lost, len(cut.get(env, ())))))
            return found

        scale_of = scales_from(normalize)
        if normalize is not None and task is None:
            raise BadQuery("normalize has scores by task; pass task= too, with the config key that names it")
        by_run = for_each_sound(runs, of_run)
        found = [one for own in by_run.values() for one in own]
        self.measure, self.by, self.task = measure, by, task
        self.is_normalized, self._tasks_apart = normalize is not None, tasks_apart
        self.members = [member for member, _, _ in found]
        self.by_member = [kept for _, kept, _ in found]
        self._left_out = [left_out for _, _, left_out in found]
        self.tasks = group_labels(self.members, task, "task")
        self.experiments = experiments(self.members, by, task)
        if task is not None and None in self.tasks and (self.is_normalized or not tasks_apart):
            lacking = self._names(own is None for own in self.tasks)
            raise BadQuery(f"these runs have no {task!r}, and so no task: {lacking}; leave them out")
        self._scales = {own: scale_of(own) for own in dict.fromkeys(self.tasks)}
        self.captions = list(map(self._caption, self.experiments))
        self._report_left_out(list(by_run))
        self._report_pooled(by)

    def lines(self) -> list[Line]:
        """In order of experiment, of team and, if they are apart, of task."""
        found = []
        for experiment, team, places in lines(self.by_member, (one.places for one in self.experiments)):
            seeds: dict[tuple[StoredRun, Label], list[int]] = {}
            for place in places:
                seeds.setdefault((self.members[place].run, self.tasks[place]), []).append(place)
            line = Line(experiment, team, [Seed(*key, own) for key, own in seeds.items()])
            found += line.split() if self._tasks_apart else [line]
        return found

    def of_seeds(self, line: Line, value_of: Callable[[_Kept], Array | float]) -> Array:
        """The normalized values, with a last axis of the line's seeds. NaN stands for no value, in and out."""
        columns = []
        for _, task, places in line.seeds:
            own, (zero, span) = np.array([value_of(self.by_member[at][line.team]) for at in places]), self._scales[task]
            with np.errstate(all="ignore"):
                scaled = (own - zero) / span
                columns.append(np.nansum(scaled, axis=0) / (~np.isnan(own)).sum(axis=0))
            if np.isinf(scaled).any():
                raise BadQuery(f"a normalized score of the task {task!r} is too large for a float; check its scores")
        return np.stack(columns, axis=-1)

    def estimates(self, line: Line, values: Array, bootstrap: Bootstrap) -> Estimates:
        """For each row of `values`, which has a column for each seed and a value in each task."""
        if self.task is None or self._tasks_apart:
            return bootstrap.of_rows(values)
        numbers = {task: number for number, task in enumerate(grouped(line.tasks))}
        tasks = np.array([numbers[task] for task in line.tasks])
        rows = [bootstrap.of_tasks(row[~np.isnan(row)], tasks[~np.isnan(row)]) for row in values]
        return Estimates(*map(np.concatenate, zip(*rows, strict=True)))

    def require_same_tasks(self, lines: Sequence[Line]) -> None:
        tasks = grouped([task for line in lines for task in line.tasks])
        for line in lines:
            if lacking := [task for task in tasks if task not in line.tasks]:
                who = repr(self.experiments[line.experiment].label) + (f", team {line.team!r}," if line.team else "")
                raise BadQuery(
                    f"every group needs a score in every task, and {who} has none in {listed(lacking)}; "
                    "add those runs, or leave out that task or that group"
                )

    def is_transformed(self, experiment: int) -> bool:
        return self.members[self.experiments[experiment].places[0]].env.transformed

    def _caption(self, experiment: Experiment) -> Caption:
        shown = [place for place in experiment.places if self.by_member[place]]
        differing = differing_keys([self.members[place] for place in shown], [self.tasks[place] for place in shown])
        left_out = [self._left_out[place] for place in experiment.places]
        counts = sum(one.interrupted for one in left_out), sum(one.lost for one in left_out)
        return Caption(experiment.label, differing, *counts)

    def _names(self, chosen: Iterable[Any]) -> str:
        """Those of the runs of the members for which `chosen` is true."""
        runs = dict.fromkeys(run for (run, _), is_chosen in zip(self.members, chosen, strict=True) if is_chosen)
        return listed([run.name for run in runs])

    def _report_pooled(self, by: Any) -> None:
        if pooled := [caption for caption in self.captions if caption.differing]:
            keys = listed(sorted({key for caption in pooled for key in caption.differing}), 20)
            where = "" if by is None else f" in {listed([caption.group for caption in pooled])}"
            warn(f"runs that differ in {keys} are pooled as seeds{where}; to part them, add those keys to by")
        kinds = {env.transformed for (_, env), kept in zip(self.members, self.by_member, strict=True) if kept}
        if len(kinds) > 1:
            names = self._names(env.transformed for _, env in self.members)
            warn(f"these runs have a {TRANSFORMED}, which is not comparable with a {self.measure.label}: {names}")

    def _report_left_out(self, runs: Sequence[StoredRun]) -> None:
        label = value_name(self.measure.label, [env.transformed for _, env in self.members])
        nonfinite, lost = [one.nonfinite for one in self._left_out], [one.lost for one in self._left_out]
        if any(nonfinite):
            warn(f"NaN or infinite values of {label!r} are left out: {sum(nonfinite):,} in {self._names(nonfinite)}")
        if any(lost):
            warn(f"lives of which a reward was lost are left out of {label!r}: {sum(lost):,} in {self._names(lost)}")
        valued = {run for (run, _), kept in zip(self.members, self.by_member, strict=True) if kept}
        if 0 < len(valued) < len(runs):
            names = self._names(run not in valued for run, _ in self.members)
            warn(f"these runs have no value of {label!r}, and are left out: {names}")
        if runs and not (valued or any(nonfinite) or any(lost)):
            _check_names(runs, self.measure)


def warn_of_other_tasks(lines: Iterable[Line]) -> None:
    if len({frozenset(line.tasks) for line in lines}) > 1:
        warn("the groups were not all run on the same tasks, so their statistics are not comparable")


def _check_names(runs: Sequence[StoredRun], measure: Measure) -> None:
    """Raise if nothing was found because the phase or the metric is misspelt."""
    available = united(runs)
    if measure.kind != "log" and available.phases and measure.phase not in available.phases:
        raise NotFound(
            f"no run has a completed episode in phase {measure.phase!r}; they have {listed(available.phases)}"
        )
    score = measure.label if measure.kind == "score" else "score"
    if measure.is_reward and available.scores and score not in available.scores:
        cause = "one score, as their rewards are vectors" if score == "score" else f"the metric {score!r}"
        raise NotFound(f"no run has {cause}; pass one of {listed(available.scores)} as the metric")
    if measure.key not in {"log": available.logged, "info": available.infos}.get(measure.kind, [measure.key]):
        metric = measure.key if measure.kind == "log" else f"info:{measure.key}"
        choices = [
            *(available.scores or ["score"]),
            "length",
            *available.logged,
            *(f"info:{key}" for key in available.infos),
        ]
        near = difflib.get_close_matches(metric, choices) or choices
        raise NotFound(f"no run has the metric {metric!r}; they have {listed(near)}")
