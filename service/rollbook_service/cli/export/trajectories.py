"""Each chosen life as the arrays that a dataset for offline learning holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rollbook import RollbookError, Rollout, StoredRun
from rollbook._columns import codec
from rollbook._columns.column import Array
from rollbook._reading.episode_rows import EpisodeRows
from rollbook._reading.episode_steps import EpisodeSteps
from rollbook._reading.rollout import episode_rows_of
from rollbook._reading.transitions import unknown_rewards
from rollbook_service.cli.export.selection import (
    WITHOUT_FINAL,
    WITHOUT_REWARDS,
    WITHOUT_STEPS,
    Advance,
    Life,
    Selection,
)


@dataclass(frozen=True)
class Trajectory:
    """One life. Dict and Tuple spaces give dicts and tuples of arrays."""

    run: StoredRun
    rollout: Rollout  # with no other life in it
    agent: str  # id text
    life: int
    observations: Any  # one more than there are actions
    actions: Any
    rewards: Array
    terminations: Array
    truncations: Array
    extras: dict[str, Any]  # as in `Rollout.arrays`

    def __len__(self) -> int:
        return len(self.rewards)

    def __str__(self) -> str:
        return f"agent {self.agent!r} in episode {self.rollout.episode} of stream {self.rollout.stream!r}"

    def infos(self) -> list[dict[Any, Any]]:
        """One for each observation: the reset's, and then all that came between each action and the next."""
        at_reset = [row["reset_info"] for row in episode_rows_of(self.rollout).rows("episodes", ["reset_info"])]
        infos = [dict(codec.loads(at_reset[0])) if any(at_reset) else {}]
        for action, info in zip(self.rollout.values("action"), self.rollout.values("info"), strict=True):
            if action is not None:
                infos.append({})
            infos[-1].update(info or {})
        return infos[: len(self) + 1]


def mapped(function: Callable[..., Any], arrays: Any, *others: Any) -> Any:
    """`function` of each array in dicts and tuples of them, and of what `others` have in the same place."""
    if isinstance(arrays, dict):
        return {key: mapped(function, part, *(other[key] for other in others)) for key, part in arrays.items()}
    if isinstance(arrays, tuple):
        return tuple(mapped(function, *parts) for parts in zip(arrays, *others, strict=True))
    return function(arrays, *others)


def trajectories(selection: Selection, advance: Advance, library: str) -> Iterator[Trajectory]:
    """Raises `RollbookError` if there is none, or on reaching one that a dataset of `library` cannot hold."""
    first: tuple[str, Any] | None = None
    for run, rollout, lives in selection.rollouts(advance, whole=False):
        for life in lives:
            found = _trajectory(run, _alone(rollout, life), life, selection.keep_incomplete)
            if isinstance(found, str):
                selection.left_out[found] += 1
                continue
            if found.rewards.ndim > 1:
                raise RollbookError(
                    f"a dataset of {library} has one number for a reward, and {found} has vector rewards "
                    "(reward_vector); try parquet"
                )
            shapes = mapped(lambda array: list(array.shape[1:]), {"obs": found.observations, "action": found.actions})
            first = first or (str(found), shapes)
            if shapes != first[1]:
                raise mismatch(f"{first[0]} has the shapes {first[1]}", f"{found} has {shapes}")
            yield found
    if first is None:
        raise selection.nothing_found()


def mismatch(one: str, other: str) -> RollbookError:
    return RollbookError(
        f"a dataset has one space, but {one}, and {other}; "
        "choose with --where, as in \"agent = '...'\" or \"stream = '...'\""
    )


def _alone(rollout: Rollout, life: Life) -> Rollout:
    rows = episode_rows_of(rollout)
    if len(rows.lives) == 1 and len(rollout.agents) == 1 and not pc.max(rows.column("steps", "life")).as_py():
        return rollout
    own = EpisodeRows(rows.stream, rows.episode, run_lost_rewards=rows.run_lost_rewards)
    for table in ("episodes", "steps", "finals"):
        for piece in rows.pieces[table]:
            piece = piece.filter(pc.and_(pc.equal(piece["agent"], life[0]), pc.equal(piece["life"], life[1])))
            own.pieces[table] += [piece] if piece.num_rows else []
    return Rollout(rollout.run, EpisodeSteps(own))


def _trajectory(run: StoredRun, rollout: Rollout, life: Life, keep_incomplete: bool) -> Trajectory | str:
    """The trajectory, or why there is none."""
    try:
        arrays = rollout.arrays()
    except RollbookError:
        return WITHOUT_STEPS
    rows = episode_rows_of(rollout)
    if unknown_rewards(rows, life[0], rows.rows_of("steps", life[0])).any():
        return WITHOUT_REWARDS
    size, is_valid = len(arrays["reward"]), arrays["next_obs_valid"]
    if arrays["action"] is None or not size:
        return "without actions"
    if arrays["obs"] is None or not is_valid[:-1].all() or _first(rollout, "obs") > _first(rollout, "action"):
        return "without all observations"
    if not is_valid[-1]:
        # Nothing is learned from the observation after a termination, so zeros may stand for it, but for no other.
        size -= not arrays["terminated"][-1]
        if not keep_incomplete or not size:
            return WITHOUT_FINAL
    observations = mapped(lambda obs, after: np.concatenate([obs, after[-1:]]), arrays["obs"], arrays["next_obs"])
    terminations, truncations = arrays["terminated"][:size], arrays["truncated"][:size]
    truncations[-1] |= not terminations[-1]
    return Trajectory(
        run,
        rollout,
        *life,
        mapped(lambda array: array[: size + 1], observations),
        mapped(lambda array: array[:size], arrays["action"]),
        arrays["reward"][:size],
        terminations,
        truncations,
        mapped(lambda array: array[:size], arrays.get("extras", {})),
    )


def _first(rollout: Rollout, column: str) -> float:
    """The first step with a value in `column`, or infinity."""
    pieces = episode_rows_of(rollout).pieces["steps"]
    steps = (pc.min(piece["t"].filter(piece[column].is_valid())).as_py() for piece in pieces)
    return float(min((t for t in steps if t is not None), default=np.inf))
