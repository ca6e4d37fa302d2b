"""Small multi-agent envs that step dicts. Those named as Phantom's follow its public interface."""

from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym


@dataclass(frozen=True)
class Order:
    units: int


@dataclass(frozen=True)
class Delivery:
    units: int
    late: bool


@dataclass(frozen=True)
class Message:
    sender_id: str
    receiver_id: str
    payload: object


class Resolver:
    def __init__(self, enable_tracking):
        self.enable_tracking, self.tracked_messages = enable_tracking, []
        self.every_message = []  # for tests to compare with

    def push(self, message):
        self.every_message.append(message)
        self.tracked_messages += [message] * self.enable_tracking

    def clear_tracked_messages(self):
        self.tracked_messages.clear()


class Network:
    def __init__(self, resolver):
        self.resolver, self.agents = resolver, {"shop": "the shop", "stall": "the stall", "mill": "the mill"}

    def send(self, sender_id, receiver_id, payload):
        self.resolver.push(Message(sender_id, receiver_id, payload))


class Step(NamedTuple):
    observations: dict
    rewards: dict
    terminations: dict
    truncations: dict
    infos: dict


class PhantomEnv(gym.Env):
    """Two buyers and a mill take turns for six steps. The stall goes broke at the second.

    As in Phantom's staged envs, the last step repeats every agent's latest observation, reward and info.
    """

    def __init__(self, enable_tracking=False):
        self.network, self.current_step = Network(Resolver(enable_tracking)), 0

    def __getitem__(self, agent):
        return self.network.agents[agent]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.current_step, self.latest = 0, ({}, {}, {})
        return {"shop": 0, "stall": 0}, {}

    def step(self, actions):
        self.current_step += 1
        if self.current_step % 2:
            following = ["mill"]
            for buyer, units in actions.items():
                self.network.send(buyer, "mill", Order(units))
        else:
            following = ["shop", "stall"] if self.current_step == 2 else ["shop"]
            self.network.send("mill", "shop", Delivery(actions["mill"], late=self.current_step > 2))
        obs = {agent: int(self.np_random.integers(9)) for agent in following}
        values = obs, {agent: obs[agent] + 0.5 for agent in obs}, {agent: {"day": self.current_step} for agent in obs}
        for latest, new in zip(self.latest, values, strict=True):
            latest.update(new)
        obs, rewards, infos = self.latest if self.current_step == 6 else values
        terminations = {"stall": self.current_step == 2, "__all__": False}
        return Step(obs, rewards, terminations, {"__all__": self.current_step == 6}, infos)


class FiniteStateMachineEnv(PhantomEnv):
    @property
    def current_stage(self):
        return "deliver" if self.current_step % 2 else "order"


class StackelbergEnv(PhantomEnv):
    pass


class Race:
    """Runner n ends at step n. It mentions every runner at each step, and derives from nothing."""

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {1: 0, 3: 0}, {}

    def step(self, action_dict):
        self.t += 1
        rewards = {n: float(n) if self.t <= n else 0.0 for n in (1, 3)}
        ends = {1: self.t >= 1, 3: self.t >= 3, "__all__": self.t >= 3}
        return {1: self.t, 3: self.t}, rewards, ends, {"__all__": False}, {n: {"t": self.t} for n in (1, 3)}


class GymnasiumRace(Race, gym.Env):
    pass
