"""Groups of runs, each with the IQM of its final scores and the interval that `compare` would give it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from rollbook._base.natural import natural_key
from rollbook._book.rows import Row
from rollbook._measures.configs import UNSET, value_texts
from rollbook._reading.stored_run import listed, state_name, summary_of
from rollbook.analysis._bootstrap import CI, RESAMPLES, Bootstrap
from rollbook.analysis._sweeps.columns import CONFIG, METRIC, in_order, swept_keys, value_of

ALL_BUT_SEED = "all-but-seed"
_MOST_DRAWS = 100 * RESAMPLES  # so a group of over 100 runs takes fewer resamples, and bounded memory
_FEWEST_RESAMPLES = 1000


class Scale(NamedTuple):
    """Scores can be pooled and ranked only if they agree in all of these."""

    project: str
    env: str
    phase: str
    transformed: bool


@dataclass
class Group:
    labels: dict[str, str]  # by column, the value that its runs share, as text
    scale: Scale
    rows: list[Row]
    is_best: bool = False  # no group of its scale has a higher IQM, and there is another

    @cached_property
    def scores(self) -> tuple[float, ...]:
        return tuple(sorted(row.score for row in self.rows if row.score is not None))

    @cached_property
    def pooled(self) -> list[str]:
        """The config keys in which its runs differ besides their seeds."""
        return swept_keys(self.rows, seeds=False)

    def iqm(self, column: str = "score") -> float | None:
        """Of the score or a metric, over the runs in which that is finite."""
        values = [one for row in self.rows if (one := value_of(row, column)) is not UNSET and math.isfinite(one)]
        return Bootstrap("iqm", CI, RESAMPLES, 0).of_values(np.array(values)) if values else None

    def interval(self) -> tuple[float, float] | None:
        """Of the score's IQM. One run has none."""
        return _interval(self.scores) if len(self.scores) > 1 else None


def all_but_seed(rows: Sequence[Row]) -> list[str]:
    """The columns that tell experiments apart. Two groups may differ in their code, whatever their configs say."""
    groups = {(row.run.project, row.run.group) for row in rows}
    has_groups = len(groups) > len({project for project, _ in groups})
    return ["group"] * has_groups + [CONFIG + key for key in swept_keys(rows, seeds=False)]


def groups_of(rows: Sequence[Row], columns: Sequence[str], *, is_all_but_seed: bool = False) -> list[Group]:
    """In the order of their first rows. Runs that `columns` put together are parted again by their `Scale`.

    As in `compare`, runs without a group are one only if their names are equal and they differ only by seed. With
    `is_all_but_seed`, their configs alone decide.
    """
    texts = {column: value_texts([value_of(row, column) for row in rows]) for column in columns}
    if "group" in columns and not is_all_but_seed:
        texts["group"] = _group_names(rows)
    together: dict[tuple[str, ...], list[Row]] = {}
    for at, row in enumerate(rows):
        together.setdefault((row.run.project, *(own[at] for own in texts.values())), []).append(row)
    groups = [
        Group(dict(zip(texts, labels, strict=True)), scale, own)
        for (_, *labels), members in together.items()
        for scale, own in _by_scale(members).items()
    ]
    for rivals in _rivals(groups):
        iqms = [group.iqm() for group in rivals]
        if len(known := [iqm for iqm in iqms if iqm is not None]) > 1:
            best = max(known)
            for group, iqm in zip(rivals, iqms, strict=True):
                group.is_best = iqm == best
    return groups


def sorted_groups(groups: Sequence[Group], column: str, *, falling: bool) -> list[Group]:
    """By the score or a metric, they are ranked by its IQM within each scale. Otherwise their first rows decide."""

    def iqm(group: Group) -> Any:
        return UNSET if (value := group.iqm(column)) is None else value

    if column == "score" or column.startswith(METRIC):
        return [group for rivals in _rivals(groups) for group in in_order(rivals, iqm, falling=falling)]
    return in_order(groups, lambda group: value_of(group.rows[0], column), falling=falling)


def cautions(groups: Sequence[Group], columns: Sequence[str], *, is_all_but_seed: bool) -> str | None:
    """What would mislead whoever ranks these groups."""
    scored = [(row.run.name, summary_of(row.run)) for group in groups for row in group.rows if row.score is not None]
    keys = {column.removeprefix(CONFIG) for column in columns if column.startswith(CONFIG)}
    cut_short = [name for name, run in scored if state_name(run) in ("failed", "lost")]
    changed = [name for name, run in scored if keys.intersection(run.changed_keys)]
    found = [
        _lone_runs_hint(groups, columns) if is_all_but_seed else None,
        cut_short
        and f"runs that failed or were lost count with the score that they had reached: {listed(cut_short, 3)}",
        changed and f"runs that were resumed with other settings count under their first: {listed(changed, 3)}",
    ]
    return "; ".join(one for one in found if isinstance(one, str)) or None


def _lone_runs_hint(groups: Sequence[Group], columns: Sequence[str]) -> str | None:
    """A path or a time in the config makes each seed an experiment of its own."""
    if len(groups) < 3 or any(len(group.rows) > 1 for group in groups):
        return None
    unique = [one for one in columns if len({group.labels[one] for group in groups}) == len(groups)]
    names = ", ".join(column.removeprefix(CONFIG) for column in unique)
    return f"each run is alone, since no two have the same {names}; group by fewer keys" if unique else None


def _group_names(rows: Sequence[Row]) -> list[str]:
    loose: dict[tuple[str, str], list[int]] = {}
    for at, row in enumerate(rows):
        if not row.run.group:
            loose.setdefault((row.run.project, row.run.name), []).append(at)
    names, taken = [row.run.group or row.run.name for row in rows], {row.run.group for row in rows}
    for (_, name), places in loose.items():
        for key in swept_keys((rows[at] for at in places), seeds=False):
            for at, text in zip(places, value_texts([rows[at].config.get(key, UNSET) for at in places]), strict=True):
                names[at] += f", {key}={text}"
        for at in places if name in taken else ():
            names[at] += ", no group"
    return names


def _by_scale(rows: Sequence[Row]) -> dict[Scale, list[Row]]:
    """A run that has no score yet stays with the others of its env."""
    scales = [Scale(row.run.project, row.results.env, row.results.phase, row.results.transformed) for row in rows]
    scored = [scale for scale in dict.fromkeys(scales) if scale.phase]
    found: dict[Scale, list[Row]] = {}
    for row, scale in zip(rows, scales, strict=True):
        fitting = [other for other in scored if not scale.phase and scale.env in ("", other.env)]
        found.setdefault(fitting[0] if len(fitting) == 1 else scale, []).append(row)
    return found


def _rivals(groups: Iterable[Group]) -> list[list[Group]]:
    """The groups of each scale, with those that have no score last in their project."""
    found: dict[Scale, list[Group]] = {}
    for group in groups:
        found.setdefault(group.scale, []).append(group)
    order = sorted(found, key=lambda one: (natural_key(one.project), not one.phase, natural_key(one.env), one))
    return [found[scale] for scale in order]


@lru_cache(maxsize=1024)  # a dashboard asks for the same ones every few seconds
def _interval(scores: tuple[float, ...]) -> tuple[float, float]:
    resamples = min(RESAMPLES, max(_MOST_DRAWS // len(scores), _FEWEST_RESAMPLES))
    found = Bootstrap("iqm", CI, resamples, 0).of_rows(np.array([scores]))
    return float(found.low[0]), float(found.high[0])
