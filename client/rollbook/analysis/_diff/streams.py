"""Finds what the streams of a run hold, and which stream of the other run each is to be compared with."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._columns.column import Array
from rollbook._reading.stored_run import StoredRun, state_name, summary_of, tables_of
from rollbook._store.arrow import to_numpy

FACTS = ("env_id", "wrappers", "observation_space", "action_space", "lanes", "sample", "teams", "autoreset")


@dataclass(eq=False)
class Stream:
    id: str
    writer: str
    name: str
    phase: str
    lanes: int
    facts: dict[str, Any]
    created_at: int
    last_episodes: Array  # of each lane, or -1
    lives: int = 0
    ended_at: int = 0  # when its last life did
    seed: tuple[float, int] = (np.inf, -1)  # the first episode that has one, and that seed

    @property
    def episodes(self) -> int:
        return int(self.last_episodes.max()) + 1

    def is_continued_by(self, other: "Stream") -> bool:
        """Whether `other` is the same env in a later attempt. Many lanes cannot go on where they were cut."""
        return self.lanes == other.lanes == 1 and other.writer != self.writer and other.created_at > self.ended_at > 0


@dataclass(frozen=True)
class Pair:
    """Episodes of a stream of each run that should be the same. Each tuple has an entry for each run."""

    streams: tuple[Stream, Stream]
    firsts: tuple[int, int]  # the numbers of the episodes that are compared first
    episodes: int
    are_continued: tuple[bool, bool]


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    unpaired: tuple[list[Stream], list[Stream]] = field(default_factory=lambda: ([], []))
    in_doubt: list[str] = field(default_factory=list)  # names under which several processes recorded at once


def streams_of(run: StoredRun, name: str | None) -> list[Stream]:
    """Those that have a step or an episode which is not superseded, in order of creation."""
    tables, summary = tables_of(run), summary_of(run)
    described = tables.read("streams", ["stream", "writer", "name", "phase", "created_at", *FACTS], {})
    streams = {
        row["stream"]: Stream(
            id=row["stream"],
            **{key: row[key] for key in ("writer", "name", "phase", "lanes")},
            facts={key: row[key] for key in FACTS},
            created_at=created_at,
            last_episodes=np.full(max(row["lanes"], 1), -1),
        )
        for row, created_at in zip(described.to_pylist(), micros(described["created_at"]).tolist(), strict=True)
        if name in (None, row["name"])
    }

    def pieces() -> Iterator[pa.Table]:
        yield from tables.scan("episodes", ["stream", "episode", "lane", "seed", "ended_at"], {})
        # An episode has no row there while it is open, or if no agent took part in it.
        may_be_open = state_name(summary) != "finished" or summary.writer_count > 1 or summary.dropped
        first = 0 if may_be_open else min((stream.episodes for stream in streams.values()), default=0)
        yield from tables.scan("steps", ["stream", "episode", "lane"], {"t": 0, "episode": slice(first, None)})

    for stream, rows in (share for piece in pieces() for share in _by_stream(piece, streams)):
        episode = to_numpy(rows["episode"])
        np.maximum.at(stream.last_episodes, to_numpy(rows["lane"]), episode)
        if "seed" in rows.column_names:
            stream.lives += len(rows)
            stream.ended_at = max(stream.ended_at, int(micros(rows["ended_at"]).max()))
            if len(seeded := np.flatnonzero(to_numpy(rows["seed"].is_valid()))):
                first = int(seeded[episode[seeded].argmin()])
                stream.seed = min(stream.seed, (int(episode[first]), rows["seed"][first].as_py()))
    return [stream for stream in streams.values() if stream.episodes]


def pair_up(a: Sequence[Stream], b: Sequence[Stream]) -> Pairing:
    """By name and phase. Streams whose name the other run lacks go by their phase alone."""
    shared = {(one.name, one.phase) for one in a} & {(one.name, one.phase) for one in b}
    groups: dict[tuple[str | None, str], tuple[list[Stream], list[Stream]]] = {}
    for side, streams in enumerate((a, b)):
        for one in streams:
            name = one.name if (one.name, one.phase) in shared else None
            groups.setdefault((name, one.phase), ([], []))[side].append(one)
    pairing = Pairing()
    for group in groups.values():
        if all(group) and any(len({one.writer for one in streams}) > 1 for streams in group):
            # Workers start in any order, so their seeds tell them apart if they can.
            seeds = [sorted(one.seed[1] for one in streams) for streams in group]
            if seeds[0] == seeds[1]:
                for streams in group:
                    streams.sort(key=lambda one: one.seed[1])
            if (seeds[0] != seeds[1] or len(set(seeds[0])) < len(seeds[0])) and any(map(_overlap, group)):
                pairing.in_doubt.append(group[0][0].name)
        _pair_in_order([deque(streams) for streams in group], pairing)
    return pairing


def micros(times: pa.ChunkedArray) -> Array:
    return to_numpy(times.cast(pa.int64()))


def _overlap(streams: Sequence[Stream]) -> bool:
    return any(one.writer != later.writer and later.created_at < one.ended_at for one, later in pairwise(streams))


def _pair_in_order(queues: list[deque[Stream]], pairing: Pairing) -> None:
    firsts = [0, 0]
    while all(queues):
        streams = queues[0][0], queues[1][0]
        left = [stream.episodes - first for stream, first in zip(streams, firsts, strict=True)]
        continued = [len(queue) > 1 and queue[0].is_continued_by(queue[1]) for queue in queues]
        shorter = left.index(min(left))
        count = min(left) if continued[shorter] and streams[1 - shorter].lanes == 1 else max(left)
        pairing.pairs.append(Pair(streams, (firsts[0], firsts[1]), count, (continued[0], continued[1])))
        for side, queue in enumerate(queues):
            if left[side] > count:
                firsts[side] += count
            else:
                firsts[side] = 0
                queue.popleft()
    for unpaired, queue in zip(pairing.unpaired, queues, strict=True):
        unpaired.extend(queue)


def _by_stream(rows: pa.Table, streams: dict[str, Stream]) -> Iterator[tuple[Stream, pa.Table]]:
    if rows.num_rows:
        codes = rows["stream"].combine_chunks().dictionary_encode()
        order = np.argsort(indices := to_numpy(codes.indices), kind="stable")
        shares = np.split(order, np.cumsum(np.bincount(indices))[:-1])
        for id, own in zip(codes.dictionary.to_pylist(), shares, strict=True):
            if id in streams:
                yield streams[id], rows if len(own) == len(rows) else rows.take(own)
