"""One page of the list of runs, or of their groups."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollbook import Book, StoredRun
from rollbook._base.natural import natural_key
from rollbook._book.book import source_of
from rollbook._book.rows import Row, warn_of_unread, with_results
from rollbook._measures.configs import UNSET, value_texts
from rollbook.analysis._sweeps import columns, groups
from rollbook.analysis._sweeps.columns import CONFIG, FIELDS, METRIC
from rollbook.v1 import service_pb2
from rollbook_service.dashboard.queries.arguments import MOST_BY_ID, Arguments
from rollbook_service.dashboard.queries.choice import Choice, Grouping, grouping
from rollbook_service.dashboard.queries.paging import Page
from rollbook_service.dashboard.queries.runs import LISTED_CHARACTERS, LISTED_KEYS, row_facts

_PAGE = 100
_NEWEST_FIRST = "-started"
_OFFERED_METRICS = 2000


def page(book: Book, arguments: Arguments) -> dict[str, Any]:
    """In the usual order and without a filter or groups, it reads no run that is older than those of the page."""
    choice, may_group = Choice(book, arguments), bool(set(arguments.texts("by")) - {"run"})
    sort = arguments.text("sort", "")
    if sort.removeprefix("-") not in FIELDS and not sort.removeprefix("-").startswith((CONFIG, METRIC)):
        sort = ""
    if not (choice.is_narrowed or may_group) and sort in ("", _NEWEST_FIRST):
        (rows, counts), reason = _newest(book, choice, arguments.whole("offset", 0)), None
    else:
        is_scored = may_group or columns.needs_results(sort.removeprefix("-"))
        rows, reason = choice.rows(scored=is_scored)
        rows = with_results(rows, choice.scoring) if is_scored else rows
        counts = Counter(row.run.project for row in rows)
    by, matches = grouping(arguments, rows), sum(counts.values())
    is_grouped = bool(by.columns or by.is_all_but_seed)
    sort = sort or ("-score" if is_grouped else _NEWEST_FIRST)
    column, falling = sort.removeprefix("-"), sort.startswith("-")
    rows = columns.sorted_rows(rows[::-1] if falling else rows, column, falling=falling)
    described, metrics = by.described(rows), arguments.texts("metrics")
    # A column that orders the list is shown, even if all runs agree in it.
    sorting = [column.removeprefix(CONFIG)] if column.startswith(CONFIG) else []
    keys = list(dict.fromkeys([*by.keys, *described["swept"][:LISTED_KEYS], *sorting]))
    if is_grouped:
        listed = _groups(rows, by, column, falling, keys, metrics, arguments)
    else:
        shown = Page.of(arguments, matches, _PAGE)
        rows[shown.rows] = with_results(rows[shown.rows], choice.scoring)
        listed = shown._asdict() | {"runs": _runs(rows[shown.rows], keys, metrics)}
    warn_of_unread(rows)
    return listed | {
        "run_count": matches,
        "projects": sorted(counts),
        "reason": reason,
        "sort": sort,
        "grouping": described,
        "keys": keys,
        "metrics": metrics,
        "offered_metrics": sorted(columns.metric_names(rows), key=natural_key)[:_OFFERED_METRICS],
    }


def _newest(book: Book, choice: Choice, offset: int) -> tuple[list[Row], dict[str, int]]:
    """The runs up to the end of the page that holds `offset`, and how many each project has."""
    source, count = source_of(book), min((offset // _PAGE + 1) * _PAGE, 2**31)
    scoring = choice.scoring if count == _PAGE else None  # or those of the earlier pages would be read too
    found = source.runs(service_pb2.ListRunsRequest(project=choice.project, newest=count, scoring=scoring))
    rows = [Row(StoredRun(source, run), has_results=scoring is not None) for run in found.runs]
    return rows, found.run_counts


def _runs(rows: Sequence[Row], keys: Sequence[str], metrics: Sequence[str]) -> list[dict[str, Any]]:
    texts = [_config_texts(rows, key) for key in keys]
    return [
        row_facts(row)
        | {"score": row.score, "env": row.results.env, "phase": row.results.phase}
        | {"transformed": row.results.transformed, "config": [own[at] for own in texts]}
        | {"metrics": [row.results.metrics.get(name) for name in metrics]}
        for at, row in enumerate(rows)
    ]


def _config_texts(rows: Sequence[Row], key: str) -> list[str | None]:
    values = [row.config.get(key, UNSET) for row in rows]
    return [None if value is UNSET else _cut(text) for value, text in zip(values, value_texts(values), strict=True)]


def _cut(text: str) -> str:
    return text if len(text) <= LISTED_CHARACTERS else text[:LISTED_CHARACTERS] + "…"


def _groups(
    rows: Sequence[Row],
    by: Grouping,
    column: str,
    falling: bool,
    keys: Sequence[str],
    metrics: Sequence[str],
    arguments: Arguments,
) -> dict[str, Any]:
    """Only the groups that `open` names come with their runs."""
    found = groups.groups_of(rows, by.columns, is_all_but_seed=by.is_all_but_seed)
    shown, opened = Page.of(arguments, len(found), _PAGE), arguments.texts("open")

    def described(group: groups.Group) -> dict[str, Any]:
        id = hashlib.blake2b(ascii((group.labels, group.scale)).encode(), digest_size=5).hexdigest()
        shared = [set(_config_texts(group.rows, key)) for key in keys]
        return group.scale._asdict() | {
            "id": id,
            "name": ", ".join(text for one, text in group.labels.items() if not one.startswith(CONFIG)),
            "config": [
                _cut(group.labels[CONFIG + key]) if key in by.keys else next(iter(own)) if len(own) == 1 else len(own)
                for key, own in zip(keys, shared, strict=True)
            ],
            "run_count": len(group.rows),
            "scored": len(group.scores),
            "score": group.iqm(),
            "interval": group.interval(),
            "is_best": group.is_best,
            "pooled": group.pooled[:LISTED_KEYS],
            "metrics": [group.iqm(METRIC + name) for name in metrics],
            "ids": [row.run.id for row in group.rows] if len(group.rows) <= MOST_BY_ID else None,
            "runs": _runs(group.rows[:_PAGE], keys, metrics) if id in opened else None,
        }

    return shown._asdict() | {
        "groups": list(map(described, groups.sorted_groups(found, column, falling=falling)[shown.rows])),
        "hint": groups.cautions(found, by.columns, is_all_but_seed=by.is_all_but_seed),
    }
