"""TorchRL envs that a worker process can import."""

import time

import torch
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper, RewardScaling, RewardSum, Transform, TransformedEnv

from support.episode_files import tapped_cartpole


def cartpole(folder, run=None):
    env = GymWrapper(tapped_cartpole(folder), categorical_action_encoding=True)
    return env if run is None else run.wrap(env)


class Corridor(EnvBase):
    """Each episode has four steps, which pay 3 each. Like many an env, it leaves `is_closed` true."""

    def __init__(self, reward_shape=(1,), group=None):
        super().__init__()
        self.observation_spec = Composite(place=Unbounded((1,)))
        self.action_spec = Categorical(2)
        self.full_reward_spec = Composite({(group, "reward") if group else "reward": Unbounded(reward_shape)})

    def _reset(self, tensordict=None):
        self.place = 0
        return self.observation_spec.zero()

    def _step(self, tensordict):
        self.place += 1
        result = self.full_reward_spec.zero() + 3
        return result.update({"place": torch.tensor([float(self.place)]), "done": torch.tensor([self.place == 4])})

    def _set_seed(self, seed):
        pass


class SlowToClose(Corridor):
    def __init__(self):
        super().__init__()
        self.is_closed = False

    def close(self, *, raise_if_closed=True):
        time.sleep(60)

    def __del__(self):
        pass


class Halve(Transform):
    """It changes the reward, and neither its name nor its keys say so."""

    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("reward", next_tensordict["reward"] / 2)


def scaled(has_sum):
    env = TransformedEnv(Corridor(), RewardSum() if has_sum else None)
    return env.append_transform(RewardScaling(0.0, 0.5))
