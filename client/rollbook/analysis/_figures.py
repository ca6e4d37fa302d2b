"""Which figure each kind of table gets, and the figures of one run: its team report and its lives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.ticker import PercentFormatter

from rollbook._base.errors import BadQuery
from rollbook._reading.stored_run import listed
from rollbook._store.arrow import to_numpy
from rollbook.analysis._curve_figures import draw_curves, draw_profiles
from rollbook.analysis._figure_builder import FigureBuilder, short
from rollbook.analysis._figure_data import add_notes, column_label, has_numbers, numbers, series_of
from rollbook.analysis._score_figures import draw_comparison, draw_improvements, draw_scores

_DASHED = (0, (4, 2))
_SO_FAR = {"reward": "top_reward", "win_rate": "mean_win_rate"}
_LIFE_POINTS = 50
_LIVES_A_POINT = 25
_MOST_CATEGORIES = 6


def _team_report(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    series, names = series_of(table, ["team"]), _checked(table, columns or list(_SO_FAR))
    # Outside training the clock stands still, so windows of one test run would lie on top of each other.
    is_timed = all(len(rows["step"].unique()) == rows.num_rows for rows in series.values())
    builder = FigureBuilder(len(names), list(series), panel_height=2.3)
    beside = {name: _SO_FAR[name] for name in names if _SO_FAR.get(name) in table.column_names}
    for panel, name in zip(builder.panels, names, strict=True):
        for number, rows in enumerate(series.values()):
            x = numbers(rows, "step" if is_timed else "episodes")
            builder.line(panel, number, x, numbers(rows, name))
            if name in beside:
                color = builder.look(number)["color"]
                panel.plot(x, numbers(rows, beside[name]), color=color, linestyle=_DASHED, linewidth=0.8)
        builder.count_along(panel, "environment steps" if is_timed else "episodes")
        panel.set_ylabel(column_label(table, name, name.replace("_", " ")))
        if name.endswith("win_rate"):
            panel.set_ylim(-0.03, 1.03)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    _name_teams(builder, series)
    if beside:
        builder.explain(_DASHED, f"{' and '.join(beside.values()).replace('_', ' ')} so far")
    add_notes(builder, table)
    return builder


def _lives(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    names = _checked(table, columns or _life_columns(table))
    # Lives are in order of their end, so their place among all teams' is a time that the teams share.
    ended = table.select(list(dict.fromkeys(["team", *names]))).append_column("", pa.array(np.arange(len(table))))
    series = series_of(ended, ["team"])
    series = dict(sorted(series.items(), key=lambda item: (item[0] == (None,), str(item[0]))))
    points = min(_LIFE_POINTS, max(len(table) // (_LIVES_A_POINT * len(series)), min(len(table), 10)))
    builder = FigureBuilder(len(names), list(series), panel_height=1.9)
    for panel, name in zip(builder.panels, names, strict=True):
        for number, rows in enumerate(series.values()):
            values = numbers(rows, name)
            known = ~np.isnan(values)
            window = to_numpy(rows[""])[known] * points // len(table)
            counts = np.bincount(window, minlength=points)
            filled = np.flatnonzero(counts)
            means = np.bincount(window, values[known], points)[filled] / counts[filled]
            builder.line(panel, number, (filled + 1) * len(table) / points, means)
        builder.count_along(panel, "lives ended")
        kind, _, category = name.partition("_")
        label = f"{kind}: {category}" if category and kind in ("counts", "unique", "explore") else name
        panel.set_ylabel(column_label(table, name, label))
    _name_teams(builder, series)
    add_notes(builder, table)
    return builder


# The columns that tell each kind of table, and what draws it.
BY_COLUMNS: list[tuple[set[str], Callable[[pa.Table, Sequence[str] | None], FigureBuilder]]] = [
    ({"group", "step", "value", "low", "high", "n_runs"}, draw_curves),
    ({"group", "time", "value", "low", "high", "n_runs"}, draw_curves),
    ({"group", "threshold", "value", "low", "high", "n_runs"}, draw_profiles),
    ({"group", "other", "value", "low", "high"}, draw_improvements),
    ({"group", "task", "run", "value"}, draw_scores),
    ({"group", "stat", "value", "low", "high", "n_runs"}, draw_comparison),
    ({"team", "episodes", "step", "reward", "win_rate"}, _team_report),
    ({"team", "lifetime", "reward"}, _lives),
]


def _life_columns(table: pa.Table) -> list[str]:
    """Beside the figures of a whole life, one for each of the most visited categories."""
    visits = {name: pc.sum(table[name]).as_py() or 0 for name in table.column_names if name.startswith("counts_")}
    most = set(sorted(visits, key=visits.__getitem__, reverse=True)[:_MOST_CATEGORIES])
    explored = ((name, name.replace("counts", "explore", 1)) for name in visits if name in most)
    by_category = [explore if explore in table.column_names else counts for counts, explore in explored]
    optional = [name for name in ("value", "explore") if name in table.column_names and has_numbers(table, name)]
    return ["lifetime", "reward", *optional, *by_category]


def _name_teams(builder: FigureBuilder, series: dict[tuple[Any, ...], pa.Table]) -> None:
    for number, (team,) in enumerate(series):
        if team is not None or len(series) > 1:
            builder.name(number, "no team" if team is None else short(team))


def _checked(table: pa.Table, columns: Sequence[str]) -> list[str]:
    numeric = [f.name for f in table.schema if pa.types.is_integer(f.type) or pa.types.is_floating(f.type)]
    for name in columns:
        if name not in numeric:
            raise BadQuery(f"the table has no column of numbers named {name!r}; it has {listed(numeric, 20)}")
    return list(columns)
