"""All of one recorded value, a page at a time, where a step's card has room for only some of it."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from rollbook import Book
from rollbook_service.dashboard.queries import traces
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.episode import Episode
from rollbook_service.dashboard.queries.paging import Page
from rollbook_service.dashboard.queries.pictures import picture, planes
from rollbook_service.dashboard.queries.values import is_numeric, leaves, whole_text

_PAGE_LINES = 100
_PAGE_PLANES = 128
_PAGE_PIXELS = 1 << 20
_LINE_ELEMENTS = 10
_LINE_CHARACTERS = 120


class _Lines(NamedTuple):
    size: int
    line: Callable[[int], tuple[str, list[str]]]  # where it starts, and its cells


def page(book: Book, arguments: Arguments) -> dict[str, Any]:
    """A life's `column` at step `t`, or without `t` its final observation.

    It comes as `pictures` if it has any, unless `written` asks for `lines` of text.
    """
    episode, owner = Episode(book, arguments), (arguments.text("agent"), arguments.whole("life"))
    column, t = arguments.choice("column", traces.COLUMNS), arguments.optional_whole("t")
    if t is None:
        table, pieces = "finals", list(episode.scan_life("finals", owner, [column])) if column == "obs" else []
    else:
        table, pieces = "steps", list(episode.scan_life("steps", owner, [column], t=t))
    parts = [part for value in episode.values(table, pieces, column) if value is not None for part in leaves(value)]
    drawn = [(name + place, plane) for name, leaf in parts if is_numeric(leaf) for plane, place in planes(leaf)]
    if drawn and not arguments.flag("written"):
        size = max(1, min(_PAGE_PLANES, _PAGE_PIXELS // max(plane.size for _, plane in drawn)))
        chosen = Page.of(arguments, len(drawn), size)
        pictures = [picture(plane, place) for place, plane in drawn[chosen.rows]]
        return chosen._asdict() | {"t": t, "has_pictures": True, "pictures": pictures}
    written = [_lines(name, leaf) for name, leaf in parts]
    chosen = Page.of(arguments, sum(own.size for own in written), _PAGE_LINES)
    places = islice(((own, at) for own in written for at in range(own.size)), chosen.rows.start, chosen.rows.stop)
    return chosen._asdict() | {"t": t, "has_pictures": bool(drawn), "lines": [own.line(at) for own, at in places]}


def _lines(name: str, leaf: Any) -> _Lines:
    if not is_numeric(leaf) or not leaf.ndim or not leaf.size:
        text = whole_text(leaf)
        starts = range(0, max(len(text), 1), _LINE_CHARACTERS)
        return _Lines(len(starts), lambda at: ("" if at else name, [text[starts[at] : starts[at] + _LINE_CHARACTERS]]))
    rows, starts = leaf.reshape(-1, leaf.shape[-1]), range(0, leaf.shape[-1], _LINE_ELEMENTS)

    def line(at: int) -> tuple[str, list[str]]:
        row, start = at // len(starts), starts[at % len(starts)]
        index = np.unravel_index(row * leaf.shape[-1] + start, leaf.shape)
        return f"{name}[{', '.join(map(str, index))}]", list(map(str, rows[row, start : start + _LINE_ELEMENTS]))

    return _Lines(len(rows) * len(starts), line)
