"""The figures of final scores, with a row for each group or pair: aggregates, improvements and single runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rollbook.analysis._captions import described
from rollbook.analysis._figure_builder import FigureBuilder, short
from rollbook.analysis._figure_data import (
    SHORT_NAME,
    STAT_NAMES,
    add_notes,
    group_name,
    interval_label,
    numbers,
    refuse_columns,
    series_of,
    task_title,
    tasks_of,
    value_label,
)

_MARGIN_INCHES = 0.75  # of a panel's height, for its title and its axis


def draw_comparison(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    refuse_columns(columns)
    series, stats = series_of(table, ["group", "team"]), table["stat"].unique().to_pylist()
    names = [group_name(table, key, numbers(rows, "n_runs").max()) for key, rows in series.items()]
    builder = FigureBuilder(len(stats), list(series), panel_height=_height(names))
    for panel, stat in zip(builder.panels, stats, strict=True):
        for number, rows in enumerate(series.values()):
            _draw_interval(panel, number, rows.filter(pc.equal(rows["stat"], stat)), builder.look(number)["color"])
        _lay_out_rows(panel, names, is_named=panel is builder.panels[0])
        panel.set_title(short(STAT_NAMES.get(stat, stat)))
        if len(name := value_label(table)) <= SHORT_NAME or panel is builder.panels[len(stats) // 2]:
            panel.set_xlabel(name)
        if panel is not builder.panels[0]:
            panel.sharex(builder.panels[0])
    add_notes(builder, table)
    return builder


def draw_improvements(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    """Of two rows that mirror each other, it draws the one that has the likelier winner first."""
    refuse_columns(columns)
    pairs: dict[tuple[Any, ...], pa.Table] = {}
    for (group, other, *team), rows in series_of(table, ["group", "other", "team"]).items():
        mirror = (other, group, *team)
        if mirror not in pairs or numbers(pairs[mirror], "value")[0] < numbers(rows, "value")[0]:
            pairs.pop(mirror, None)
            pairs[(group, other, *team)] = rows
    names = []
    for group, other, *team in pairs:
        first, second = group_name(table, (group, *team)), group_name(table, (other,))
        names.append((" > " if len(first + second) <= SHORT_NAME else "\n> ").join([first, second]))
    # A group has the colour that it has in the other figures.
    keys = list(series_of(table, ["group", "team"]))
    builder = FigureBuilder(1, keys, panel_height=_height(names), fits_rows=True)
    (panel,) = builder.panels
    for number, ((group, _, *team), rows) in enumerate(pairs.items()):
        _draw_interval(panel, number, rows, builder.look(keys.index((group, *team)))["color"])
    _lay_out_rows(panel, names, is_named=True)
    panel.axvline(0.5, color="0.35", linewidth=0.6, linestyle=(0, (4, 2)))
    panel.set(xlim=(-0.02, 1.02), xticks=[0, 0.25, 0.5, 0.75, 1])
    panel.set_xlabel(f"probability of a higher\n{value_label(table)} {interval_label(table)}".strip())
    add_notes(builder, table)
    return builder


def draw_scores(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    """A panel for each task, with a mark for each run."""
    refuse_columns(columns)
    keys, tasks = list(series_of(table, ["group", "team"])), tasks_of(table)
    names = [group_name(table, key) for key in keys]
    builder = FigureBuilder(len(tasks), keys, panel_height=_height(names), fits_rows=True)
    for panel, (task, of_task) in zip(builder.panels, tasks.items(), strict=True):
        for key, rows in series_of(of_task, ["group", "team"]).items():
            number, values = keys.index(key), numbers(rows, "value")
            # Each run has a height of its own, so that equal scores do not hide each other.
            heights = number + np.linspace(-0.35, 0.35, len(values) + 2)[1:-1]
            panel.plot(values, heights, linestyle="", markeredgewidth=0, alpha=0.8, **builder.look(number))
        _lay_out_rows(panel, names, is_named=panel in builder.first_in_rows)
        panel.set(title=task_title(table, task), xlabel=value_label(table))
        if described(table, "scale") and panel is not builder.panels[0]:
            panel.sharex(builder.panels[0])
    add_notes(builder, table)
    return builder


def _height(names: Sequence[str]) -> float:
    return _MARGIN_INCHES + (0.22 + 0.13 * max(name.count("\n") for name in names)) * len(names)


def _draw_interval(panel: Axes, place: int, rows: pa.Table, color: Any) -> None:
    value, low, high = (numbers(rows, name) for name in ("value", "low", "high"))
    if not np.isnan(high - low).any():
        panel.barh(place, high - low, 0.6, low, color=color, alpha=0.6, linewidth=0)
    panel.vlines(value, place - 0.3, place + 0.3, color="black", linewidth=1.2)


def _lay_out_rows(panel: Axes, names: Sequence[str], is_named: bool) -> None:
    panel.set_yticks(range(len(names)), names if is_named else [])
    panel.set_ylim(len(names) - 0.4, -0.6)
    panel.use_sticky_edges = False
    panel.margins(x=0.08)
    panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    panel.tick_params(axis="y", length=0, labelsize=8)
    panel.grid(False, axis="y")
    panel.spines["left"].set_visible(False)
