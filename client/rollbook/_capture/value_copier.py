"""Copies the values that a recorder sets aside. What cannot be kept is counted, and costs only itself."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._base.arguments import as_number, as_step
from rollbook._base.errors import RollbookError
from rollbook._base.problems import Complaints, Problems
from rollbook._columns import codec
from rollbook._columns.column import Array
from rollbook._columns.plain import IMMUTABLE, plain, quick_copy
from rollbook._episodes.events import LOST_REWARD
from rollbook._episodes.flags import as_flag, as_win, reward_vectors
from rollbook._writer.configs import annotated_config
from rollbook.v1 import rollouts_pb2


class ValueCopier:
    def __init__(self, problems: Problems, info_keys: Collection[Hashable] | None) -> None:
        """`info_keys` are those to keep, or None for all."""
        self.problems = problems
        self.info_keys = info_keys
        self.of_obs = Complaints(problems, "an observation", "observations")
        self.of_action = Complaints(problems, "an action", "actions")
        self.of_reward = Complaints(problems, "a reward", "rewards")
        self.of_flag = Complaints(problems, "an end flag", "end flags")
        self.of_info = Complaints(problems, "an info", "info values", repr_will_do=True)
        self.of_extras = Complaints(problems, "an attached value", "extras", repr_will_do=True)
        self.of_call = Complaints(problems, "a call of step or reset", "calls")

    def action(self, action: Any) -> Any:
        return action if type(action) in IMMUTABLE else self.value(action, self.of_action)

    def obs(self, obs: Any) -> Any:
        return self.value(obs, self.of_obs)

    def value(self, value: Any, complaints: Complaints) -> Any:
        if (quick := quick_copy(value)) is not None:
            return quick
        try:
            return plain(value, complaints)
        except RollbookError:
            raise
        except Exception as error:  # foreign objects may raise anything, and cost no more than themselves
            complaints.lost(f"copying it raised {error!r}")
            return None

    def info(self, info: Any) -> dict[Hashable, Any] | None:
        if type(info) is dict:
            if not info:
                return None
        elif not isinstance(info, Mapping):
            self.of_info.lost(f"it is of type {type(info).__name__}, and must be a dict")
            return None
        if self.info_keys is not None:
            info = {key: value for key, value in info.items() if key in self.info_keys}
        copied: dict[Hashable, Any] | None = self.value(info, self.of_info)
        return copied or None

    def extras(self, values: Any) -> dict[Hashable, Any] | None:
        if not isinstance(values, Mapping):
            self.of_extras.lost(f"it came in a value of type {type(values).__name__}, and not in a dict by name")
            return None
        return self.value(values, self.of_extras) or None

    def reward(self, reward: Any) -> float | Array | None:
        if type(reward) is float or type(reward) is np.float64:
            return float(reward)
        try:
            if type(reward) not in IMMUTABLE and (vector := reward_vectors(reward, ())) is not None:
                return vector
            return None if reward is None else as_number(reward)
        except Exception as error:  # whatever a foreign number raises
            self.of_reward.lost(str(error) if isinstance(error, ValueError) else f"reading it raised {error!r}")
            return LOST_REWARD

    def flag(self, flag: Any) -> bool:
        try:
            return as_flag(flag)
        except Exception:  # whatever a foreign array raises
            message = f"an end flag of type {type(flag).__name__} is neither true nor false, and was taken as false"
            self.problems.lose("end flags", f"{message}; for many lanes, use vector_recorder")
            return False

    def seed(self, seed: Any) -> int | None:
        if seed is None or (isinstance(seed, (int, np.integer)) and 0 <= seed < 2**64):
            return None if seed is None else int(seed)
        message = f"the seed {seed!r} was not recorded, because it is no whole number from 0 to 2**64 - 1"
        self.problems.lose("seeds", message)
        return None

    def annotation(self, index: int, **given: Any) -> rollouts_pb2.Annotation:
        """From the arguments of `annotate`, by name."""
        complaints = Complaints(self.problems, "an annotation's value", "annotations", repr_will_do=True)
        converters: dict[str, Callable[[Any], Any]] = {
            "params": lambda value: _written(annotated_config(value, "params", self.problems)),
            "repeat": as_step,
            "env_config": lambda value: _written(annotated_config(value, "env_config", self.problems), must_map=False),
            "metrics": lambda value: _written(self.value(value, complaints)),
            "win": as_win,
            "team_ranking": lambda ranks: list(map(as_step, ranks)),
        }
        fields = {}
        for name, value in given.items():
            try:
                if value is not None:
                    fields[name] = converters[name](value)
            except RollbookError:
                raise
            except Exception as error:  # whatever a foreign value raises
                complaints.lost(f"{name} is wrong: {error}")
        return rollouts_pb2.Annotation(index=index, **fields)


def _written(copied: Any, must_map: bool = True) -> str:
    if must_map and not isinstance(copied, dict):
        raise ValueError(f"it is of type {type(copied).__name__}, and must be a mapping")
    if len(text := codec.dumps(copied)) > limits.ANNOTATION_BYTES:
        raise ValueError("it passes the limit of 4 MiB of JSON")
    return text
