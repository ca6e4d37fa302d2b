"""What is drawn for each kind of table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rollbook._base.errors import BadQuery
from rollbook._columns.column import Array
from rollbook._measures.envs import TRANSFORMED
from rollbook._reading.stored_run import listed
from rollbook._store.arrow import to_numpy
from rollbook.analysis._captions import captions_of, described
from rollbook.analysis._figure_builder import FigureBuilder, short, wrapped
from rollbook.analysis._groups import label_text

_LARGEST = 1e300  # beyond this, an axis's own arithmetic overflows
_DOTTED, _DASHED = (0, (1, 1.2)), (0, (4, 2))
_STAT_NAMES = {"iqm": "IQM"}
_SO_FAR = {"reward": "top_reward", "win_rate": "mean_win_rate"}
_LIFE_POINTS = 50
_LIVES_A_POINT = 25
_MOST_CATEGORIES = 6
_SHORT_NAME = 18  # characters; a longer one needs a row of its own, or the width of several panels


def _curves(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    _refuse(columns)
    series = _series(table, ["group", "team"])
    lines = {(own.group, team): (runs, final) for own in captions_of(table) for team, runs, final in own.finals}
    builder, any_ended, any_skipped = FigureBuilder(1, list(series)), False, False
    (panel,) = builder.panels
    for number, (key, rows) in enumerate(series.items()):
        rows, color = rows.sort_by("step"), builder.look(number)["color"]
        step, value, low, high, n_runs = (_numbers(rows, name) for name in ("step", "value", "low", "high", "n_runs"))
        runs, final = lines.get((key[0], key[1] if len(key) > 1 else None), (n_runs.max(), None))
        is_whole = n_runs >= runs
        builder.line(panel, number, step, np.where(is_whole, value, np.nan))
        if not is_whole.all():
            _draw_dotted(builder, number, step, value, is_whole)
            is_tail = bool(is_whole[0] and (np.diff(n_runs) <= 0).all())
            any_ended, any_skipped = any_ended or is_tail, any_skipped or not is_tail
        panel.fill_between(step, low, high, color=color, alpha=0.18, linewidth=0)
        banded = np.pad(~np.isnan(low), 1)
        alone = banded[1:-1] & ~banded[:-2] & ~banded[2:]
        panel.vlines(step[alone], low[alone], high[alone], color=color, alpha=0.3, linewidth=3)
        builder.name(number, _group_name(table, key, runs) + ("" if final is None else f"\nfinal {_rounded(final)}"))
    if any_ended or any_skipped:
        builder.explain(_DOTTED, "where seeds are missing" if any_skipped else "after a seed ended")
    builder.count_along(panel, "environment steps")
    stat, ci = described(table, "stat"), described(table, "ci")
    how = f"({_STAT_NAMES.get(stat, stat)}, {float(ci) * 100:g}% CI)" if ci and _has_numbers(table, "low") else ""
    name = _value_name(table)
    panel.set_ylabel((" " if len(name) <= _SHORT_NAME else "\n").join(filter(None, (name, how))))
    _add_notes(builder, table)
    return builder


def _draw_dotted(builder: FigureBuilder, series: int, step: Array, value: Array, is_whole: Array) -> None:
    """Every piece of a line that has a point at either end where some seeds have no value."""
    edges = np.flatnonzero(np.diff(np.pad(~is_whole, 1)))
    stretches = [np.arange(max(start - 1, 0), min(stop + 1, len(step))) for start, stop in edges.reshape(-1, 2)]
    x, y = (np.concatenate([np.append(own[places], np.nan) for places in stretches])[:-1] for own in (step, value))
    marked = builder.marks(series, y) & np.isin(x, step[~is_whole])
    hollow: dict[str, Any] = {"markerfacecolor": "white", "markeredgewidth": 0.6}
    builder.panels[0].plot(x, y, linestyle=_DOTTED, markevery=marked.tolist(), **hollow, **builder.look(series))


def _comparison(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    _refuse(columns)
    series, stats = _series(table, ["group", "team"]), table["stat"].unique().to_pylist()
    names = [_group_name(table, key, _numbers(rows, "n_runs").max()) for key, rows in series.items()]
    row_height = 0.22 + 0.13 * max(name.count("\n") for name in names)
    builder = FigureBuilder(len(stats), list(series), panel_height=0.75 + row_height * len(series))
    for panel, stat in zip(builder.panels, stats, strict=True):
        for number, rows in enumerate(series.values()):
            rows = rows.filter(pc.equal(rows["stat"], stat))
            value, low, high = (_numbers(rows, name) for name in ("value", "low", "high"))
            if not np.isnan(high - low).any():
                panel.barh(number, high - low, 0.6, low, color=builder.look(number)["color"], alpha=0.6, linewidth=0)
            panel.vlines(value, number - 0.3, number + 0.3, color="black", linewidth=1.2)
        panel.set_yticks(range(len(series)), names if panel is builder.panels[0] else [])
        panel.set(title=short(_STAT_NAMES.get(stat, stat)), ylim=(len(series) - 0.4, -0.6))
        if len(name := _value_name(table)) <= _SHORT_NAME or panel is builder.panels[len(stats) // 2]:
            panel.set_xlabel(name)
        panel.use_sticky_edges = False
        if panel is not builder.panels[0]:
            panel.sharex(builder.panels[0])
        panel.margins(x=0.08)
        panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        panel.tick_params(axis="y", length=0, labelsize=8)
        panel.grid(False, axis="y")
        panel.spines["left"].set_visible(False)
    _add_notes(builder, table)
    return builder


def _team_report(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    series, names = _series(table, ["team"]), _checked(table, columns or list(_SO_FAR))
    # Outside training the clock stands still, so windows of one test run would lie on top of each other.
    is_timed = all(len(rows["step"].unique()) == rows.num_rows for rows in series.values())
    builder = FigureBuilder(len(names), list(series), panel_height=2.3)
    beside = {name: _SO_FAR[name] for name in names if _SO_FAR.get(name) in table.column_names}
    for panel, name in zip(builder.panels, names, strict=True):
        for number, rows in enumerate(series.values()):
            x = _numbers(rows, "step" if is_timed else "episodes")
            builder.line(panel, number, x, _numbers(rows, name))
            if name in beside:
                color = builder.look(number)["color"]
                panel.plot(x, _numbers(rows, beside[name]), color=color, linestyle=_DASHED, linewidth=0.8)
        builder.count_along(panel, "environment steps" if is_timed else "episodes")
        panel.set_ylabel(_column_name(table, name, name.replace("_", " ")))
        if name.endswith("win_rate"):
            panel.set_ylim(-0.03, 1.03)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    _name_teams(builder, series)
    if beside:
        builder.explain(_DASHED, f"{' and '.join(beside.values()).replace('_', ' ')} so far")
    _add_notes(builder, table)
    return builder


def _lives(table: pa.Table, columns: Sequence[str] | None) -> FigureBuilder:
    names = _checked(table, columns or _life_columns(table))
    # Lives are in order of their end, so their place among all teams' is a time that the teams share.
    ended = table.select(list(dict.fromkeys(["team", *names]))).append_column("", pa.array(np.arange(len(table))))
    series = _series(ended, ["team"])
    series = dict(sorted(series.items(), key=lambda item: (item[0] == (None,), str(item[0]))))
    points = min(_LIFE_POINTS, max(len(table) // (_LIVES_A_POINT * len(series)), min(len(table), 10)))
    builder = FigureBuilder(len(names), list(series), panel_height=1.9)
    for panel, name in zip(builder.panels, names, strict=True):
        for number, rows in enumerate(series.values()):
            values = _numbers(rows, name)
            known = ~np.isnan(values)
            window = to_numpy(rows[""])[known] * points // len(table)
            counts = np.bincount(window, minlength=points)
            filled = np.flatnonzero(counts)
            means = np.bincount(window, values[known], points)[filled] / counts[filled]
            builder.line(panel, number, (filled + 1) * len(table) / points, means)
        builder.count_along(panel, "lives ended")
        kind, _, category = name.partition("_")
        label = f"{kind}: {category}" if category and kind in ("counts", "unique", "explore") else name
        panel.set_ylabel(_column_name(table, name, label))
    _name_teams(builder, series)
    _add_notes(builder, table)
    return builder


# The columns that tell each kind of table, and what draws it.
BY_COLUMNS: list[tuple[set[str], Callable[[pa.Table, Sequence[str] | None], FigureBuilder]]] = [
    ({"group", "step", "value", "low", "high", "n_runs"}, _curves),
    ({"group", "stat", "value", "low", "high", "n_runs"}, _comparison),
    ({"team", "episodes", "step", "reward", "win_rate"}, _team_report),
    ({"team", "lifetime", "reward"}, _lives),
]


def _life_columns(table: pa.Table) -> list[str]:
    """Beside the figures of a whole life, one for each of the most visited categories."""
    visits = {name: pc.sum(table[name]).as_py() or 0 for name in table.column_names if name.startswith("counts_")}
    most = set(sorted(visits, key=visits.__getitem__, reverse=True)[:_MOST_CATEGORIES])
    explored = ((name, name.replace("counts", "explore", 1)) for name in visits if name in most)
    by_category = [explore if explore in table.column_names else counts for counts, explore in explored]
    optional = [name for name in ("value", "explore") if name in table.column_names and _has_numbers(table, name)]
    return ["lifetime", "reward", *optional, *by_category]


def _series(table: pa.Table, keys: list[str]) -> dict[tuple[Any, ...], pa.Table]:
    """The rows of each line, in order of first appearance."""
    places: dict[tuple[Any, ...], list[int]] = {}
    for place, key in enumerate(zip(*(table[k].to_pylist() for k in keys if k in table.column_names), strict=True)):
        places.setdefault(key, []).append(place)
    return {key: table.take(own) for key, own in places.items()}


def _group_name(table: pa.Table, key: tuple[Any, ...], runs: float) -> str:
    group, *team = key
    seeds = f" (n = {runs:.0f})" if max(runs, _numbers(table, "n_runs").max()) > 1 else ""
    return wrapped(label_text(described(table, "by"), group), *filter(None, team)) + seeds


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def _value_name(table: pa.Table) -> str:
    """What the column `value` holds."""
    name = _metrics(table) or described(table, "metric") or "value"
    return _in_phase(table, f"{described(table, 'scale')} {name}".strip())


def _column_name(table: pa.Table, column: str, label: str) -> str:
    """For a panel of one run's figures."""
    is_reward = column in ("reward", "top_reward")
    return _in_phase(table, label.replace("reward", _metrics(table) or "reward") if is_reward else label)


def _metrics(table: pa.Table) -> str:
    """What the rows call their values, which they do only beside a transformed reward."""
    names = table["metric"].unique().drop_null().to_pylist() if "metric" in table.column_names else []
    parts = {part for name in names for part in str(name).split(" and ")}
    return " and ".join(sorted(parts, key=lambda part: (part == TRANSFORMED, part)))


def _in_phase(table: pa.Table, name: str) -> str:
    phase = described(table, "phase")
    return short(name) if phase in ("", "train") else f"{short(name)} in {short(phase)}"


def _add_notes(builder: FigureBuilder, table: pa.Table) -> None:
    """What a reader must know to trust the figure."""
    captions = captions_of(table)
    if keys := sorted({key for caption in captions for key in caption.differing}):
        builder.note(f"Pooled runs differ in {listed(list(map(short, keys)), 20)}.")
    if count := sum(caption.interrupted for caption in captions):
        builder.note(f"{count:,} interrupted {'episode is' if count == 1 else 'episodes are'} left out.")
    if count := sum(caption.lost for caption in captions):
        builder.note(f"{count:,} {'life has' if count == 1 else 'lives have'} no total, as a reward was lost.")


def _name_teams(builder: FigureBuilder, series: dict[tuple[Any, ...], pa.Table]) -> None:
    for number, (team,) in enumerate(series):
        if team is not None or len(series) > 1:
            builder.name(number, "no team" if team is None else short(team))


def _numbers(table: pa.Table, name: str) -> Array:
    """NaN for whatever cannot be drawn."""
    values = to_numpy(table[name].cast(pa.float64(), safe=False).fill_null(np.nan))
    return np.where(np.abs(values) <= _LARGEST, values, np.nan)


def _has_numbers(table: pa.Table, name: str) -> bool:
    return not np.isnan(_numbers(table, name)).all()


def _checked(table: pa.Table, columns: Sequence[str]) -> list[str]:
    numeric = [f.name for f in table.schema if pa.types.is_integer(f.type) or pa.types.is_floating(f.type)]
    for name in columns:
        if name not in numeric:
            raise BadQuery(f"the table has no column of numbers named {name!r}; it has {listed(numeric, 20)}")
    return list(columns)


def _refuse(columns: Sequence[str] | None) -> None:
    if columns is not None:
        raise BadQuery("columns chooses the panels of a team report or of lives; for this table, filter its rows")
