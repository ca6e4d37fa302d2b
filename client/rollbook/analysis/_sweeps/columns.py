"""The columns of a list of runs: what people may call each, its value in a row, and its order.

A column is one of `FIELDS`, `config/<key>` or `metric/<name>`.
"""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from rollbook._base.errors import BadQuery
from rollbook._base.natural import natural_key
from rollbook._book.rows import Row
from rollbook._measures.configs import UNSET, names_seed, value_text, varying
from rollbook._reading.stored_run import listed, state_name

_Item = TypeVar("_Item")
CONFIG, METRIC = "config/", "metric/"
FIELDS: dict[str, Callable[[Row], Any]] = {
    "name": lambda row: row.run.name,
    "id": lambda row: row.run.id,
    "project": lambda row: row.run.project,
    "group": lambda row: row.run.group,
    "user": lambda row: row.run.user,
    "tag": lambda row: row.run.tags or None,
    "state": lambda row: state_name(row.summary),
    "steps": lambda row: row.summary.steps,
    "episodes": lambda row: row.summary.episodes,
    "rate": lambda row: steps_per_second(row),
    "drops": lambda row: sum(row.summary.dropped.values()),
    "started": lambda row: row.summary.started_at_micros / 1e6,
    "score": lambda row: row.score,
    "env": lambda row: row.results.env or None,
}
# Many configs have keys of these names, and a person who types one means the key.
_CONFIG_FIRST = ("env", "rate", "drops", "started")


def value_of(row: Row, column: str) -> Any:
    """`UNSET` if the run has none. A config's value may be None."""
    if column.startswith(CONFIG):
        return row.config.get(column.removeprefix(CONFIG), UNSET)
    value = row.results.metrics.get(column.removeprefix(METRIC)) if column.startswith(METRIC) else FIELDS[column](row)
    return UNSET if value is None else value


def steps_per_second(row: Row) -> float | None:
    """Over the time in which the run had a process."""
    run = row.summary
    micros = (run.ended_at_micros or run.heard_at_micros) - run.started_at_micros - run.down_micros
    return run.steps / micros * 1e6 if micros > 0 else None


def needs_results(name: str) -> bool:
    """Whether rows need their results before `name` can be looked for or read."""
    return name in ("score", "env") or name.startswith((METRIC, "metric:"))


def column_named(name: str, rows: Sequence[Row], *, fields_first: bool = False) -> str:
    """The column that a person means. A nested key may be written with dots, or by its last parts alone.

    Raises:
        BadQuery: No run has such a column, or it fits several.
    """
    if name in FIELDS and (fields_first or name not in _CONFIG_FIRST or not any(name in row.config for row in rows)):
        return name
    keys = config_keys(rows)
    if name.startswith((METRIC, "metric:")) and name not in keys:
        return METRIC + _one_of(name[len(METRIC) :], metric_names(rows), "metric", "")
    is_marked = name.startswith("config:") or (name.startswith(CONFIG) and name[len(CONFIG) :] in keys)
    advice = "" if is_marked else f"; for a logged metric, write {METRIC}{name}"
    return CONFIG + _one_of(name[len(CONFIG) :] if is_marked else name, keys, "config key", advice)


def _one_of(name: str, names: Collection[str], kind: str, advice: str) -> str:
    if name in names:
        return name
    paths, wanted = {one: "/" + one.replace(".", "/") for one in sorted(names)}, "/" + name.replace(".", "/")
    found = [one for one, path in paths.items() if path == wanted]
    found = found or [one for one, path in paths.items() if path.endswith(wanted)]
    if len(found) == 1:
        return found[0]
    if found:
        raise BadQuery(f"{name!r} fits several {kind}s; write one in full: {listed(found)}")
    ends = set(difflib.get_close_matches(name, {path.rpartition("/")[2] for path in paths.values()}))
    near = [one for one, path in paths.items() if path.rpartition("/")[2] in ends]
    if near := near or difflib.get_close_matches(name, paths):
        raise BadQuery(f"no run has the {kind} {name!r}; the nearest are {listed(near)}")
    choices = f"; they have {listed(list(paths))}" if paths else ""
    raise BadQuery(f"no run has the {kind} {name!r}{choices}{advice}")


def config_keys(rows: Iterable[Row]) -> set[str]:
    return set[str]().union(*(row.config for row in rows))


def metric_names(rows: Iterable[Row]) -> set[str]:
    return set[str]().union(*(row.results.metrics for row in rows))


def swept_keys(rows: Iterable[Row], *, seeds: bool = True) -> list[str]:
    """The config keys in which the runs of a project differ, with those that name a seed last or left out."""
    by_project: dict[str, dict[str, Row]] = {}
    for row in rows:
        if not row.summary.damage:
            by_project.setdefault(row.run.project, {})[row.summary.config] = row
    found = {key for own in by_project.values() for key in varying([row.config for row in own.values()], seeds=seeds)}
    return sorted(found, key=lambda key: (names_seed(key, ()), natural_key(key)))


def in_order(items: Iterable[_Item], value: Callable[[_Item], Any], *, falling: bool) -> list[_Item]:
    """Numbers come before text, and what has no value or is NaN is always last. Equal items keep their order."""
    numbers, texts, rest = [], [], []
    for item in items:
        if (own := value(item)) is UNSET or (isinstance(own, float) and math.isnan(own)):
            rest.append(item)
        elif isinstance(own, (int, float)):
            numbers.append((own, item))
        else:
            texts.append((natural_key(value_text(own).casefold()), item))
    numbers.sort(key=lambda pair: pair[0], reverse=falling)
    texts.sort(key=lambda pair: pair[0], reverse=falling)
    return [item for _, item in numbers] + [item for _, item in texts] + rest


def sorted_rows(rows: Iterable[Row], column: str, *, falling: bool) -> list[Row]:
    return in_order(rows, lambda row: value_of(row, column), falling=falling)
