"""All that is stored of one episode, and how it is fetched for many at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.limits import MIB
from rollbook._columns.column import Array, bounds, ranges
from rollbook._columns.combine import Variants, merge
from rollbook._columns.infer import join_mode
from rollbook._protocol.tables import INFO_COLUMNS, VALUE_COLUMNS
from rollbook._reading.run_tables import RunTables
from rollbook._reading.source import find_runs
from rollbook._reading.unify import recorded_layout
from rollbook._store.arrow import flat, from_arrow, to_numpy
from rollbook._store.schemas import table_schema

Key = tuple[str, int]  # stream and episode

# In this order for the sake of a live run: once a life has its row of `episodes`, all its steps are there.
_TABLES = ("episodes", "steps", "finals", "annotations", "messages")
_EAGER_BYTES = 16 * MIB
_TOTALS = ("total_reward", "total_reward_vector")
_DEFINING = _TABLES[:2]  # an episode exists once it has a row in one of these


@dataclass
class EpisodeRows:
    """Each table's pieces, in the types that they were recorded with."""

    stream: str
    episode: int
    pieces: dict[str, list[pa.Table]] = field(default_factory=lambda: {table: [] for table in _TABLES})
    run_lost_rewards: bool = False  # looked up only where it matters, by `note_lost_rewards`

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces["steps"])

    @cached_property
    def lives(self) -> list[dict[str, Any]]:
        """Its rows of `episodes`."""
        return self.rows("episodes", ["agent", "life", "length", "seed", "has_steps", "outcome", *_TOTALS])

    def lost_rewards(self, agent: str, life: int) -> bool:
        """Whether a null reward of this life is unknown. Otherwise it means that the agent was given none.

        A life that has ended says so by having no total. For an open one there is only the run's count.
        """
        ended = self._ended.get((agent, life))
        return self.run_lost_rewards if ended is None else all(ended[name] is None for name in _TOTALS)

    @cached_property
    def truncated(self) -> Array:
        """The column of `steps`, true also at the last step of a life that the loop's own time limit cut."""
        flags = np.array(to_numpy(self.column("steps", "truncated")))
        for life in self.lives:
            if life["outcome"] == "truncated" and life["has_steps"]:
                own = self.rows_of("steps", life["agent"])
                if len(own := own[to_numpy(self.column("steps", "life"))[own] == life["life"]]):
                    flags[own[to_numpy(self.column("steps", "t"))[own].argmax()]] = True
        return flags

    @cached_property
    def _ended(self) -> dict[tuple[str, int], dict[str, Any]]:
        return {(life["agent"], life["life"]): life for life in self.lives}

    def rewards(self, rows: Array) -> tuple[Array, Array]:
        """For some rows of `steps`, each one's reward or zero, and whether it has one.

        If any is a vector, each row has an entry for each objective. A scalar zero then stands for a vector of zeros,
        and any other reward that is too short is NaN in the objectives that it lacks.
        """
        return rewards_of(*(self.column("steps", name).take(flat(rows)) for name in ("reward", "reward_vector")))

    def has_open_life_with_null_reward(self) -> bool:
        unrewarded = (
            piece.select(["agent", "life"])
            .filter(pc.and_(piece["reward"].is_null(), piece["reward_vector"].is_null()))
            .drop_null()
            for piece in self.pieces["steps"]
            if piece["reward"].null_count
        )
        owners = (zip(rows["agent"].to_pylist(), rows["life"].to_pylist(), strict=True) for rows in unrewarded)
        return any(owner not in self._ended for some in owners for owner in some)

    def rows_of(self, table: str, agent: str) -> Array:
        """The numbers of an agent's rows."""
        return np.flatnonzero(to_numpy(pc.equal(self.column(table, "agent"), agent).fill_null(False)))

    def rows(self, table: str, columns: Sequence[str]) -> list[dict[str, Any]]:
        return [row for piece in self.pieces[table] for row in piece.select(columns).to_pylist()]

    def column(self, table: str, name: str) -> pa.ChunkedArray:
        """A column whose type is fixed."""
        chunks = [chunk for piece in self.pieces[table] for chunk in piece[name].chunks]
        return pa.chunked_array(chunks, None if chunks else table_schema(table).field(name).type)

    def variants(self, table: str, name: str) -> Variants:
        """One of `VALUE_COLUMNS`."""
        assert name in VALUE_COLUMNS
        pieces = self.pieces[table]
        starts = bounds(np.array([piece.num_rows for piece in pieces], np.int64)).tolist()
        columns = [from_arrow(piece[name], recorded_layout(piece.schema, name)).trimmed() for piece in pieces]
        return merge(list(zip(starts, columns, strict=False)), starts[-1], join_mode(name in INFO_COLUMNS))


def rewards_of(numbers: pa.ChunkedArray, vectors: pa.ChunkedArray, objectives: int = 0) -> tuple[Array, Array]:
    """See `EpisodeRows.rewards`. With `objectives`, each row has at least that many."""
    rewards, is_given = to_numpy(numbers.fill_null(0.0)), to_numpy(numbers.is_valid())
    if vectors.null_count == len(vectors) and not objectives:
        return rewards, is_given
    lengths = to_numpy(pc.list_value_length(vectors).fill_null(0)).astype(np.int64)
    wide = np.zeros((len(rewards), lengths.max(initial=objectives)))
    wide[(rewards != 0) | (lengths > 0)] = np.nan
    wide[np.repeat(np.arange(len(wide)), lengths), ranges(lengths * 0, lengths)] = to_numpy(pc.list_flatten(vectors))
    return wide, is_given | (lengths > 0)


def fetch(tables: RunTables, keys: Iterable[Key]) -> dict[Key, EpisodeRows]:
    """The episodes of one run, in one pass over each table."""
    found = {key: EpisodeRows(*key) for key in keys}
    filters = {"stream": sorted({stream for stream, _ in found}), "episode": sorted({episode for _, episode in found})}
    for table, key, rows in _scan(tables, filters):
        if key in found:
            found[key].pieces[table].append(rows)
    note_lost_rewards(tables, found.values())
    return found


def fetch_only(tables: RunTables, filters: Mapping[str, Any]) -> tuple[EpisodeRows, bool] | None:
    """The episode that passes `filters`, and whether it has its steps, which are left out if they are large.

    None if there is no such episode, or more than one.
    """
    found, has_steps = None, True
    for table in _TABLES:
        size = 0
        for _, key, rows in _scan(tables, filters, [table]):
            if table in _DEFINING:
                found = found or EpisodeRows(*key)
            if found is not None and key == (found.stream, found.episode):
                found.pieces[table].append(rows)
            elif table in _DEFINING:
                return None
            if found is not None and table == "steps" and (size := size + rows.nbytes) > _EAGER_BYTES:
                found.pieces[table], has_steps = [], False
                break
    if found is None:
        return None
    for piece in () if has_steps else tables.scan("steps", ["stream"], filters):
        if set(piece["stream"].unique().to_pylist()) - {found.stream}:
            return None
    note_lost_rewards(tables, [found])
    return found, has_steps


def note_lost_rewards(tables: RunTables, episodes: Iterable[EpisodeRows]) -> None:
    """Call it once their steps are read, since a writer counts a loss before it sends the row."""
    if unsure := [rows for rows in episodes if rows.has_open_life_with_null_reward()]:
        has_lost = any(run.dropped.get("rewards") for run in find_runs(tables.source, tables.project, ids=[tables.id]))
        for rows in unsure:
            rows.run_lost_rewards = has_lost


def _scan(
    tables: RunTables, filters: Mapping[str, Any], names: Sequence[str] = _TABLES
) -> Iterator[tuple[str, Key, pa.Table]]:
    for table in names:
        for piece in tables.scan(table, None, filters, as_recorded=True):
            yield from ((table, key, rows) for key, rows in _by_episode(piece))


def _by_episode(piece: pa.Table) -> Iterator[tuple[Key, pa.Table]]:
    if not piece.num_rows:
        return
    streams = piece["stream"].combine_chunks().dictionary_encode()
    stream, episode = to_numpy(streams.indices), to_numpy(piece["episode"])
    order = np.lexsort((episode, stream))
    if (order[1:] < order[:-1]).any():
        piece, stream, episode = piece.take(flat(order)), stream[order], episode[order]
    starts = np.flatnonzero((np.diff(stream, prepend=-1) != 0) | (np.diff(episode, prepend=-1) != 0)).tolist()
    names = streams.dictionary.to_pylist()
    for start, stop in zip(starts, [*starts[1:], piece.num_rows], strict=True):
        yield (names[stream[start]], int(episode[start])), piece[start:stop]
