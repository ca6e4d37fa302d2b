"""A parallel env's usual step takes a quicker way. One that is unusual in any single respect is stored as well."""

from collections import OrderedDict, defaultdict
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from pettingzoo import ParallelEnv

import rollbook
from support.exactness import assert_same
from support.taps import stored


class Scripted(ParallelEnv):
    """Step 6 of its 9 has whatever `odd` gives in place of the usual."""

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
        usual = {"obs": self.buffer, "reward": 1.0, "terminated": self.t == 9, "truncated": False, "info": {}}
        found = {name: self.each(value) for name, value in usual.items()}
        return tuple((found | self.odd if self.t == 6 else found).values())

    def each(self, value):
        return dict.fromkeys(self.agents, value)


class Doubled(dict):
    """Its values are not the ones that it holds."""

    def __getitem__(self, key):
        return 2 * super().__getitem__(key)

    def items(self):
        return [(key, self[key]) for key in self]


def play(store, **odd):
    with rollbook.init(url=store) as run:
        env = run.wrap(Scripted(**odd))
        env.reset()
        actions = {}
        for t in range(9):
            actions.update(a=t, b=-t)
            env.step(actions)
    return stored(store).rollout(0)


@pytest.mark.parametrize(
    ("odd", "column", "at", "expected"),
    [
        ({"obs": {"b": np.ones(2), "a": np.full(2, 7.0)}}, "obs", 6, np.full(2, 7.0)),
        ({"obs": {"a": "text", "b": np.ones(2)}}, "obs", 6, "text"),
        ({"obs": {"b": np.ones(2)}}, "obs", 6, None),
        ({"reward": {"a": 3, "b": 1.0}}, "reward", 5, 3.0),
        ({"reward": {"b": 1.0}}, "reward", 5, None),
        ({"reward": defaultdict(int, a=np.float64(0.5), b=2.0)}, "reward", 5, 0.5),
        ({"reward": Doubled(a=2.0, b=1.0)}, "reward", 5, 4.0),
        ({"obs": OrderedDict(a=np.ones(3), b=np.ones(2))}, "obs", 6, np.ones(3)),
        ({"obs": {"a": np.array([1, None]), "b": np.ones(2)}}, "obs", 6, [1, None]),
        ({"truncated": {"a": np.False_, "b": 0}}, "reward", 5, 1.0),
        ({"info": {"a": {"cost": 2.5}, "b": {}}}, "info", 5, {"cost": 2.5}),
    ],
)
def test_an_odd_step_among_usual_ones_is_stored_as_given(store, odd, column, at, expected):
    wanted = {"obs": [np.full(2, float(t)) for t in range(9)], "reward": [1.0] * 9, "info": [None] * 9}
    wanted[column][at] = expected
    rollout = play(store, **odd)
    for name, values in (wanted | {"action": list(range(9))}).items():
        assert_same(rollout.values(name, "a"), values)


def test_agents_whose_ids_are_tuples_keep_their_own_steps(store):
    env = Scripted()
    env.possible_agents = (("red", 0), ("red", 1))
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(env)
        env.reset()
        for t in range(9):
            env.step({("red", 0): t, ("red", 1): -t})
    rollout = stored(store).rollout(0)
    assert [rollout.values("action", agent) for agent in rollout.agents] == [[*range(9)], [*range(0, -9, -1)]]
    for agent in rollout.agents:
        assert_same(rollout.values("obs", agent), [np.full(2, float(t)) for t in range(9)])


def test_flags_that_are_no_dict_do_not_raise_into_the_loop(store):
    with pytest.warns(rollbook.RollbookWarning, match="end flag of type Series"):
        assert len(play(store, truncated=pd.Series({"a": False, "b": False}))) == 9


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_a_flag_ends_a_life_although_the_env_still_lists_its_agent(store, flag):
    play(store, **{flag: {"a": np.True_, "b": False}})
    first = stored(store).episodes().sort_by("step").to_pylist()[0]
    assert (first["agent"], first["length"], first["outcome"], first["step"]) == ("a", 6, flag, 6)
