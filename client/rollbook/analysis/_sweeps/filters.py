"""The filter that people type, such as `ppo lr<0.01 seed=0,1 -debug`, and why it leaves no run."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rollbook._base.errors import BadQuery
from rollbook._book.rows import Row, with_results
from rollbook._measures.configs import UNSET, value_text, value_texts
from rollbook._reading.stored_run import listed
from rollbook.analysis._sweeps.columns import (
    FIELDS,
    column_named,
    in_order,
    needs_results,
    value_of,
)
from rollbook.v1 import runs_pb2

_TERM = re.compile(
    r"""(?P<minus>-(?=\S))?
    (?: (?P<key>"[^"]*"|[^\s"<>=!]+) \s* (?P<operator>==|!=|<=|>=|[<>=]) \s*
        (?P<values>(?:"[^"]*"?|\[[^\]]*\]|,\s*|[^\s"])*)
      | (?P<word>(?:"[^"]*"?|[^\s"])+) )""",
    re.VERBOSE,
)
_VALUE = re.compile(r'(?:"[^"]*"?|\[[^\]]*\]|[^,"])+')
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SEARCHED = ("name", "id", "project", "group", "user", "state")
_MOST_CHARACTERS = 10_000


class Filtered(NamedTuple):
    rows: list[Row]
    reason: str | None  # why the filter left none


class _Term(NamedTuple):
    text: str
    is_negated: bool
    key: str | None  # None for a word to search for
    operator: str
    values: list[str]  # any of which will do


def filtered(rows: Sequence[Row], text: str, scoring: runs_pb2.Scoring) -> Filtered:
    """The rows that pass every term. Results are read only if a term needs them, and only for the runs still left."""
    if len(text) > _MOST_CHARACTERS:
        raise BadQuery(f"a filter may have up to {_MOST_CHARACTERS:,} characters; shorten it")
    left = list(rows)
    for term in sorted(map(_term, _TERM.finditer(text)), key=lambda term: needs_results(term.key or "")):
        if not left:
            break
        is_of_results = needs_results(term.key or "")
        left = with_results(left, scoring) if is_of_results else left
        try:
            column = None if term.key is None else column_named(term.key, left if is_of_results else rows)
            test = _search(term.values[0]) if column is None else _comparison(term, column)
        except BadQuery as error:
            return Filtered([], str(error))
        if not (passing := [row for row in left if test(row) != term.is_negated]):
            return Filtered([], _reason(term, column, left, is_narrowed=len(left) < len(rows)))
        left = passing
    return Filtered(left, None)


def _term(match: re.Match[str]) -> _Term:
    is_negated = bool(match["minus"])
    if match["word"]:
        return _Term(match[0], is_negated, None, "", [match["word"].replace('"', "")])
    values = [value.strip().replace('"', "") for value in _VALUE.findall(match["values"])]
    if len(values) > 1 and match["operator"] not in _ORDERINGS:
        values.append(match["values"].replace('"', ""))  # a value may have a comma of its own
    return _Term(
        match[0], is_negated != (match["operator"] == "!="), match["key"].strip('"'), match["operator"], values
    )


def _search(word: str) -> Callable[[Row], bool]:
    wanted = word.casefold()

    def test(row: Row) -> bool:
        values = (*(FIELDS[field](row) or "" for field in _SEARCHED), *row.run.tags, *row.config.values())
        return any(wanted in (str(one) if isinstance(one, float) else _text(one)).casefold() for one in values)

    return test


def _comparison(term: _Term, column: str) -> Callable[[Row], bool]:
    if not term.values:
        raise BadQuery(f"{term.text.strip()!r} needs a value after {term.operator}")
    if (compare := _ORDERINGS.get(term.operator)) is not None:
        if len(term.values) > 1 or (bound := _number(term.values[0])) is None:
            raise BadQuery(f"{term.text!r} needs one number after {term.operator}")
        return lambda row: (own := _number(value_of(row, column))) is not None and compare(own, bound)
    numbers = set(map(_number, term.values)) - {None}
    texts = {value.casefold() for value in term.values}
    tight = {text.replace(" ", "") for text in texts}

    def is_equal(row: Row) -> bool:
        if (value := value_of(row, column)) is UNSET:
            return False
        if column == "tag":
            return any(tag.casefold() in texts for tag in value)
        if isinstance(value, (list, tuple)):
            return value_text(value).casefold().replace(" ", "").replace('"', "") in tight
        spellings = {_text(value).casefold(), *([str(value).casefold()] if value is None or value != value else [])}
        return _number(value) in numbers or not texts.isdisjoint(spellings)

    return is_equal


def _text(value: Any) -> str:
    return value if isinstance(value, str) else value_text(value)


def _number(value: Any) -> int | float | None:
    """Text counts as the number that it spells. A whole number stays one, since a float would round a large seed."""
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None


def _reason(term: _Term, column: str | None, rows: Sequence[Row], *, is_narrowed: bool) -> str:
    failure = f"{'none of the runs that the other terms leave' if is_narrowed else 'no run'} passes {term.text!r}"
    if column is None:
        return f"{failure}; a word is looked for in names, ids, projects, groups, tags, users, states and config values"
    found = [tag for row in rows for tag in row.run.tags] if column == "tag" else [value_of(r, column) for r in rows]
    values = in_order(found, lambda value: value, falling=False)
    texts = list(dict.fromkeys(value_texts([value for value in values if value is not UNSET])))
    shown = listed([text[:80] for text in texts]) if texts else "not set"
    return f"{failure}; {column} is {shown}"
