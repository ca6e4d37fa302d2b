"""The list of a run's episodes, open ones too, a page at a time."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, StoredRun
from rollbook._columns.column import Array
from rollbook._measures.numbering import Numbering
from rollbook._store.arrow import to_numpy
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.media import with_videos
from rollbook_service.dashboard.queries.memory import remembered
from rollbook_service.dashboard.queries.open_episodes import possibly_open
from rollbook_service.dashboard.queries.paging import Page, order_of, sorting
from rollbook_service.dashboard.queries.results import results_of

_PAGE_EPISODES = 50
_OUTCOMES = ("terminated", "truncated", "interrupted", "open")
_OPEN = _OUTCOMES.index("open")
_SORTS = ("step", "episode", "total_reward", "raw_reward", "length", "lives")
_EPISODE = np.dtype(
    [
        ("stream", np.int32),
        ("episode", np.int64),
        ("outcome", np.int8),  # that of the life that ended last
        ("lives", np.int32),
        ("step", np.int64),
        ("length", np.int64),  # of its longest life, or in an open episode the steps so far
        ("total_reward", np.float64),  # the mean over its lives
        ("raw_reward", np.float64),
        ("has_total_reward", bool),
        ("has_raw_reward", bool),
        ("has_steps", bool),
    ]
)


class _Index(NamedTuple):
    episodes: Array  # of `_EPISODE`, in order of ending, with the open ones last
    streams: list[dict[str, Any]]  # by the number that `episodes` has for each
    has_results: bool
    has_vectors: bool


def listing(book: Book, arguments: Arguments) -> dict[str, Any]:
    """Those of `phase` and `outcome`, in the order `sort`. With `replayable`, only those that have steps."""
    run = arguments.run(book)
    index = remembered(run, "episodes", lambda: _index(run), lambda own: own.episodes.nbytes)
    episodes, streams = index.episodes, index.streams
    kept = episodes["has_steps"].copy() if arguments.flag("replayable") else np.ones(len(episodes), bool)
    if arguments.has("phase"):
        kept &= np.array([one["phase"] == arguments.name("phase") for one in streams], bool)[episodes["stream"]]
    if arguments.has("outcome"):
        kept &= episodes["outcome"] == _OUTCOMES.index(arguments.choice("outcome", _OUTCOMES))
    places, (column, falling) = np.flatnonzero(kept), sorting(arguments, _SORTS, "-step")
    page = Page.of(arguments, len(places), _PAGE_EPISODES)
    order = order_of(places if column == "step" else episodes[column][places], falling)
    rows = [_row(episode, streams) for episode in episodes[places[order[page.rows]]]]
    if index.has_results or index.has_vectors:
        results = results_of(run, [(row["stream"], row["episode"]) for row in rows if row["outcome"] != "open"])
        rows = [results.get((row["stream"], row["episode"]), {}) | row for row in rows]
    used = [streams[number] for number in np.flatnonzero(np.bincount(episodes["stream"]))]
    return page._asdict() | {
        "page": with_videos(run, rows),
        "count": len(episodes),
        "replayable": int(episodes["has_steps"].sum()),
        "phases": sorted({stream["phase"] for stream in used} - {None}),
        "streams": len(used),
        "most_lives": int(episodes["lives"].max(initial=0)),
        "has_raw_rewards": bool(episodes["has_raw_reward"].any()),
        "has_results": index.has_results,
    }


def _row(episode: Any, streams: list[dict[str, Any]]) -> dict[str, Any]:
    row = dict(zip(episode.dtype.names, episode.item(), strict=True))
    for name in ("total_reward", "raw_reward"):
        row[name] = row[name] if row.pop(f"has_{name}") else None
    is_open = row["outcome"] == _OPEN
    return (
        row | streams[row["stream"]] | {"outcome": _OUTCOMES[row["outcome"]], "step": None if is_open else row["step"]}
    )


def _index(run: StoredRun) -> _Index:
    streams = Numbering()
    lives = _read_lives(run, streams)
    ended = _summed_up(lives) if lives else np.zeros(0, _EPISODE)
    facts = run.scan("streams", columns=["stream", "name", "phase", "transformed"]).read_all().to_pylist()
    described = {row["stream"]: row for row in facts}
    streams.of_values(described)
    episodes = _with_open(run, ended, list(map(str, streams.values)))
    unknown = {"name": None, "phase": None, "transformed": False}
    return _Index(
        episodes[np.lexsort((episodes["step"], episodes["outcome"] == _OPEN))],
        [described.get(id) or unknown | {"stream": id} for id in streams.values],
        has_results=bool(lives and lives["has_win"].any()),
        has_vectors=bool(lives and lives["has_total_reward_vector"].any()),
    )


def _read_lives(run: StoredRun, streams: Numbering) -> dict[str, Array]:
    """The rows of `episodes`, as numbers. Empty if there are none."""
    plain, optional = ["episode", "step", "length", "total_reward", "raw_reward"], ["win", "total_reward_vector"]
    chunks: dict[str, list[Array]] = defaultdict(list)
    for batch in run.scan("episodes", columns=[*plain, *optional, "stream", "outcome", "has_steps", "ended_at"]):
        columns = {name: to_numpy(batch[name].fill_null(0)) for name in plain} | {
            **{f"has_{name}": to_numpy(batch[name].is_valid()) for name in ("total_reward", "raw_reward", *optional)},
            "stream": streams.of_column(batch["stream"]),
            "outcome": to_numpy(pc.index_in(batch["outcome"], pa.array(_OUTCOMES))).astype(np.int8),
            "has_steps": to_numpy(batch["has_steps"]),
            "ended_at": to_numpy(batch["ended_at"].cast(pa.int64()).fill_null(0)),
        }
        for name, values in columns.items() if batch.num_rows else ():
            chunks[name].append(values)
    return {name: np.concatenate(chunks.pop(name)) for name in list(chunks)}


def _summed_up(lives: dict[str, Array]) -> Array:
    """An entry for each episode, in order of stream and number."""
    order = np.lexsort((lives["episode"], lives["stream"]))
    stream, number = lives["stream"][order], lives["episode"][order]
    starts = np.flatnonzero(np.append(True, (np.diff(stream) != 0) | (np.diff(number) != 0)))
    episodes = np.zeros(len(starts), _EPISODE)
    episodes["lives"] = sizes = np.diff(starts, append=len(order))
    for name in ("stream", "episode", "step", "length", "has_steps"):
        episodes[name] = np.maximum.reduceat(lives[name][order], starts)
    is_last = np.ones(len(order), bool)
    for name in ("step", "ended_at"):  # the clock stands still outside training
        ends = np.where(is_last, lives[name][order], np.iinfo(np.int64).min)
        is_last &= ends == np.repeat(np.maximum.reduceat(ends, starts), sizes)
    episodes["outcome"] = np.maximum.reduceat(np.where(is_last, lives["outcome"][order], 0), starts)
    for name in ("total_reward", "raw_reward"):
        episodes[f"has_{name}"] = is_known = np.minimum.reduceat(lives[f"has_{name}"][order], starts)
        with np.errstate(all="ignore"):
            episodes[name] = np.where(is_known, np.add.reduceat(lives[name][order], starts) / sizes, np.nan)
    return episodes


def _with_open(run: StoredRun, ended: Array, streams: list[str]) -> Array:
    """An episode is open if its steps show a life that has not ended, or if none has."""
    edges = np.searchsorted(ended["stream"], np.arange(len(streams) + 1))
    numbers = {id: ended["episode"][edges[at] : edges[at + 1]].copy() for at, id in enumerate(streams)}
    places, is_closed, opened = {id: at for at, id in enumerate(streams)}, np.ones(len(ended), bool), []
    for (id, number), (steps, lives, open_lives) in sorted(possibly_open(run, numbers).items()):
        if id not in places:  # the filter takes a stream's name for its id too
            continue
        at = int(np.searchsorted(numbers[id], number))
        if at < len(numbers[id]) and numbers[id][at] == number:
            if not open_lives:
                continue
            lives = ended["lives"][edges[places[id]] + at] + open_lives
            is_closed[edges[places[id]] + at] = False
        opened.append((places[id], number, _OPEN, lives, 0, steps, np.nan, np.nan, False, False, True))
    return np.concatenate([ended[is_closed], np.array(opened, _EPISODE)])
