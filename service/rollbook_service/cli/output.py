"""What commands print. Users' text stays text: it is never markup, and never reaches a terminal as an escape."""

import contextlib
import datetime
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

from rollbook._columns.strict_json import jsonable

_GAP = "  "
_NARROWEST_CUT = 32  # a generated run id fits, so it can always be copied


class Figure(str):
    """A number that is already formatted. A table aligns it as a number."""


def printable(text: str) -> str:
    """`text` on one line, with control characters written out as Python would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def print_line(text: str = "", *, bold: bool = False) -> None:
    click.echo(click.style(printable(text), bold=True) if bold else printable(text))


def print_problem(text: str) -> None:
    """One line on standard error."""
    click.echo(f"rollbook: {printable(text.removeprefix('rollbook: '))}", err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(jsonable(value), allow_nan=False, indent=2 if sys.stdout.isatty() else None))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], *, indent: str = "", optional: Sequence[str] = ()
) -> None:
    """Aligned columns, numbers to the right.

    To fit a terminal, and never in a pipe or a file, long cells are cut and `optional` columns left out, in that order.
    """
    values = list(rows)
    lines = [[printable(value_text(value)) for value in row] for row in ([header] if header else []) + values]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    is_number = [
        any(isinstance(row[column], (Figure, int, float)) for row in values) and bool(header)
        for column in range(len(widths))
    ]
    shown = dict(enumerate(widths))
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - len(indent)
        shown = _fitting(shown, room, [header.index(name) for name in optional if name in header])
    for number, cells in enumerate(lines):
        line = indent + _GAP.join(_fitted(cells[at], width, is_number[at]) for at, width in shown.items()).rstrip()
        click.echo(click.style(line, dim=True) if header and not number else line)


def value_text(value: Any) -> str:
    """Text as itself, null as nothing, and any other value as its strict JSON."""
    value = jsonable(value)
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def number_text(number: float | None) -> Figure:
    """A count in full, or a measure rounded for the eye."""
    if isinstance(number, int):
        return Figure(f"{number:,}")
    if isinstance(jsonable(number), float) and number is not None:
        return Figure(f"{number:,.0f}" if 1e4 <= abs(number) < 1e12 else f"{number:.4g}")
    return Figure(value_text(number))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def size_text(size_bytes: int) -> Figure:
    size = float(size_bytes)
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return Figure(f"{size:.{0 if unit == 'B' else 1}f} {unit}")
        size /= 1024
    return Figure(f"{size:,.1f} TiB")


def age_text(time: datetime.datetime) -> str:
    if not time.timestamp():  # as for a run of which no record can be read
        return "unknown"
    seconds = max(0.0, (datetime.datetime.now(datetime.timezone.utc) - time).total_seconds())
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def drops_text(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())


def command_text(*arguments: str) -> str:
    """A `rollbook` command that works when pasted into the shell that this one came from, on PATH or not."""
    program, on_path = sys.argv[0], shutil.which("rollbook")
    if os.path.basename(program) != "rollbook" or not os.path.exists(program):
        return shlex.join([sys.executable, "-m", "rollbook_service", *arguments])
    # make has a PATH of its own, which the shell that ran it may lack.
    if on_path and os.path.samefile(on_path, program) and "MAKELEVEL" not in os.environ:
        return shlex.join(["rollbook", *arguments])
    relative = os.path.relpath(program)
    is_near = os.sep in relative and not relative.startswith(os.pardir)
    return shlex.join([relative if is_near else os.path.abspath(program), *arguments])


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[..., None]]:
    """A bar on standard error, if that is a terminal. Yields `advance(done, total, note="")`."""
    if not sys.stderr.isatty():
        yield lambda done, total, note="": None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=None, note="")
        yield lambda done, total, note="": bar.update(task, completed=done, total=total, note=printable(note))


def _fitting(widths: dict[int, int], columns: int, optional: list[int]) -> dict[int, int]:
    room = columns - len(_GAP) * (len(widths) - 1)
    narrowed = _narrowed(list(widths.values()), room)
    if sum(narrowed) <= room or not optional:
        return dict(zip(widths, narrowed, strict=True))
    return _fitting({at: width for at, width in widths.items() if at != optional[0]}, columns, optional[1:])


def _narrowed(widths: list[int], room: int) -> list[int]:
    most = max(_NARROWEST_CUT, min(max(widths, default=0), room))
    while most > _NARROWEST_CUT and sum(min(width, most) for width in widths) > room:
        most -= 1
    return [min(width, most) for width in widths]


def _fitted(cell: str, width: int, to_right: bool) -> str:
    spare = width - cell_len(cell)
    if spare < 0:
        return set_cell_size(cell, width - 1) + "…"
    return " " * spare + cell if to_right else cell + " " * spare
