"""What runs have curves of, and the curves."""

import math
from functools import partial
from typing import Any

import numpy as np

from rollbook import Book
from rollbook._base import limits
from rollbook._base.errors import BadQuery
from rollbook.analysis._bootstrap import STATS
from rollbook.analysis._charts import Chart, Charts, Line
from rollbook_service.dashboard.queries.arguments import Arguments

_FEWEST_BINS = 16
_ENOUGH_ATTENDANCE = 0.85
_WIN_RATE = "team:win_rate"
_ENOUGH_MATCHES = 20  # of one run in one point
_FEWEST_WIN_RATE_BINS = 4
_CHARTS = Charts()  # it remembers the runs that have ended for as long as this worker lives


def metrics(book: Book, arguments: Arguments) -> dict[str, list[str]]:
    return _CHARTS.offered(arguments.runs(book))._asdict()


def curve(book: Book, arguments: Arguments) -> dict[str, Any]:
    """With `fit`, it takes fewer bins where most would hold only some of the seeds, as happens with rare values.

    It does so too where a win rate would rest on a handful of matches.
    """
    start, stop = span(arguments)
    runs, by = arguments.runs(book), arguments.texts("by") or ["group"]
    if not all(0 < len(key.encode()) <= limits.NAME_BYTES for key in by):
        raise BadQuery(f"each key of by must have 1 to {limits.NAME_BYTES:,} bytes; check the address")
    # Runs of different projects are not seeds of one experiment, whatever their groups are called.
    by = ["project", *by] if len({run.project for run in runs}) > 1 else by
    chart_of = partial(
        _CHARTS.chart,
        runs,
        arguments.name("metric"),
        phase=arguments.name("phase", "train"),
        by=by if len(by) > 1 else by[0],
        start=start,
        stop=stop,
        stat=arguments.choice("stat", STATS, "iqm"),
    )
    bins, fit, each_run = arguments.whole("bins", 128, least=1), arguments.flag("fit"), arguments.flag("each_run")
    chart = chart_of(bins=bins, each_run=each_run or fit)
    while fit and bins > _FEWEST_BINS and (share := _attendance(chart)) < _ENOUGH_ATTENDANCE:
        bins = max(bins >> math.ceil(-math.log2(share)), _FEWEST_BINS)
        chart = chart_of(bins=bins, each_run=True)
    is_fitted_rate = fit and arguments.name("metric") == _WIN_RATE
    while is_fitted_rate and bins > _FEWEST_WIN_RATE_BINS and 0 < chart.per_point < _ENOUGH_MATCHES:
        # A point has a match at least, so where matches are rare this takes several rounds.
        bins = max(bins >> math.ceil(math.log2(_ENOUGH_MATCHES / chart.per_point)), _FEWEST_WIN_RATE_BINS)
        chart = chart_of(bins=bins, each_run=each_run)
    return {
        "lines": list(map(_line, chart.lines)),
        "run_lines": list(map(_line, chart.run_lines)) if each_run else [],
        "groups": chart.groups,
        "width": chart.width,
        "per_point": chart.per_point,
        "nonfinite": chart.nonfinite,
        "absent": chart.absent,
        "lost": chart.lost,
        "interrupted": chart.interrupted,
    }


def span(arguments: Arguments) -> tuple[int, int | None]:
    """The first and the last step to include."""
    start, stop = arguments.whole("start", 0), arguments.optional_whole("stop")
    if stop is not None and stop < start:
        raise BadQuery("the range of steps ends before it starts; check the address")
    return start, stop


def _attendance(chart: Chart) -> float:
    """Over all points, the share of the runs that have a value there, of those whose values go that far."""
    ends = {(own.team, own.members[0]): own.after[-1] for own in chart.run_lines}
    present = expected = 0
    for line in chart.lines:
        last = np.sort([ends.get((line.team, member), -np.inf) for member in line.members])
        present += int(line.n_runs.sum())
        expected += int((len(last) - np.searchsorted(last, line.after)).sum())
    return present / expected if expected else 1.0


def _line(line: Line) -> dict[str, Any]:
    described = {name: getattr(line, name) for name in ("group", "details", "place", "team", "differing", "final")}
    runs, envs = zip(*(((run.project, run.id), env) for run, env in line.members), strict=True)
    return (
        described | {"runs": runs, "envs": list(dict.fromkeys(envs)), "transformed": envs[0].transformed} | line.plain()
    )
