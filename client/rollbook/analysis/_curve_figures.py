"""The figures that have a line and a band for each group: learning curves and performance profiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from rollbook._columns.column import Array
from rollbook.analysis._captions import captions_of, described
from rollbook.analysis._figure_builder import FigureBuilder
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

_DOTTED = (0, (1, 1.2))


def draw_curves(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    refuse_columns(columns)
    keys, tasks = list(series_of(table, ["group", "team"])), tasks_of(table)
    x = "step" if "step" in table.column_names else "time"
    known = {(own.group, team, task): line for own in captions_of(table) for team, task, *line in own.finals}
    builder, any_ended, any_skipped = FigureBuilder(len(tasks), keys), False, False
    drawn: dict[tuple[Any, ...], list[Any]] = {key: [] for key in keys}
    for panel, (task, of_task) in zip(builder.panels, tasks.items(), strict=True):
        for key, rows in series_of(of_task, ["group", "team"]).items():
            rows, number = rows.sort_by(x), keys.index(key)
            along, value, n_runs = (numbers(rows, name) for name in (x, "value", "n_runs"))
            runs, final = known.get((key[0], key[1] if len(key) > 1 else None, task), (n_runs.max(), None))
            drawn[key].append((runs, final))
            is_whole = n_runs >= runs
            builder.line(panel, number, along, np.where(is_whole, value, np.nan))
            if not is_whole.all():
                _draw_dotted(builder, panel, number, along, value, is_whole)
                is_tail = bool(is_whole[0] and (np.diff(n_runs) <= 0).all())
                any_ended, any_skipped = any_ended or is_tail, any_skipped or not is_tail
            _draw_band(panel, along, rows, builder.look(number)["color"])
        builder.count_along(panel, "environment steps" if x == "step" else "seconds of training", whole=x == "step")
        panel.set_title(task_title(table, task))
    for number, (key, lines) in enumerate(drawn.items()):
        final = lines[0][1] if len(tasks) == 1 else None
        name = group_name(table, key, *(runs for runs, _ in lines))
        builder.name(number, name + ("" if final is None else f"\nfinal {_rounded(final)}"))
    if any_ended or any_skipped:
        builder.explain(_DOTTED, "where seeds are missing" if any_skipped else "after a seed ended")
    stat, name = described(table, "stat"), value_label(table)
    between = " " if len(name) <= SHORT_NAME and len(tasks) == 1 else "\n"
    builder.label_rows(between.join(filter(None, (name, interval_label(table, STAT_NAMES.get(stat, stat))))))
    add_notes(builder, table)
    return builder


def draw_profiles(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    refuse_columns(columns)
    series = series_of(table, ["group", "team"])
    builder = FigureBuilder(1, list(series))
    (panel,) = builder.panels
    # If every score is a threshold, the share is known to stand still between two of them.
    is_stepped = described(table, "thresholds") == "all"
    for number, (key, rows) in enumerate(series.items()):
        rows = rows.sort_by("threshold")
        thresholds, style = numbers(rows, "threshold"), "steps-post" if is_stepped else "default"
        builder.line(panel, number, thresholds, numbers(rows, "value"), drawstyle=style)
        _draw_band(panel, thresholds, rows, builder.look(number)["color"], is_stepped)
        builder.name(number, group_name(table, key, numbers(rows, "n_runs").max()))
    panel.set(xlabel=value_label(table), ylim=(-0.03, 1.03))
    panel.set_ylabel(f"runs above it {interval_label(table)}".strip())
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    add_notes(builder, table)
    return builder


def _draw_band(panel: Axes, x: Array, rows: pa.Table, color: Any, is_stepped: bool = False) -> None:
    low, high = numbers(rows, "low"), numbers(rows, "high")
    panel.fill_between(x, low, high, step="post" if is_stepped else None, color=color, alpha=0.18, linewidth=0)
    banded = np.pad(~np.isnan(low), 1)
    alone = banded[1:-1] & ~banded[:-2] & ~banded[2:]
    panel.vlines(x[alone], low[alone], high[alone], color=color, alpha=0.3, linewidth=3)


def _draw_dotted(builder: FigureBuilder, panel: Axes, series: int, step: Array, value: Array, is_whole: Array) -> None:
    """Every piece of a line that has a point at either end where some seeds have no value."""
    edges = np.flatnonzero(np.diff(np.pad(~is_whole, 1)))
    stretches = [np.arange(max(start - 1, 0), min(stop + 1, len(step))) for start, stop in edges.reshape(-1, 2)]
    x, y = (np.concatenate([np.append(own[places], np.nan) for places in stretches])[:-1] for own in (step, value))
    marked = builder.marks(series, y) & np.isin(x, step[~is_whole])
    hollow: dict[str, Any] = {"markerfacecolor": "white", "markeredgewidth": 0.6}
    panel.plot(x, y, linestyle=_DOTTED, markevery=marked.tolist(), **hollow, **builder.look(series))


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
