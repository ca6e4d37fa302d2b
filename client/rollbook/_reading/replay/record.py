"""What the store has of an episode, and of those before it in its lane, in the form that a replay needs."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rollbook._base.errors import RollbookError
from rollbook._base.limits import MIB
from rollbook._columns import codec, unpack
from rollbook._reading.episode_rows import EpisodeRows, fetch
from rollbook._reading.replay.spec import Spec
from rollbook._reading.run_tables import RunTables

_GROUP_BYTES = 64 * MIB
_MOST_GROUP = 1024


class Reset(NamedTuple):
    seed: int | None = None
    options: dict[str, Any] | None = None
    generator: dict[str, Any] | None = None


class Row(NamedTuple):
    """What one agent had in one step."""

    obs: Any
    action: Any
    reward: Any
    terminated: bool
    truncated: bool


@dataclass
class Episode:
    number: int
    resets: list[Reset]
    steps: list[dict[Hashable, Row]]  # by agent
    finals: dict[Hashable, Any]
    score: tuple[float, int] | None  # the return and the length that a monitor reported


class Lane:
    """The episodes of a lane, up to the one that is wanted."""

    def __init__(self, tables: RunTables, rows: EpisodeRows) -> None:
        self._tables = tables = replace(tables, superseded=True)
        self._rows = rows
        _check_whole(rows, "its")
        self.number: int = rows.column("steps", "lane")[0].as_py()
        until = {"stream": rows.stream, "episode": slice(0, rows.episode + 1)}
        columns = ["episode", "seed", "has_steps", "game"]
        self._lives: dict[int, dict[str, Any]] = {}
        for life in tables.read("episodes", columns, until | {"lane": self.number}).to_pylist():
            self._lives.setdefault(life["episode"], life)["has_steps"] &= life["has_steps"]
        # An open episode has no row yet. It may be a later life of the game before it.
        game = next((life["game"] for life in reversed(self._lives.values())), None)
        self._lives.setdefault(rows.episode, {"seed": None, "game": game})["has_steps"] = True
        self._starts: dict[int, list[dict[str, Any]]] = {}
        for start in tables.read("starts", None, until).to_pylist():
            self._starts.setdefault(start["episode"], []).append(start)
        self.stream: dict[str, Any] = next(iter(tables.read("streams", None, {"stream": rows.stream}).to_pylist()), {})

    def beginnings(self, spec: Spec | None) -> list[int]:
        """The episodes from which a replay may begin, the nearest first.

        That is the latest with a seed or a generator's state. An env may carry more than that from one episode to the
        next, so the latest with a seed follows, and then the lane's first.
        """
        needs_seed = spec is not None and spec.needs_seed
        seeded, known, gap = list[int](), list[int](), None
        for number in sorted(self._lives, reverse=True):
            life, starts = self._lives[number], self._starts.get(number, ())
            if not life["has_steps"]:
                gap = number
                break
            if life["game"] not in (None, number):  # its reset only went on to the game's next life
                continue
            if life["seed"] is not None or any(start["seed"] is not None for start in starts):
                seeded.append(number)
                known.append(number)
            elif not needs_seed and any(start["generator"] for start in starts):
                known.append(number)
        if known:
            return list(dict.fromkeys([known[0], *seeded[:1], *known[-1:] * (known[-1] == min(self._lives))]))
        wanted = "seed, which sticky actions need," if needs_seed else "seed or generator state"
        if gap is not None:
            raise RollbookError(
                f"step 0 has no {wanted} on record, and the steps of episode {gap}, which lead to it, were not kept; "
                "record with sample=1, or give each reset a seed"
            )
        raise RollbookError(
            f"step 0 has no {wanted} on record, nor has an earlier episode of its lane; give the first reset a seed"
        )

    def episodes(self, first: int) -> Iterator[Episode]:
        """From that one to the one that is wanted. They are read a group at a time."""
        numbers, size = sorted(number for number in self._lives if first <= number < self._rows.episode), 4
        while numbers:
            group, numbers = numbers[:size], numbers[size:]
            found = fetch(self._tables, [(self._rows.stream, number) for number in group]).values()
            size = max(1, min(_MOST_GROUP, 16 * size, size * _GROUP_BYTES // (sum(one.nbytes for one in found) + 1)))
            for rows in found:
                _check_whole(rows, f"episode {rows.episode} leads to it, and its")
                yield self._episode(rows)
        yield self._episode(self._rows)

    def _episode(self, rows: EpisodeRows) -> Episode:
        plain = rows.rows("steps", ["t", "agent", "reward", "reward_vector", "terminated", "truncated"])
        obs, actions = (unpack.variant_values(rows.variants("steps", name), len(plain)) for name in ("obs", "action"))
        steps: list[dict[Hashable, Row]] = [{} for _ in range(max(row["t"] for row in plain) + 1)]
        for row, seen, action in zip(plain, obs, actions, strict=True):
            if row["agent"] is not None:
                reward = row["reward"] if row["reward_vector"] is None else np.array(row["reward_vector"])
                own = Row(seen, action, reward, row["terminated"], row["truncated"])
                steps[row["t"]][codec.id_value(row["agent"])] = own
        agents = list(map(codec.id_value, rows.column("finals", "agent").to_pylist()))
        finals = unpack.variant_values(rows.variants("finals", "obs"), len(agents)) if agents else []
        scores = [
            (life["raw_reward"], life["raw_length"]) for life in rows.rows("episodes", ["raw_reward", "raw_length"])
        ]
        score = scores[0] if len(scores) == 1 and None not in scores[0] else None
        return Episode(rows.episode, self._resets(rows.episode), steps, dict(zip(agents, finals, strict=True)), score)

    def _resets(self, number: int) -> list[Reset]:
        resets = []
        for start in self._starts.get(number, ()):
            if start["left_out"]:
                raise RollbookError(
                    f"the reset before step 0 of episode {number} was given {start['left_out']}, which are not on "
                    "record, being secret, too large or no plain values"
                )
            options, generator = (start[name] and codec.loads(start[name]) for name in ("options", "generator"))
            resets.append(Reset(start["seed"], options, generator))
        seed = self._lives[number]["seed"]
        return resets if resets and seed in (None, resets[-1].seed) else [*resets, Reset(seed)]


def _check_whole(rows: EpisodeRows, whose: str) -> None:
    steps = set(rows.column("steps", "t").to_pylist())
    is_short = any(not life["has_steps"] or life["length"] > len(steps) for life in rows.lives)
    if is_short or not steps or len(steps) <= max(steps):
        missing = min(set(range(len(steps) + 1)) - steps)
        raise RollbookError(
            f"{whose} steps were not sampled, or were dropped, from step {missing} on or for some agent; "
            "choose an episode whose has_steps is true"
        )
