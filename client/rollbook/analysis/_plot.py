"""A table of an analysis, as a figure in a file."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rollbook._base.errors import BadQuery
from rollbook._base.extras import require_extra
from rollbook._log.disk import Disk
from rollbook._reading.stored_run import listed
from rollbook.analysis._score_matrix import ScoreMatrix

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Without a date, the same table gives the same bytes.
_METADATA: dict[str, dict[str, Any]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_DPI = 300
_MOST_INCHES = 50


def plot(
    table: Any,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    size: tuple[float, float] | None = None,
    columns: Sequence[str] | None = None,
) -> "Figure":
    """Draw the result of an analysis, and write it as PNG, SVG or PDF, by the suffix.

    It draws `curves`, `compare`, `performance_profile`, `probability_of_improvement`, `score_matrix`, `team_report` and
    `lives`.

    The table may have been filtered, or be a pandas one. The file appears whole, and replaces any that is there.
    Returns the matplotlib figure, to change and save again.

    A pandas table has lost the axes' names, the final values and the notes. A PNG has 300 dpi, a PDF embeds TrueType
    fonts, and the same table always gives the same bytes.

    Args:
        title, xlabel, ylabel: Plain text. By default there is no title, and the axes are named after the table.
        size: Width and height in inches. Text is 8 points at any size, so give the width that it will be printed at.
        columns: For a team report or lives, those to draw, a panel each.

    Raises:
        ImportError: The `plot` extra is not installed.
        RollbookError: The table is empty, or of no kind that can be drawn.
    """
    path = check_figure_path(path)
    if size is not None:
        size = _checked_size(size)
    if isinstance(table, ScoreMatrix):
        table = table.table
    if not isinstance(table, pa.Table):
        try:
            table = pa.table(table)
        except (TypeError, ValueError):
            raise TypeError(f"table must be a table, such as curves(runs) gives, not {type(table).__name__}") from None
    import matplotlib

    from rollbook.analysis import _figure_builder, _figures

    draw = next((draw for needed, draw in _figures.BY_COLUMNS if needed <= set(table.column_names)), None)
    if draw is None:
        has = listed(table.column_names)
        raise BadQuery(
            "plot draws the tables of score_matrix, performance_profile, probability_of_improvement, "
            f"curves, compare, team_report and lives, and this has {has}"
        )
    if not table.num_rows:
        raise BadQuery("the table has no rows, so there is nothing to draw; check the runs, the phase and the metric")
    if columns is not None and (isinstance(columns, str) or not len(columns)):
        raise BadQuery(f"columns must be a list of one or more names, not {columns!r}")
    data = io.BytesIO()
    with matplotlib.rc_context(_figure_builder.STYLE):
        figure = draw(table, columns).finish(title, xlabel, ylabel, size)
        figure.savefig(data, format=path.suffix[1:].lower(), dpi=_DPI, metadata=_METADATA[path.suffix.lower()])
    Disk().put(path.absolute(), data.getvalue(), shared=True)
    return figure


def check_figure_path(path: str | os.PathLike[str]) -> Path:
    """Raises unless a figure can be made in that format here, so that a caller may learn it before any long work."""
    if (path := Path(path)).suffix.lower() not in _METADATA:
        raise BadQuery(f"the suffix of {str(path)!r} names no format; end it with .png, .svg or .pdf")
    require_extra("plot", "plot", "matplotlib")
    return path


def _checked_size(size: Any) -> tuple[float, float]:
    try:
        width, height = map(float, () if isinstance(size, str) else size)
    except (TypeError, ValueError):
        width = height = 0
    if not (1 <= width <= _MOST_INCHES and 1 <= height <= _MOST_INCHES):
        raise BadQuery(f"size must be a width and a height in inches, each from 1 to {_MOST_INCHES}, not {size!r}")
    return width, height
