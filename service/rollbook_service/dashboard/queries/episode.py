"""Reads the rows of the one episode that a query names."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, StoredRun
from rollbook._columns import unpack
from rollbook._reading.episode_rows import EpisodeRows
from rollbook._reading.stored_run import tables_of
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.memory import remembered

OWNER = ["agent", "life"]
Owner = tuple[str, int]  # an agent's id text, and the number of its life
_Result = TypeVar("_Result")


class Episode:
    def __init__(self, book: Book, arguments: Arguments) -> None:
        self.run: StoredRun = arguments.run(book)
        self.stream, self.number = arguments.text("stream"), arguments.whole("episode")

    @cached_property
    def stream_facts(self) -> dict[str, Any]:
        columns = ["name", "phase", "env_id", "transformed", "sample"]
        return next(iter(self.run.scan("streams", columns=columns, stream=self.stream).read_all().to_pylist()), {})

    def scan(self, table: str, columns: Sequence[str] | None = None, **filters: Any) -> Iterator[pa.Table]:
        """Pieces that have rows, in their recorded types. A filter on `episode` reaches others of the stream."""
        filters = {"stream": self.stream, "episode": self.number} | filters
        return (piece for piece in tables_of(self.run).scan(table, columns, filters, True) if piece.num_rows)

    def pieces(self, table: str, columns: Sequence[str] | None = None, **filters: Any) -> list[pa.Table]:
        return list(self.scan(table, columns, **filters))

    def scan_life(self, table: str, owner: Owner, columns: Sequence[str] | None, **filters: Any) -> Iterator[pa.Table]:
        """As `scan`, for one life. A filter alone would take `~1` both for an id's text and for the string itself."""
        pieces = self.scan(table, columns and [*OWNER, *columns], agent=owner[0], life=owner[1], **filters)
        return (own for piece in pieces if (own := of_life(piece, owner)).num_rows)

    def rows(self, **pieces: list[pa.Table]) -> EpisodeRows:
        rows = EpisodeRows(self.stream, self.number)
        rows.pieces |= pieces
        return rows

    def with_losses(self, **pieces: list[pa.Table]) -> EpisodeRows:
        """As `rows`, and able to say which lost rewards. Read the steps first: a loss is counted before its row."""
        rows = self.rows(**pieces)
        rows.run_lost_rewards = bool(self.run.dropped.get("rewards"))
        return rows

    def values(self, table: str, pieces: list[pa.Table], column: str) -> list[Any]:
        """Those of `obs`, `action`, `info` or `extras`, as they were given."""
        size = sum(piece.num_rows for piece in pieces)
        return unpack.variant_values(self.rows(**{table: pieces}).variants(table, column), size) if size else []

    def remembered(self, question: Hashable, answer: Callable[[], _Result], size: Callable[[_Result], int]) -> _Result:
        return remembered(self.run, (self.stream, self.number, question), answer, size)


def of_life(rows: pa.Table, owner: Owner) -> pa.Table:
    return rows.filter(pc.and_(pc.equal(rows["agent"], owner[0]), pc.equal(rows["life"], owner[1])))
