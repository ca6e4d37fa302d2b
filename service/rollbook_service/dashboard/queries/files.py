"""The list of a run's saved files, a page at a time."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book
from rollbook._base.natural import natural_key
from rollbook._store.arrow import to_numpy
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.paging import Page, order_of, sorting
from rollbook_service.dashboard.queries.versions import described, versions_of

_PAGE_VERSIONS = 50
_SORTS = ("name", "step", "size", "saved_at")


def listing(book: Book, arguments: Arguments) -> dict[str, Any]:
    """The versions with `find` in their name, in the order `sort`. With `latest`, only the last of each name."""
    rows = versions_of(arguments.run(book), kind="file")
    names = sorted(pc.unique(rows["name"]).to_pylist(), key=natural_key)
    ranks = to_numpy(pc.index_in(rows["name"], pa.array(names, pa.string())))
    is_latest = np.diff(ranks, append=-1) != 0
    wanted = arguments.text("find", "").casefold()
    kept = np.array([wanted in name.casefold() for name in names], bool)[ranks]
    places = np.flatnonzero(kept & is_latest if arguments.flag("latest") else kept)
    column, falling = sorting(arguments, _SORTS, "-step")
    keys = ranks if column == "name" else to_numpy(rows[column].cast(pa.int64()))
    page = Page.of(arguments, len(places), _PAGE_VERSIONS)
    shown = places[order_of(keys[places], falling)[page.rows]]
    return page._asdict() | {
        "page": [described(row) for row in rows.take(shown).to_pylist()],
        "count": rows.num_rows,
        "names": len(names),
        "size": pc.sum(rows["size"]).as_py() or 0,
    }
