"""The HTML with which objects show themselves in a notebook. All text is escaped here, and cut to a glance's worth."""

import html
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

_MOST_CHARACTERS = 300
_MOST_ENTRIES = 20
_LEFT = 'style="text-align:left;white-space:pre-wrap"'
_WIDTH, _HEIGHT, _MARGIN = 360, 60, 3


def card(title: str, *parts: str) -> str:
    """`parts` come from the other functions here."""
    return f"<div><strong>{_text(title)}</strong>{''.join(parts)}</div>"


def remark(text: str) -> str:
    return f'<div style="opacity:.7">{_text(text)}</div>'


def facts(values: Mapping[str, Any]) -> str:
    """A row for each, but for those that are None or empty text."""
    return _pairs((name, value) for name, value in values.items() if value is not None and value != "")


def config(entries: Mapping[Any, Any]) -> str:
    if not entries:
        return ""
    which = f", the first {_MOST_ENTRIES} of {len(entries):,} entries" if len(entries) > _MOST_ENTRIES else ""
    return remark(f"config{which}") + _pairs(islice(entries.items(), _MOST_ENTRIES))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A None is an empty cell."""
    body = "".join(f"<tr>{_cells('td', ('' if value is None else value for value in row))}</tr>" for row in rows)
    return f"<table><thead><tr>{_cells('th', header)}</tr></thead><tbody>{body}</tbody></table>" if body else ""


def line(label: str, values: Sequence[float]) -> str:
    """A small picture of the finite values, in the colour of the text."""
    points = [(at, value) for at, value in enumerate(values) if math.isfinite(value)]
    if len(points) < 2:
        return ""
    least, most = min(value for _, value in points), max(value for _, value in points)
    span = most / 2 - least / 2  # halves, which cannot overflow
    drawn = " ".join(
        f"{_WIDTH * at / (len(values) - 1):.1f},{_HEIGHT * ((most / 2 - value / 2) / span if span else 0.5):.1f}"
        for at, value in points
    )
    width, height = _WIDTH + 2 * _MARGIN, _HEIGHT + 2 * _MARGIN
    return remark(f"{label}, from {least:.4g} to {most:.4g}") + (
        f'<svg width="{width}" height="{height}" viewBox="-{_MARGIN} -{_MARGIN} {width} {height}" role="img" '
        f'aria-label="{_text(label)}"><polyline fill="none" stroke="currentColor" points="{drawn}"/></svg>'
    )


def _pairs(pairs: Iterable[tuple[Any, Any]]) -> str:
    rows = (f"<tr>{_cells('th', [name])}{_cells('td', [value])}</tr>" for name, value in pairs)
    return f"<table>{''.join(rows)}</table>"


def _cells(tag: str, values: Iterable[Any]) -> str:
    return "".join(f"<{tag} {_LEFT}>{_text(value)}</{tag}>" for value in values)


def _text(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 2048:  # Python may refuse to write it in decimal
        value = hex(value)
    text = value if isinstance(value, str) else reprlib.repr(value)
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
    # A notebook would typeset what lies between two dollar signs in one element.
    return html.escape(text.encode(errors="backslashreplace").decode()).replace("$", "<span>$</span>")
