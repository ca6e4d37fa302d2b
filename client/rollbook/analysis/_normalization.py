"""The scores that count as 0 and as 1 in each task, from a mapping or from a file."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollbook._base.errors import BadQuery
from rollbook._reading.stored_run import listed
from rollbook.analysis._groups import Label

Normalize = Mapping[Any, tuple[float, float]] | str | os.PathLike[str] | None

# Columns go by name and never by order, since tables of reference scores come with either score first.
_COLUMNS = {
    "task": ("task", "env_id", "env", "game"),
    "zero": ("zero", "random", "min"),
    "one": ("one", "human", "max"),
}
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Scale(NamedTuple):
    zero: float = 0.0
    span: float = 1.0


class _Entry(NamedTuple):
    """One task in a file. Its scores are judged only if a run needs them, so a row of totals or notes does no harm."""

    task: str
    where: str
    scores: Sequence[Any]
    has_semicolons: bool = False  # as spreadsheets write where the decimal mark is a comma


def scales_from(normalize: Any) -> Callable[[Label], Scale]:
    """A file is read at once. The result raises for a task that does not have two different scores."""
    if normalize is None:
        return lambda task: Scale()
    if isinstance(normalize, Mapping):
        return lambda task: _of_mapping(normalize, task)
    if not isinstance(normalize, (str, os.PathLike)):
        kind = type(normalize).__name__
        raise TypeError(f"normalize must map each task to two scores, or be the path of a file, and is of type {kind}")
    path = Path(normalize)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadQuery(f"{path} is not text in UTF-8; save it as CSV or JSON in that encoding") from None
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))
    entries = list(_json_entries(text, path) if is_json else _csv_entries(text, path))
    return lambda task: _of_file(entries, path, task)


def _of_mapping(normalize: Mapping[Any, Any], task: Label) -> Scale:
    try:
        scores = list(map(float, normalize[task]))
    except (KeyError, TypeError, ValueError):
        scores = []
    return _scale(scores, task, "normalize")


def _of_file(entries: Sequence[_Entry], path: Path, task: Label) -> Scale:
    own = [entry for entry in entries if _names(entry.task, task)]
    if not own:
        has = listed([entry.task for entry in entries]) or "none"
        raise BadQuery(f"{path} has no scores for the task {task!r}; it has {has}")
    scales = {_scale([_number(entry, score) for score in entry.scores], task, entry.where) for entry in own}
    if len(scales) > 1:
        raise BadQuery(f"{path} has the task {task!r} more than once, with different scores; keep one")
    return scales.pop()


def _scale(scores: Sequence[float], task: Label, where: str) -> Scale:
    zero, one = scores if len(scores) == 2 else (0.0, 0.0)
    if not math.isfinite(one - zero) or one == zero:
        raise BadQuery(f"{where} needs two different scores for the task {task!r}: those that count as 0 and 1")
    return Scale(zero, one - zero)


def _names(text: str, task: Label) -> bool:
    """In a file every task is text, though a config may have it as a number or a flag."""
    if isinstance(task, (str, bool)):
        return text == task.strip() if isinstance(task, str) else text.lower() == str(task).lower()
    try:
        return (int(text) if text.isdigit() else float(text)) == task
    except ValueError:
        return False


def _number(entry: _Entry, value: Any) -> float:
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")  # as copied from a paper
    if entry.has_semicolons and _THOUSANDS_OR_DECIMALS.fullmatch(text):
        remedy = "drop the mark if it groups thousands, or else add a 0 at the end"
        raise BadQuery(f"{entry.where} has {text!r}, whose mark may stand for thousands or for decimals; {remedy}")
    try:
        number = float(text.replace(",", ".") if entry.has_semicolons else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadQuery(f"{entry.where} has {value!r} as a score of {entry.task!r}; write a number such as -1234.5")
    return number


def _places(names: Sequence[str], roles: Sequence[str], where: str) -> list[int] | None:
    """Which of `names` stands for each role, or None if one is missing."""
    words = [name.strip().lower().replace(" ", "_").removesuffix("_score") for name in names]
    found = [[at for at, word in enumerate(words) if word in _COLUMNS[role]] for role in roles]
    if not all(found):
        return None
    for role, places in zip(roles, found, strict=True):
        if len(places) > 1:
            both = listed([names[at].strip() for at in places])
            raise BadQuery(f"{where} has {both}, each of which could be {role!r}; keep one")
    return [places[0] for places in found]


def _csv_entries(text: str, path: Path) -> Iterator[_Entry]:
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        header: list[str] = []
        places = None
        try:
            for row in reader:
                where, cells = f"line {reader.line_num} of {path}", [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if places is None:
                    header, places = cells, _places(cells, list(_COLUMNS), where)
                elif len(cells) > len(header):
                    remedy = "write numbers such as -1234.5, and put a name that has a comma in quotes"
                    raise BadQuery(f"{where} has {len(cells)} cells, and the header has {len(header)}; {remedy}")
                elif cells:
                    task, *scores = (cells[at] if at < len(cells) else "" for at in places)
                    yield _Entry(task, where, scores, delimiter == ";")
        except csv.Error as error:
            raise BadQuery(f"line {reader.line_num} of {path} is not CSV: {error}") from None
        if places is not None:
            return
    raise BadQuery(f"{path} has no header that names all three columns; begin it with the line task,zero,one")


def _json_entries(text: str, path: Path) -> Iterator[_Entry]:
    example = '{"Pong": [-20.7, 14.6]}'
    try:
        # Objects come as tuples of pairs, because a dict would hide a task that is there twice.
        found = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise BadQuery(f"{path} is not JSON ({error}); write it as {example}") from None
    if not isinstance(found, tuple):
        raise BadQuery(f"{path} holds a list; give each task its two scores, as in {example}")
    for task, scores in found:
        if isinstance(scores, tuple):
            places = _places([name for name, _ in scores], ["zero", "one"], f"{task!r} in {path}")
            scores = [scores[at][1] for at in places or ()]
        yield _Entry(task.strip(), str(path), scores if isinstance(scores, list) else [scores])
