"""Which runs an address chooses, and what it groups them by. The list and the curves share both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollbook import Book
from rollbook._base.natural import natural_key
from rollbook._book.book import source_of
from rollbook._book.rows import Row, check_scoring, find_rows
from rollbook._reading.stored_run import state_name
from rollbook.analysis._sweeps.columns import CONFIG, config_keys, swept_keys
from rollbook.analysis._sweeps.filters import Filtered, filtered
from rollbook.analysis._sweeps.groups import ALL_BUT_SEED, all_but_seed
from rollbook_service.dashboard.queries.arguments import MOST_BY_ID, Arguments

_STALE_SECONDS = 10.0  # how old a live run's score may be, since each new one takes a read of its tables
_GROUPED_FIELDS = ("group", "name", "project", "user")
_OFFERED_KEYS = 1000


class Choice:
    def __init__(self, book: Book, arguments: Arguments) -> None:
        self._source = source_of(book)
        self.project = arguments.name("project") if arguments.has("project") else None
        self._state, self._terms = arguments.text("state", ""), arguments.text("q", "").strip()
        self._picked = arguments.picked()
        self.scoring = check_scoring(arguments.name("phase") if arguments.has("phase") else None, last=0.1)
        self.scoring.stale_seconds = _STALE_SECONDS

    @property
    def is_narrowed(self) -> bool:
        """Whether it leaves out some runs of its projects."""
        return bool(self._state or self._terms or self._picked)

    def rows(self, *, scored: bool = False) -> Filtered:
        """In order of start. With `scored`, they come with their results if that takes no second listing."""
        ids = {id for _, id in self._picked} if len(self._picked) <= MOST_BY_ID else ()
        scoring = self.scoring if scored and not self.is_narrowed else None
        rows = find_rows(self._source, self.project, scoring, ids=ids, only_running=self._state == "running")
        if self._picked:
            rows = [row for row in rows if self._picked & {(row.run.project, row.run.id), (None, row.run.id)}]
        if self._state:
            rows = [row for row in rows if state_name(row.summary) == self._state]
        return filtered(rows, self._terms, self.scoring)


class Grouping(NamedTuple):
    columns: list[str]
    is_all_but_seed: bool
    lacking: list[str]  # what the address asks for and no run has, which is ignored

    @property
    def keys(self) -> list[str]:
        return [column.removeprefix(CONFIG) for column in self.columns if column.startswith(CONFIG)]

    def described(self, rows: Sequence[Row]) -> dict[str, Any]:
        """`by` is in the terms of an address. `swept` and `others` are the config keys to offer."""
        swept = swept_keys(rows)
        return {
            "by": [f"config:{one.removeprefix(CONFIG)}" if one.startswith(CONFIG) else one for one in self.columns],
            "lacking": self.lacking,
            "swept": swept[:_OFFERED_KEYS],
            "others": sorted(config_keys(rows).difference(swept), key=natural_key)[:_OFFERED_KEYS],
        }


def grouping(arguments: Arguments, rows: Sequence[Row]) -> Grouping:
    asked = arguments.texts("by")
    columns, lacking = all_but_seed(rows) if ALL_BUT_SEED in asked else [], []
    for name in asked:
        key = name.removeprefix("config:")
        if name in _GROUPED_FIELDS:
            columns.append(name)
        elif key != name and any(key in row.config for row in rows):
            columns.append(CONFIG + key)
        elif rows and name not in (ALL_BUT_SEED, "run"):
            lacking.append(name)
    return Grouping(list(dict.fromkeys(columns)), ALL_BUT_SEED in asked, lacking)
