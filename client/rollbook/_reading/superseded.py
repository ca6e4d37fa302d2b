"""Tells the steps of a resumed writer that readers show from those that a later attempt has superseded.

A life is shown if it ended up to the cutoff, and one that never ended lies at the writer's last step. Nearly all
episodes are shown or hidden whole, and in long stretches, so a row group's statistics mostly decide for all its rows.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns.column import Array
from rollbook._store.arrow import flat, to_numpy

_HIDDEN, _SHOWN, _BY_LIFE = range(3)
_LIFE = ["stream", "episode", "agent", "life"]
# Gives `step`, on the run's clock, and some more columns of `episodes`, for the episodes with some numbers or for all.
ReadLives = Callable[[list[str], list[int] | None], Iterable[pa.Table]]


class _StreamFates:
    """What becomes of each episode of one stream, as stretches of episode numbers."""

    def __init__(self, ended: pa.Table, open_fate: int, by_life: bool) -> None:
        """`ended` has the `episode` and the `lane` of the lives that have ended, and whether each `is_shown`."""
        episode, is_shown = to_numpy(ended["episode"]), to_numpy(ended["is_shown"])
        order = np.argsort(episode, kind="stable")
        firsts = np.flatnonzero(np.diff(episode[order], prepend=-1))
        numbers = episode[order[firsts]]
        fates = np.logical_or.reduceat(is_shown[order], firsts).astype(np.int8)
        is_mixed = fates != np.logical_and.reduceat(is_shown[order], firsts)
        # Only a lane's last episode can have lives that are still open beside those that have ended.
        lasts = ended.group_by("lane", use_threads=False).aggregate([("episode", "max")])["episode_max"]
        at = np.searchsorted(numbers, to_numpy(lasts))
        is_mixed[at] |= fates[at] != open_fate
        is_mixed &= by_life
        self.mixed: Array = numbers[is_mixed]
        self._mixed_shown = fates[is_mixed] == _SHOWN  # for their rows that are no agent's
        fates[is_mixed] = _BY_LIFE
        gaps = np.flatnonzero(np.diff(numbers, append=-1) != 1) + 1
        starts, fates = np.insert(numbers, gaps, numbers[gaps - 1] + 1), np.insert(fates, gaps, open_fate)
        differs = np.diff(fates, prepend=open_fate) != 0
        self._starts, self._fates = starts[differs], np.append(np.int8(open_fate), fates[differs])
        self._shows_open = open_fate == _SHOWN
        self._agents = pa.array([], pa.string())
        self._exceptions = np.empty(0, np.int64)  # rising: the keys of the lives whose fate is not an open one's

    def learn(self, ended: pa.Table) -> None:
        """Take in the lives of the `mixed` episodes."""
        is_exception = np.isin(to_numpy(ended["episode"]), self.mixed) & (
            to_numpy(ended["is_shown"]) != self._shows_open
        )
        ended = ended.filter(flat(is_exception))
        self._agents = ended["agent"].unique()
        self._exceptions = np.sort(self._keys(ended))

    def verdict(self, least: int, most: int) -> bool | None:
        first, last = np.searchsorted(self._starts, [least, most], "right")
        return None if first != last or self._fates[first] == _BY_LIFE else bool(self._fates[first])

    def shown(self, rows: pa.Table) -> Array:
        fates = self._fates[np.searchsorted(self._starts, to_numpy(rows["episode"]), "right")]
        shown: Array = fates == _SHOWN
        if (is_mixed := fates == _BY_LIFE).any():
            rows = rows if is_mixed.all() else rows.filter(flat(is_mixed))
            keys = self._keys(rows)
            firsts = np.flatnonzero(np.diff(keys, prepend=-1))  # a life's rows lie together
            at = np.searchsorted(self._exceptions, keys[firsts])
            is_exception = np.append(self._exceptions, -1)[at] == keys[firsts]
            own = np.repeat(is_exception != self._shows_open, np.diff(firsts, append=len(keys)))
            if rows["agent"].null_count:
                whole = self._mixed_shown[np.searchsorted(self.mixed, to_numpy(rows["episode"]))]
                own = np.where(to_numpy(rows["agent"].is_null()), whole, own)
            shown[is_mixed] = own
        return shown

    def _keys(self, rows: pa.Table) -> Array:
        """One number for each life of a mixed episode."""
        agents = _encoded(rows["agent"])
        known = pc.index_in(agents.dictionary, self._agents).fill_null(len(self._agents))
        agent = np.append(to_numpy(known), 0)[to_numpy(agents.indices.fill_null(0))]
        episode = np.searchsorted(self.mixed, to_numpy(rows["episode"]))
        return np.asarray(((episode * (len(self._agents) + 1) + agent) << 31) + to_numpy(rows["life"]))


class ShownLives:
    """A `RowTest` for a table whose rows belong to a life, or without `by_life` to an episode. It can be pickled."""

    def __init__(self, read_lives: ReadLives, cutoff: int, *, shows_open: bool, by_life: bool) -> None:
        def by_stream(columns: list[str], episodes: list[int] | None) -> Iterator[tuple[str, pa.Table]]:
            found: dict[str, list[pa.Table]] = {}
            for rows in read_lives(columns, episodes):
                lives = rows.select(columns[1:]).append_column("is_shown", pc.less_equal(rows["step"], cutoff))
                for stream, own in _streams(rows):
                    found.setdefault(stream, []).append(lives if own is None else lives.take(flat(own)))
            return ((stream, pa.concat_tables(pieces)) for stream, pieces in found.items())

        self.columns: Sequence[str] = _LIFE if by_life else _LIFE[:2]
        self._shows_open = shows_open
        self._streams = {
            stream: _StreamFates(ended, _SHOWN if shows_open else _HIDDEN, by_life)
            for stream, ended in by_stream(["stream", "episode", "lane"], None)
        }
        mixed = sorted({number for fates in self._streams.values() for number in fates.mixed.tolist()})
        for stream, ended in by_stream(_LIFE, mixed) if mixed else ():
            if stream in self._streams:
                self._streams[stream].learn(ended)

    def verdict(self, statistics: Callable[[str], Any]) -> bool | None:
        stream, episode = statistics("stream"), statistics("episode")
        if not all(own is not None and own.has_min_max for own in (stream, episode)) or stream.min != stream.max:
            return None
        fates = self._streams.get(stream.min)
        return self._shows_open if fates is None else fates.verdict(episode.min, episode.max)

    def mask(self, table: pa.Table) -> Any:
        rows, shown = table.select(self.columns), np.full(table.num_rows, self._shows_open)
        for stream, own in _streams(rows):
            if (fates := self._streams.get(stream)) is not None:
                shown[slice(None) if own is None else own] = fates.shown(rows if own is None else rows.take(flat(own)))
        return flat(shown)


def _encoded(texts: pa.ChunkedArray) -> pa.DictionaryArray:
    return texts.dictionary_encode().unify_dictionaries().combine_chunks()


def _streams(rows: pa.Table) -> Iterator[tuple[str, Array | None]]:
    """Each stream, with the numbers of its rows, or with None if that is all of them."""
    if not rows.num_rows:
        return
    streams = _encoded(rows["stream"])
    names, codes = streams.dictionary.to_pylist(), to_numpy(streams.indices)
    if len(names) == 1:
        yield names[0], None
        return
    places = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    yield from ((name, own) for name, own in zip(names, places, strict=False) if len(own))
