"""A parallel env's usual step takes a quicker way. One that is unusual in any single respect is stored as well."""

from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from pettingzoo import ParallelEnv

import rollbook
from support.exactness import assert_same
from support.taps import stored


class Scripted(ParallelEnv):
    """Step 2 of its 5 has whatever `odd` gives in place of the usual."""

    metadata: ClassVar = {}
    possible_agents = ("a", "b")

    def __init__(self, **odd):
        self.odd, self.buffer = odd, np.zeros(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.each(self.buffer), self.each({})

    def step(self, actions):
        self.t += 1
        self.buffer[:] = self.t
        usual = {"obs": self.buffer, "reward": 1.0, "terminated": self.t == 5, "truncated": False, "info": {}}
        found = {name: self.each(value) for name, value in usual.items()}
        return tuple((found | self.odd if self.t == 2 else found).values())

    def each(self, value):
        return dict.fromkeys(self.agents, value)


def play(store, **odd):
    with rollbook.init(url=store) as run:
        env = run.wrap(Scripted(**odd))
        env.reset()
        for t in range(5):
            env.step({"a": t, "b": -t})
    return stored(store).rollout(0)


@pytest.mark.parametrize(
    ("odd", "column", "at", "expected"),
    [
        ({"obs": {"b": np.ones(2), "a": np.full(2, 7.0)}}, "obs", 2, np.full(2, 7.0)),
        ({"obs": {"a": "text", "b": np.ones(2)}}, "obs", 2, "text"),
        ({"obs": {"b": np.ones(2)}}, "obs", 2, None),
        ({"reward": {"a": 3, "b": 1.0}}, "reward", 1, 3.0),
        ({"reward": {"b": 1.0}}, "reward", 1, None),
        ({"info": {"a": {"cost": 2.5}, "b": {}}}, "info", 1, {"cost": 2.5}),
    ],
)
def test_an_odd_step_among_usual_ones_is_stored_as_given(store, odd, column, at, expected):
    wanted = {"obs": [np.full(2, float(t)) for t in range(5)], "reward": [1.0] * 5, "info": [None] * 5}
    wanted[column][at] = expected
    rollout = play(store, **odd)
    for name, values in (wanted | {"action": list(range(5))}).items():
        assert_same(rollout.values(name, "a"), values)


def test_flags_that_are_no_dict_do_not_raise_into_the_loop(store):
    with pytest.warns(rollbook.RollbookWarning, match="end flag of type Series"):
        assert len(play(store, truncated=pd.Series({"a": False, "b": False}))) == 5
