"""Settles a vector stream's autoreset mode, where nobody has named it, from the calls around an episode's end."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook._columns.column import Array
from rollbook._episodes.infos import GYMNAX_OVER

# Where vector envs that reset in the same step put what the reset replaced: Gymnasium 1, 0.29, Stable-Baselines3.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
FINAL_INFO_KEY = "final_info"
FINAL_KEYS = frozenset({*FINAL_OBS_KEYS, FINAL_INFO_KEY})
NEXT_STEP_WARNING = (
    "the step after an episode's end had no reward and no end flag, so this stream is recorded with "
    'autoreset="next_step": such a step is the reset, and no transition. Pass autoreset= to name the mode'
)


def may_reset_next(truncated: Any, info: Any, final_obs: Any) -> bool:
    """Whether a call has Gymnasium's form, and nothing that only an env which resets in the same step gives."""
    if final_obs is not None or not getattr(truncated, "ndim", 0) or not isinstance(info, Mapping):
        return False
    return not any(key in info for key in (*FINAL_KEYS, GYMNAX_OVER))


def weigh(
    waiting: Array | None, may_be_next: bool, flags: Array, rewards: Array, active: Array | None
) -> tuple[str | None, Array | None]:
    """The mode, if these steps settle it. If not, the lanes whose next step will, or None before any has ended.

    Args:
        waiting: Those lanes, as they were before these steps.
        may_be_next: As `may_reset_next` gives it.
        flags, rewards: Shaped `(steps, lanes, agents)`. A reward that is missing is NaN.
        active: The lanes that took part, if this is one step and some did not.
    """
    ended: Array = np.asarray(flags.all(axis=2)) & (True if active is None else active)
    ends, following = np.flatnonzero(ended.any(axis=1)), 0
    if len(ends) and not may_be_next:
        return "same_step", None
    if waiting is None:
        if not len(ends):
            return None, None
        waiting, following = ended[ends[0]], ends[0] + 1
    stepped = waiting if active is None else waiting & active
    if following == len(flags) or not stepped.any():
        return None, waiting | ended[-1]
    is_transition = flags[following, stepped].any() or (np.abs(rewards[following, stepped]) > 0).any()
    return "same_step" if is_transition else "next_step", None
