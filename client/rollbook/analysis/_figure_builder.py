"""The look that all figures share: panels, colours, labels and the legend. Importing this loads matplotlib."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import Formatter, MaxNLocator

from rollbook._columns.column import Array

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.labelsize": 8,
    "figure.labelsize": 8,
    "figure.titlesize": 9,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "savefig.bbox": "standard",
    "text.parse_math": False,  # a name with two dollar signs is no formula
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # TrueType: publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "rollbook",
}
# Okabe and Ito's colours, which the colour-blind tell apart.
_COLORS = {"blue": "#0072B2", "red": "#D55E00", "green": "#009E73", "purple": "#CC79A7", "orange": "#E69F00"}
_COLORS |= {"cyan": "#56B4E9", "black": "#000000"}
_MARKERS = "os^DvPX"  # these keep lines apart in a grey print
_MARKS_A_LINE = 6
_LONGEST_LABEL = 44
_LABEL_ROWS = 4
_MOST_IN_LEGEND = 30
_PANELS_A_ROW = 3
_NOTE_CHARACTERS_AN_INCH = 20


class _StepFormatter(Formatter):
    """Writes steps as 250k and 1.5M."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        units = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
        size, unit = next((pair for pair in units if abs(x) >= pair[0]), (1, ""))
        return f"{x / size:.10g}{unit}"


class FigureBuilder:
    """Puts a figure together from its panels, labels and legend."""

    def __init__(
        self, panels: int, series: Sequence[tuple[Any, ...]], panel_height: float = 2.0, fits_rows: bool = False
    ) -> None:
        """Each of `series` is the names that tell one line from the others.

        A single panel has a fixed height, unless it `fits_rows`, and so must be as high as those need.
        """
        across = min(panels, _PANELS_A_ROW) if panels != 4 else 2
        down = math.ceil(panels / across)
        # One column of a paper, or both.
        self._size = (3.5, panel_height if fits_rows else 2.4) if panels == 1 else (7.0, down * panel_height)
        self.figure = Figure(self._size, layout="constrained")
        self.panels: list[Axes] = [self.figure.add_subplot(down, across, at + 1) for at in range(panels)]
        self.first_in_rows = self.panels[::across]
        self._y_labelled = self.panels[:1]
        self._series = len(series)
        self._colors = _colors(series)
        self._legend: list[tuple[Line2D, str]] = []
        self._notes: list[str] = []

    def look(self, series: int) -> dict[str, Any]:
        return {"color": self._colors[series], "marker": _MARKERS[series % len(_MARKERS)]}

    def line(self, panel: Axes, series: int, x: Array, y: Array, drawstyle: str = "default") -> None:
        """NaN breaks the line."""
        marks = self.marks(series, y).tolist()
        panel.plot(x, y, drawstyle=drawstyle, markevery=marks, markeredgewidth=0, **self.look(series))

    def marks(self, series: int, y: Array) -> Array:
        """Which points of a line get a marker: a few, and those that would not show between two NaNs."""
        drawn = np.pad(~np.isnan(y), 1)
        marked: Array = drawn[1:-1] & ~drawn[:-2] & ~drawn[2:]
        if self._series > 1:
            every = max(1, len(y) // _MARKS_A_LINE)
            marked[every * (series + 1) // (self._series + 1) :: every] = True
        return marked

    def count_along(self, panel: Axes, label: str, whole: bool = True) -> None:
        """Make the x axis one of steps, episodes or lives, or else of seconds, which need not be `whole`."""
        panel.set_xlabel(label)
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=whole))
        panel.xaxis.set_major_formatter(_StepFormatter())

    def label_rows(self, label: str) -> None:
        """Name the y axis of panels that all show the same quantity."""
        self._y_labelled = self.first_in_rows
        for panel in self._y_labelled:
            panel.set_ylabel(label)

    def name(self, series: int, label: str) -> None:
        look: dict[str, Any] = self.look(series) | ({} if self._series > 1 else {"marker": ""})
        if series < _MOST_IN_LEGEND:
            self._legend.append((Line2D([], [], markeredgewidth=0, **look), label))
        elif series == _MOST_IN_LEGEND:
            self.explain("", f"and {self._series - series} more")

    def explain(self, linestyle: Any, label: str) -> None:
        self._legend.append((Line2D([], [], color="0.35", linestyle=linestyle, linewidth=1), label))

    def note(self, sentence: str) -> None:
        self._notes.append(sentence)

    def finish(
        self, title: str | None, xlabel: str | None, ylabel: str | None, size: tuple[float, float] | None
    ) -> Figure:
        width, height = size or self._size
        self.figure.set_size_inches(width, height)
        if title:
            self.figure.suptitle(printable(title))
        for panel in self.panels if xlabel is not None else ():
            panel.set_xlabel(printable(xlabel))
        for panel in self._y_labelled if ylabel is not None else ():
            panel.set_ylabel(printable(ylabel))
        taken = (self._add_legend(width) if self._legend or self._notes else 0) + 0.2 * bool(title)
        self.figure.set_size_inches(width, height if size else height + taken)
        return self.figure

    def _add_legend(self, width: float) -> float:
        """Below the panels, where it hides no data, in as few rows as fit. Returns its height in inches.

        The notes are its title, so that the layout makes room for them too.
        """
        handles, labels = [handle for handle, _ in self._legend], [label for _, label in self._legend]
        notes = "\n".join(textwrap.wrap(printable(" ".join(self._notes)), int(width * _NOTE_CHARACTERS_AN_INCH)))
        renderer = FigureCanvasAgg(self.figure).get_renderer()  # type: ignore[no-untyped-call,unused-ignore]
        spacing = {"columnspacing": 1.2, "handlelength": 1.8, "handletextpad": 0.5, "borderpad": 0.1}
        for across in sorted({1, *(math.ceil(len(labels) / (rows + 1)) for rows in range(len(labels)))}, reverse=True):
            # The labels are set afterwards, because matplotlib leaves out one that starts with an underscore.
            legend = self.figure.legend(handles, "x" * len(labels), loc="outside lower center", ncols=across, **spacing)
            legend.set_title(notes, FontProperties(size=6))
            legend.get_title().set(color="0.35", multialignment="center")
            for text, label in zip(legend.get_texts(), labels, strict=True):
                text.set_text(label)
            box = legend.get_window_extent(renderer)
            if across == 1 or box.width / self.figure.dpi <= width - 0.1:
                break
            legend.remove()
        return float(box.height / self.figure.dpi)


def _colors(series: Sequence[tuple[Any, ...]]) -> list[Any]:
    """A team named red is drawn red."""
    if len(series) > len(_COLORS):
        return list(colormaps["turbo"](np.linspace(0.05, 0.95, len(series))))
    spare = dict(_COLORS)
    named = [spare.pop(str(names[-1]).lower(), None) for names in series]
    others = iter(spare.values())
    return [color or next(others) for color in named]


def printable(text: object) -> str:
    """With control characters written out, since an SVG cannot hold them."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text))


def short(*parts: object) -> str:
    """A name on one line, cut in the middle if it is long: generated names differ at their ends."""
    named: Sequence[str] = [f"{part:.12g}" if isinstance(part, float) else str(part) for part in parts]
    text, half = printable(", ".join(named)).replace("\n", " "), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


def wrapped(*parts: object) -> str:
    """A line's label. Any of its parts may be what tells it from another, so it takes more rows before it is cut."""
    text = ", ".join(short(name) for part in parts for name in str(part).split(", "))
    return "\n".join(
        textwrap.wrap(text, _LONGEST_LABEL, max_lines=_LABEL_ROWS, placeholder="…", break_on_hyphens=False)
    )
