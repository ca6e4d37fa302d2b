"""A recorder's calls, as the splitters get them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollbook._columns.column import Array
from rollbook._columns.combine import Variants
from rollbook._protocol.tables import SPECS
from rollbook.v1 import rollouts_pb2

# Stands for a reward that could not be kept. It is a NaN that no arithmetic yields, so it travels as any float does.
_LOST_BITS = 0x7FF8_0000_4C4F_5354
LOST_REWARD = float(np.int64(_LOST_BITS).view(np.float64))


def is_lost(rewards: Array) -> Array:
    lost: Array = rewards.view(np.int64) == _LOST_BITS
    return lost


class Call(NamedTuple):
    """One call of a recorder. Its fields are those of a step buffer's rows, in this order.

    A single recorder's values are plain, a vector recorder's are batched, and an agent recorder's are dicts by agent.
    """

    event: Any = None  # None for a step that needs no more words, and otherwise one of the classes below
    action: Any = None
    obs: Any = None  # the one that followed
    reward: Any = None  # a number, or a vector of them
    terminated: Any = None
    truncated: Any = None
    info: Any = None
    extras: Any = None


# Each field but the event is the column of `steps` of that name.
FIELD_TYPES = {column.name: column.type for column in SPECS["steps"].columns if column.name in Call._fields}


@dataclass
class Calls:
    """Consecutive calls of a single or a vector recorder, as columns.

    Calls count from 1, and call 0 stands for all that came before. A *row* is one lane's agent in one call.
    """

    events: dict[int, Any]  # by call, but for `BARE_RESET`
    # An entry for each call.
    is_step: Array  # a call that is none, and has no event, is a bare reset
    clock: Array
    time: Array
    has_info: Array
    obs: Variants  # the rows of all calls after call 0
    # The rows of the steps.
    values: dict[str, Variants]  # by the name of their field: all that are not named here
    terminated: Array
    truncated: Array

    info_at: Callable[[int, int], Any]  # the plain info of a call that has one, in one of that call's own rows
    final_obs: Callable[[Array], Variants]  # what was given as `final_obs` in some rows, counted from call 0

    @property
    def size(self) -> int:
        return len(self.is_step)


@dataclass(frozen=True)
class Position:
    """Where a recorder stands after a reset or a step. A copy of it goes on from there, in a stream of its own."""

    obs: Any  # variants with a row for each lane and agent, or a dict by agent
    ended: Array | bool = False  # for each lane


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
class AgentStep:
    stage: str | None
    messages: list[tuple[str, str, Any, str | None]]  # sender, receiver, payload and the name of its class


@dataclass(slots=True)
class Observe:
    """The call's observation is what is acted on next: by `agent` in a turn-based env, or else by every lane."""

    agent: Hashable = None


@dataclass(slots=True)
class Annotate:
    # It lacks its stream and its episode. A function is only told those two.
    annotation: "rollouts_pb2.Annotation | Callable[[str, int], None]"
    ended: bool
    lanes: Sequence[int]
