"""An episode's steps, a page at a time. An hour of frames is never in memory at once."""

from typing import Any

import numpy as np
import pyarrow as pa

from rollbook import Book
from rollbook._base.natural import natural_key
from rollbook._columns import codec
from rollbook._columns.column import Array
from rollbook._measures.numbering import Numbering
from rollbook._store.arrow import flat, to_numpy
from rollbook_service.dashboard.queries import traces
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.episode import OWNER, Episode, Owner, of_life
from rollbook_service.dashboard.queries.life_traces import figures
from rollbook_service.dashboard.queries.values import shown, text_of

MOST_AGENTS = 12  # that one step shows
_MOST_MESSAGES = 50  # likewise
_PAGE_STEPS = 200
_PAGE_ROWS = 600
_PAGE_PICTURES = 1600
_PAGE_BYTES = 4 << 20
_FIXED = ["t", *OWNER, "stage", "reward", "reward_vector", "terminated", "truncated"]


def page_size(episode: Episode, sample: list[pa.Table], agents: int) -> int:
    """How many steps make a page, if each shows that many agents with rows like those of `sample`."""
    rows = max(sum(piece.num_rows for piece in sample), 1)
    values = (value for column in traces.COLUMNS for value in episode.values("steps", sample, column))
    pictures = sum(len(leaf.get("pictures", ())) for value in values for leaf in shown(value))
    size = sum(piece.nbytes for piece in sample)
    most_rows = min(_PAGE_ROWS, _PAGE_PICTURES * rows // max(pictures, 1), _PAGE_BYTES * rows // max(size, 1))
    return max(1, min(_PAGE_STEPS, most_rows // max(1, min(agents, MOST_AGENTS))))


def steps(book: Book, arguments: Arguments) -> list[dict[str, Any]]:
    """Those from `start` and below `stop`. Each shows some `agents` and `messages`, and counts the others.

    Given an `agent` and its `life`, that life comes first, or with `alone` is the only one. Each step then has
    `figures`: what that life's traces are at this very step.
    """
    episode, start = Episode(book, arguments), arguments.whole("start")
    span = slice(start, min(arguments.whole("stop"), start + _PAGE_STEPS))
    owner = (arguments.text("agent"), arguments.whole("life")) if arguments.has("agent") else None
    present = episode.rows(steps=episode.pieces("steps", ["t", *OWNER], t=span))
    everyone = pa.table({name: present.column("steps", name) for name in ("t", *OWNER)})
    pieces = _shown_rows(episode, span, everyone, owner, arguments.flag("alone"))
    found: dict[int, dict[str, Any]] = {
        t: {"t": t, "stage": None, "agents": [], "more_agents": 0, "messages": [], "more_messages": 0, "figures": []}
        for t in np.unique(to_numpy(everyone["t"])).tolist()
    }
    for t, count in _counts(everyone.drop_null()):
        found[t]["more_agents"] = count
    for t, stage, row in _described(episode, pieces):
        found[t]["stage"] = stage
        if row["agent"] is not None:
            found[t]["agents"].append(row)
            found[t]["more_agents"] -= 1
    _add_messages(episode, span, owner, found)
    if owner is not None:
        own = [of_life(piece, owner) for piece in pieces]
        for t, numbers in figures(episode, arguments, owner, own, list(found)).items():
            found[t]["figures"] = list(numbers.items())
    return list(found.values())


def _shown_rows(episode: Episode, span: slice, everyone: pa.Table, owner: Owner | None, alone: bool) -> list[pa.Table]:
    """The whole rows of at most `MOST_AGENTS` agents for each step. `everyone` says who has a row, and when."""
    names = Numbering([None, *sorted(everyone["agent"].unique().drop_null().to_pylist(), key=natural_key)])
    size = len(names)

    def keys(rows: pa.Table) -> Array:
        """A live episode may have gained agents since `everyone` was read, and those get -1."""
        numbers = names.of_column(rows["agent"].combine_chunks())
        return np.where(numbers < size, (to_numpy(rows["t"]) - span.start) * size + numbers, -1)

    all_keys, own_keys = keys(everyone), keys(of_life(everyone, owner) if owner else everyone[:0])
    rank = np.where(np.isin(all_keys, own_keys), -1, all_keys)
    wanted = own_keys if alone else all_keys[_leading(to_numpy(everyone["t"]), rank, MOST_AGENTS)]
    agents = names.values
    pieces = episode.scan("steps", t=span, agent=[agents[number] for number in np.unique(wanted % size)])
    return [own for piece in pieces if (own := piece.filter(flat(np.isin(keys(piece), wanted)))).num_rows]


def _described(episode: Episode, pieces: list[pa.Table]) -> list[tuple[int, str | None, dict[str, Any]]]:
    """Each row's step and stage, and the row as the page shows it, in natural order of agent."""
    fixed = episode.rows(steps=pieces).rows("steps", _FIXED)
    values = {column: episode.values("steps", pieces, column) for column in traces.COLUMNS}
    rewards = [row["reward"] if row["reward_vector"] is None else row["reward_vector"] for row in fixed]
    unpaid = {row["agent"] for row, reward in zip(fixed, rewards, strict=True) if reward is None} - {None}
    losses = episode.with_losses(episodes=episode.pieces("episodes", agent=sorted(unpaid))) if unpaid else None
    described = []
    for at, (row, reward) in enumerate(zip(fixed, rewards, strict=True)):
        own = {name: row[name] for name in (*OWNER, "terminated", "truncated")} | {
            "reward": reward,
            "is_reward_lost": reward is None and losses is not None and losses.lost_rewards(row["agent"], row["life"]),
            **{column: shown(values[column][at]) for column in traces.COLUMNS},
        }
        described.append((row["t"], None if row["stage"] is None else text_of(codec.id_value(row["stage"])), own))
    return sorted(described, key=lambda row: natural_key(row[2]["agent"] or ""))


def _add_messages(episode: Episode, span: slice, owner: Owner | None, found: dict[int, dict[str, Any]]) -> None:
    """Where a step has too many, those from and to the life's agent are preferred."""
    if not (pieces := episode.pieces("messages", ["t", "index", "sender", "receiver", "payload"], t=span)):
        return
    sent = pa.concat_tables(pieces).sort_by([("t", "ascending"), ("index", "ascending")])
    names = Numbering([owner and owner[0]])
    senders, receivers = (names.of_column(sent[end].combine_chunks()) for end in ("sender", "receiver"))
    kept = np.sort(_leading(to_numpy(sent["t"]), (senders != 0) & (receivers != 0), _MOST_MESSAGES))
    for row in sent.take(flat(kept)).to_pylist():
        if row["t"] in found:
            payload = None if row["payload"] is None else codec.loads(row["payload"])
            ends = [text_of(codec.id_value(row[end])) for end in ("sender", "receiver")]
            found[row["t"]]["messages"].append([*ends, text_of(payload)])
    for t, count in _counts(sent):
        if t in found:
            found[t]["more_messages"] = count - len(found[t]["messages"])


def _leading(t: Array, rank: Array, most: int) -> Array:
    """The places of the `most` rows of lowest rank at each step."""
    order = np.lexsort((rank, t))
    return order[np.arange(len(order)) - np.searchsorted(t[order], t[order]) < most]


def _counts(rows: pa.Table) -> list[tuple[int, int]]:
    """Each step, and how many rows it has."""
    t, counts = np.unique(to_numpy(rows["t"]), return_counts=True)
    return list(zip(t.tolist(), counts.tolist(), strict=True))
