"""One life's rewards, their running sum, and the discounted return that followed each of its actions."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from rollbook._columns.column import Array
from rollbook._store.arrow import to_numpy
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.episode import Episode, Owner
from rollbook_service.dashboard.queries.traces import MOST_TRACES, VALUE, Series
from rollbook_service.dashboard.queries.values import leaves

_DISCOUNT_KEY = re.compile(r"(.*[/.])?(gamma|discount|discount[_-]?factor)", re.IGNORECASE | re.DOTALL)


class Discount(NamedTuple):
    value: float
    key: str | None  # in the run's config, if it is from there
    candidates: list[tuple[str, float]]  # the config's keys that may name one


def discount_of(config: Mapping[Any, Any], arguments: Arguments) -> Discount:
    """The argument `discount`, or else the config's, or else 1.

    Of the config's keys the least nested count, since a scheduler has a `gamma` too. If they disagree, none does.
    """
    numbers = ((key, value) for key, value in leaves(config) if type(value) in (int, float) and 0 <= value <= 1)
    named = [(key, float(value)) for key, value in numbers if _DISCOUNT_KEY.fullmatch(key)]
    if arguments.has("discount"):
        return Discount(arguments.share("discount"), None, named)
    depths = [len(re.findall(r"[/.]", key)) for key, _ in named]
    outermost = [pair for pair, depth in zip(named, depths, strict=True) if depth == min(depths)]
    if len({value for _, value in outermost}) != 1:
        return Discount(1.0, None, named)
    return Discount(outermost[0][1], outermost[0][0], named)


@dataclass(frozen=True)
class Rewards:
    """Each array has an entry for each of the life's rows, in order of `t`."""

    t: Array
    by_objective: dict[str, Array]  # by the ending of its traces' names: `[0]` and so on, or nothing for a scalar
    is_known: Array

    @staticmethod
    def of(episode: Episode, owner: Owner) -> "Rewards":
        def read() -> Rewards:
            ended = list(episode.scan_life("episodes", owner, None))  # first: all its steps are then there
            steps = list(episode.scan_life("steps", owner, ["t", "reward", "reward_vector"]))
            rows = episode.with_losses(episodes=ended, steps=steps)
            order = np.argsort(t := to_numpy(rows.column("steps", "t")))
            rewards, is_given = rows.rewards(order)
            objectives = enumerate(rewards.T[:MOST_TRACES]) if rewards.ndim > 1 else ()
            by_objective = {f"[{at}]": own.copy() for at, own in objectives} or {"": rewards}
            return Rewards(t[order], by_objective, is_given | (not rows.lost_rewards(*owner)))

        return episode.remembered(("rewards", owner), read, lambda own: own.t.nbytes * (2 + len(own.by_objective)))

    def series(self) -> list[tuple[Series, Series]]:
        """The reward and the return so far, for each objective. Both are only where they are known."""
        is_summed = np.logical_and.accumulate(self.is_known)
        with np.errstate(all="ignore"):
            return [
                (
                    Series(f"reward{name}", self.t[self.is_known], own[self.is_known]),
                    Series(f"return{name}", self.t[is_summed], own[is_summed].cumsum()),
                )
                for name, own in self.by_objective.items()
            ]

    def values_among(self, names: Collection[str]) -> dict[str, str]:
        """For each objective that has one, the name of the trace that estimates its return."""
        if "" in self.by_objective and f"{VALUE}[0]" in names and f"{VALUE}[1]" not in names:
            return {"": f"{VALUE}[0]"}  # a critic's output often has a last axis of 1
        return {objective: VALUE + objective for objective in self.by_objective if VALUE + objective in names}

    def discounted(self, objective: str, acted_at: Array, discount: float) -> Series:
        """The return from each action on, where all of it is known. A reward counts toward the latest action."""
        action = np.searchsorted(acted_at, self.t, "right") - 1
        follows = action >= 0
        paid = np.bincount(action[follows], self.by_objective[objective][follows], len(acted_at)).tolist()
        # With a discount of 0, an infinity that comes later must not make NaN of what lies before it.
        returns = accumulate(reversed(paid), lambda later, now: now + discount * later if discount else now)
        known = slice(int(action[~self.is_known].max(initial=-1)) + 1, None)
        return Series(f"discounted return{objective}", acted_at[known], np.array(list(returns))[::-1][known])


def action_steps(episode: Episode, owner: Owner, rewards: Rewards) -> Array:
    """The steps at which a life acted, or all of its steps if it has no actions."""

    def read() -> Array:
        pieces = episode.scan_life("steps", owner, ["t", "action"])
        steps = [to_numpy(piece["t"])[to_numpy(piece["action"].is_valid())] for piece in pieces]
        acted = np.intersect1d(np.concatenate([rewards.t[:0], *steps]), rewards.t)  # a live one may have grown since
        return acted if len(acted) else rewards.t

    return episode.remembered(("actions", owner), read, lambda steps: steps.nbytes)
