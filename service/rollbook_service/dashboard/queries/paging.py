"""The order of a long list, and one page of it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from rollbook._columns.column import Array
from rollbook_service.dashboard.queries.arguments import Arguments


class Page(NamedTuple):
    matches: int  # the length of the whole list
    offset: int
    page_size: int

    @staticmethod
    def of(arguments: Arguments, matches: int, size: int) -> "Page":
        """The page that holds the row `offset`, or else the last."""
        return Page(matches, min(arguments.whole("offset", 0), max(matches - 1, 0)) // size * size, size)

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.page_size)


def sorting(arguments: Arguments, columns: Collection[str], default: str) -> tuple[str, bool]:
    """The column that `sort` names, and whether a `-` before it asks for falling order."""
    chosen = arguments.choice("sort", [sign + name for name in columns for sign in ("", "-")], default)
    return chosen.removeprefix("-"), chosen.startswith("-")


def order_of(keys: Array, falling: bool) -> Array:
    """The places of `keys` in order, with NaN last. Equal keys keep their order, which `falling` reverses too."""
    if falling:
        return len(keys) - 1 - np.argsort(-keys[::-1], kind="stable")
    return np.argsort(keys, kind="stable")
