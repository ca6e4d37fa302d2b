"""The runs behind one table of `curves` or `compare`: their values, their lines, and what is left out of those."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from rollbook._base.errors import BadQuery, NotFound, warn
from rollbook._measures.envs import TRANSFORMED, streams_of, value_name
from rollbook._measures.measures import Measure, Points, interrupted, read, united
from rollbook._measures.threads import for_each
from rollbook._reading.stored_run import StoredRun, listed
from rollbook.analysis._captions import Caption
from rollbook.analysis._experiments import Experiment, differing_keys, experiments
from rollbook.analysis._groups import Member, group_labels

_Kept = TypeVar("_Kept")


class _LeftOut(NamedTuple):
    nonfinite: int
    lost: int
    interrupted: int


class Study(Generic[_Kept]):
    """Making one reads the runs, warns of what is left out or pooled, and raises if a name is wrong.

    `by_member` has what `keep` made of the values of each member's teams, unless that was None.
    """

    def __init__(
        self, runs: Sequence[StoredRun], measure: Measure, by: Any, task: Any, keep: Callable[[Points], _Kept | None]
    ) -> None:
        def of_run(run: StoredRun) -> list[tuple[Member, dict[str | None, _Kept], _LeftOut]]:
            envs = measure.envs(streams_of(run))
            cut = {} if measure.kind == "log" else dict(envs.split(interrupted(run, measure.phase, envs.columns)))
            found = []
            for env, (by_team, nonfinite, lost) in read(run, measure, envs).items():
                kept = {team: one for team, points in by_team.items() if (one := keep(points)) is not None}
                found.append((Member(run, env), kept, _LeftOut(nonfinite, lost, len(cut.get(env, ())))))
            return found

        found = [one for own in for_each(runs, of_run) for one in own]
        self.measure = measure
        self.members = [member for member, _, _ in found]
        self.by_member = [kept for _, kept, _ in found]
        self._left_out = [left_out for _, _, left_out in found]
        self.tasks = group_labels(self.members, task, "task")
        self.experiments = experiments(self.members, by, task)
        if task is not None and None in self.tasks:
            lacking = self._names(own is None for own in self.tasks)
            raise BadQuery(f"these runs have no {task!r}, and so no task: {lacking}; leave them out")
        self.captions = list(map(self._caption, self.experiments))
        self._report_left_out(runs)
        self._report_pooled(by)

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
