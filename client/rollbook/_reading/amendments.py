"""Applies what a writer learned of a stream or an episode after it had sent its row."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_SCORES = ("raw_reward", "raw_length", "game")
_AMENDED = {"streams": ("autoreset", "transformed"), "episodes": ("outcome", *_SCORES)}


class Amendments:
    """For some columns of one writer's table. `read` gives columns of its table `amendments`."""

    def __init__(self, table: str, columns: Sequence[str], read: Callable[[list[str]], Iterable[pa.Table]]) -> None:
        self._by_column: dict[str, dict[str, Any]] = {}  # and by stream: the value, or for `outcome` the episodes
        wanted = [name for name in _AMENDED.get(table, ()) if name in columns]
        for rows in read(["stream", "truncated_episode", "withdraws_scores", *_AMENDED["streams"]]) if wanted else ():
            for row in rows.to_pylist():
                for name in wanted:
                    if name == "outcome" and (episode := row["truncated_episode"]) is not None:
                        self._by_column.setdefault(name, {}).setdefault(row["stream"], []).append(episode)
                    elif row.get(name) is not None or (name in _SCORES and row["withdraws_scores"]):
                        self._by_column.setdefault(name, {})[row["stream"]] = row.get(name)

    @property
    def changes(self) -> list[str]:
        return list(self._by_column)

    @property
    def needs(self) -> list[str]:
        return ["stream", *self.changes, *["episode"] * ("outcome" in self._by_column)] if self._by_column else []

    def apply(self, rows: pa.Table) -> pa.Table:
        for name, by_stream in self._by_column.items():
            if name == "outcome":
                values = _truncated(rows, by_stream)
            elif name in _SCORES:
                values = pc.if_else(pc.is_in(rows["stream"], pa.array(list(by_stream))), None, rows[name])
            else:
                stored = zip(rows["stream"].to_pylist(), rows[name].to_pylist(), strict=True)
                values = pa.array([by_stream.get(stream, value) for stream, value in stored], rows[name].type)
            rows = rows.set_column(rows.column_names.index(name), name, values)
        return rows


def _truncated(rows: pa.Table, episodes: dict[str, list[int]]) -> pa.Array:
    outcomes = rows["outcome"].combine_chunks()
    is_cut = pc.equal(outcomes, "interrupted")
    cut = rows.filter(is_cut)
    keys = zip(cut["stream"].to_pylist(), cut["episode"].to_pylist(), strict=True)
    known = {(stream, episode) for stream, own in episodes.items() for episode in own}
    amended = pa.array(["truncated" if key in known else "interrupted" for key in keys], pa.string())
    return pc.replace_with_mask(outcomes, is_cut, amended)
