"""What runs have curves of, and the curves."""

from typing import Any

from rollbook import Book
from rollbook._errors import BadQuery
from rollbook.analysis._bootstrap import STATS
from rollbook.analysis._charts import Charts, Line
from rollbook_service.dashboard.queries.arguments import Arguments

_CHARTS = Charts()  # it remembers the runs that have ended for as long as this worker lives


def metrics(book: Book, arguments: Arguments) -> dict[str, list[str]]:
    return _CHARTS.offered(arguments.runs(book))._asdict()


def curve(book: Book, arguments: Arguments) -> dict[str, Any]:
    start, stop = span(arguments)
    chart = _CHARTS.chart(
        arguments.runs(book),
        arguments.name("metric"),
        phase=arguments.name("phase", "train"),
        by=arguments.name("by", "group"),
        bins=arguments.whole("bins", 128, least=1),
        start=start,
        stop=stop,
        stat=arguments.choice("stat", STATS, "iqm"),
        each_run=arguments.flag("each_run"),
    )
    return {
        "lines": list(map(_line, chart.lines)),
        "run_lines": list(map(_line, chart.run_lines)),
        "width": chart.width,
        "nonfinite": chart.nonfinite,
    }


def span(arguments: Arguments) -> tuple[int, int | None]:
    """The first and the last step to include."""
    start, stop = arguments.whole("start", 0), arguments.optional_whole("stop")
    if stop is not None and stop < start:
        raise BadQuery("the range of steps ends before it starts; check the address")
    return start, stop


def _line(line: Line) -> dict[str, Any]:
    return {"group": line.group, "team": line.team, "runs": [(run.project, run.id) for run in line.runs]} | line.plain()
