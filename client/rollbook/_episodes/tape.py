"""What a recorder hands to the sealing thread: one flat list, to which each call adds `WIDTH` items at once.

`list.extend` is atomic, so the training thread needs no lock, and a flat list gives each column as one slice.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook._columns.column import Array
from rollbook.v1 import rollouts_pb2

WIDTH = 9
EVENT, ACTION, OBS, REWARD, TERMINATED, TRUNCATED, INFO, CLOCK, TIME = range(WIDTH)

# Stands for a reward that could not be kept. It is a NaN that no arithmetic yields, so it travels as any float does.
_LOST_BITS = 0x7FF8_0000_4C4F_5354
LOST_REWARD = float(np.int64(_LOST_BITS).view(np.float64))


def is_lost(rewards: Array) -> Array:
    lost: Array = rewards.view(np.int64) == _LOST_BITS
    return lost


# EVENT is None for a step that needs no more words, and else one of these.


@dataclass(slots=True)
class Reset:
    seeds: Sequence[int | None] | None = None  # one for each lane
    mask: Array | None = None
    forgotten: Array | None = None  # for each lane, the return and the length that this wiped from its monitor


BARE_RESET = Reset()


@dataclass(slots=True)
class Close:
    forgotten: Array | None = None  # as in `Reset`


@dataclass(slots=True)
class Autoreset:
    """The mode from here on. None while an episode has ended, and only its lane's next step can tell."""

    mode: str | None


@dataclass(slots=True)
class VectorStep:
    active: Array | None
    final_obs: Any  # batched, as is `reset_info`: for the lanes that ended and were reset in this step
    reset_info: Any


@dataclass(slots=True)
class Steps:
    """Many steps of all lanes. Each item is batched with rows for every step, and CLOCK is the last step's.

    OBS, the observations that followed, may come in parts: it is a list of a number of steps and their value.
    """

    count: int
    ticks: int  # of the clock, for each step
    final_obs: Any


@dataclass(slots=True)
class Padded:
    """First on a stretch of tape: the calls that went on the pad meanwhile, as pad.py describes them."""

    rows: Array
    calls_before: int  # on the whole tape, before this stretch


@dataclass(slots=True)
class AgentStep:
    stage: str | None
    messages: list[tuple[str, str, Any]]


@dataclass(slots=True)
class Observe:
    """OBS is what is acted on next: by `agent` in a turn-based env, or by every lane in a block of steps."""

    agent: Hashable = None


@dataclass(slots=True)
class Annotate:
    annotation: rollouts_pb2.Annotation  # but for its stream and episode
    ended: bool
    lanes: Sequence[int]


def event_record(event: Any, clock: int, time: float, obs: Any = None, info: Any = None) -> tuple[Any, ...]:
    """The items of a call that is no step."""
    return (event, None, obs, None, None, None, info, clock, time)
