"""`rollbook runs`."""

import csv
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import click

from rollbook._base.errors import RollbookError
from rollbook._book.rows import Row, check_scoring, warn_of_unread, with_results
from rollbook._measures.configs import UNSET, value_texts
from rollbook._measures.envs import TRANSFORMED
from rollbook._reading.stored_run import STATES, overview
from rollbook.analysis._sweeps import columns, groups
from rollbook.analysis._sweeps.columns import CONFIG, METRIC, column_named, value_of
from rollbook.analysis._sweeps.filters import filtered
from rollbook_service.cli import output
from rollbook_service.cli.cells import printed_csv_cell
from rollbook_service.cli.options import json_option, open_book, project_option, url_option

_LEAST_NEEDED = ("group", "user", "size", "episodes", "last heard", "tags", "phase", "steps", "project", "id")


class _Column(NamedTuple):
    name: str  # in CSV
    values: list[Any]
    cells: Sequence[Any]  # for the eye; none if it is only in CSV
    heading: str


@click.command()
@url_option
@project_option
@click.option("--group", metavar="NAME", help="Only this group.")
@click.option("--state", type=click.Choice(STATES), help="Only runs in this state.")
@click.option(
    "--filter", "terms", metavar="TERMS", multiple=True, help="Only runs that pass, as in 'lr<0.01 seed=0,1'."
)
@click.option("--metric", "metrics", metavar="NAME", multiple=True, help="Show its last value. May be repeated.")
@click.option("--sort", metavar="KEY", help="Such as score, lr or metric/loss. With - in front, the greatest is first.")
@click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    help=f"List groups, each with its IQM and 95% interval. May be repeated, or be {groups.ALL_BUT_SEED}.",
)
@click.option("--phase", metavar="NAME", help="Whose episodes give the score.  [default: eval if it has one, or train]")
@click.option("--last", type=float, default=0.1, show_default=True, help="The share of a run that its score is over.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N rows.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(
    url: str | None,
    project: str | None,
    group: str | None,
    state: str | None,
    terms: tuple[str, ...],
    metrics: tuple[str, ...],
    sort: str | None,
    by: tuple[str, ...],
    phase: str | None,
    last: float,
    limit: int | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """List runs with their final scores and the config keys in which they differ, in order of start."""
    if as_json and as_csv:
        raise click.UsageError("--json and --csv cannot go together; choose one")
    try:
        scoring = check_scoring(phase, last)
    except ValueError as error:
        raise RollbookError(str(error)) from None
    runs = open_book(url, project).runs(group=group, state=state)
    with output.progress("reading scores"):
        rows, reason = filtered([Row(run) for run in runs], " ".join(terms), scoring)
        sort = sort or ("-score" if by else "started")
        name, falling = sort.removeprefix("-"), sort.startswith("-")
        if by or metrics or columns.needs_results(name):
            rows = with_results(rows, scoring)
        if not rows:
            return _print_none(reason, as_json, is_filtered=(project, group, state) != (None, None, None))
        shown = [column_named(f"metric:{metric.removeprefix(METRIC)}", rows) for metric in metrics]
        column = column_named(name, rows, fields_first=True)
        rows = columns.sorted_rows(rows, column, falling=falling)
        rows = rows if by else with_results(rows[:limit], scoring)
    warn_of_unread(rows)
    if by:
        found = groups.sorted_groups(_groups(rows, by), column, falling=falling)[:limit]
        if as_json:
            return output.print_json([_group_facts(one, shown) for one in found])
        return _print(_group_columns(found, shown), as_csv)
    if as_json:
        return output.print_json([_run_facts(row) for row in rows])
    _print(_run_columns(rows, shown), as_csv)


def _print_none(reason: str | None, as_json: bool, *, is_filtered: bool) -> None:
    if as_json:
        output.print_json([])
    if reason or not as_json:
        output.print_problem(reason or ("no run matches these filters" if is_filtered else "the store has no runs yet"))


def _groups(rows: list[Row], by: Sequence[str]) -> list[groups.Group]:
    is_all = groups.ALL_BUT_SEED in by
    keys = groups.all_but_seed(rows) if is_all else []
    keys = list(dict.fromkeys(keys + [column_named(name, rows) for name in by if name != groups.ALL_BUT_SEED]))
    found = groups.groups_of(rows, keys, is_all_but_seed=is_all)
    if hint := groups.cautions(found, keys, is_all_but_seed=is_all):
        output.print_problem(hint)
    return found


def _run_facts(row: Row) -> dict[str, Any]:
    results = row.results
    scored = {"score": row.score, "phase": results.phase or None, "env": results.env or None}
    metrics = dict(sorted(results.metrics.items()))
    return overview(row.run) | scored | {"transformed": results.transformed, "config": row.config, "metrics": metrics}


def _group_facts(group: groups.Group, metrics: Sequence[str]) -> dict[str, Any]:
    low, high = group.interval() or (None, None)
    return {
        "project": group.scale.project,
        "by": {column: _shared(group, column) for column in group.labels},
        "env": group.scale.env or None,
        "phase": group.scale.phase or None,
        "transformed": group.scale.transformed,
        "n_runs": len(group.scores),
        "iqm": group.iqm(),
        "low": low,
        "high": high,
        "best": group.is_best,
        "pooled": group.pooled,
        "metrics": {column.removeprefix(METRIC): group.iqm(column) for column in metrics},
        "runs": [row.run.id for row in group.rows],
    }


def _shared(group: groups.Group, column: str) -> Any:
    value = group.labels[column] if column == "group" else value_of(group.rows[0], column)
    return None if value is UNSET else value


def _run_columns(rows: Sequence[Row], metrics: Sequence[str]) -> list[_Column]:
    facts = [overview(row.run) for row in rows]

    def fact(name: str, text: Any = None, heading: str | None = None) -> _Column:
        values = [one[name] for one in facts]
        return _Column(name, values, list(map(text, values)) if text else values, heading or name)

    def config(key: str) -> _Column:
        values = [value_of(row, key) for row in rows]
        cells = ["" if value is UNSET else text for value, text in zip(values, value_texts(values), strict=True)]
        return _Column(key, [None if value is UNSET else value for value in values], cells, _heading(key))

    return [
        *map(fact, ("project", "name", "id", "group", "state")),
        *(fact(name, output.number_text) for name in ("steps", "episodes")),
        fact("user"),
        fact("tags", ", ".join),
        _figures("score", [row.score for row in rows]),
        *_scale_columns([row.results for row in rows]),
        *(config(CONFIG + key) for key in columns.swept_keys(rows)),
        *(_figures(name, [row.results.metrics.get(name.removeprefix(METRIC)) for row in rows]) for name in metrics),
        fact("size_bytes", output.size_text, "size"),
        fact("heard_at", output.age_text, "last heard"),
        fact("dropped", output.drops_text),
    ]


def _group_columns(found: Sequence[groups.Group], metrics: Sequence[str]) -> list[_Column]:
    facts = [_group_facts(group, metrics) for group in found]
    keys = [
        _Column(key, [one["by"][key] for one in facts], [one.labels[key] for one in found], _heading(key))
        for key in found[0].labels
        if key not in ("project", "env")
    ]
    return [
        _texts("project", [group.scale.project for group in found]),
        *_scale_columns([group.scale for group in found]),
        *keys,
        *(_figures(name, [one[name] for one in facts]) for name in ("n_runs", "iqm", "low", "high")),
        _Column("best", [one.is_best for one in found], ["*" * one.is_best for one in found], "best"),
        *(_figures(name, [group.iqm(name) for group in found]) for name in metrics),
        _texts("pooled", [", ".join(group.pooled) for group in found]),
    ]


def _scale_columns(scales: Sequence[Any]) -> list[_Column]:
    phases = [f"{one.phase}, {TRANSFORMED}" if one.transformed else one.phase for one in scales]
    return [
        _texts("env", [one.env for one in scales]),
        _Column("phase", [one.phase for one in scales], phases, "phase"),
        _Column("transformed", [one.transformed for one in scales], (), ""),
    ]


def _heading(column: str) -> str:
    """A config key is written in full where it would read like another column."""
    key = column.removeprefix(CONFIG)
    return column if key in (*columns.FIELDS, *_LEAST_NEEDED) else key


def _texts(name: str, values: list[str]) -> _Column:
    return _Column(name, values, values, name)


def _figures(name: str, values: list[Any]) -> _Column:
    return _Column(name, values, list(map(output.number_text, values)), name.removeprefix(METRIC))


def _print(table: Sequence[_Column], as_csv: bool) -> None:
    if as_csv:
        lines = zip(*([column.name, *column.values] for column in table), strict=True)
        csv.writer(sys.stdout).writerows(map(printed_csv_cell, line) for line in lines)
    else:
        filled = [column for column in table if any(column.cells)]
        optional = _LEAST_NEEDED if any(column.name == "id" for column in table) else ("project", "phase")
        cells = zip(*(column.cells for column in filled), strict=True)
        output.print_table([column.heading for column in filled], cells, optional=optional)
