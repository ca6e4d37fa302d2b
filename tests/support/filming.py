"""An oracle for `render`: what an env drew while it ran. It shares no code with Rollbook."""

import hashlib
import json

import gymnasium as gym
import numpy as np


def digests(frames):
    return [hashlib.sha256(np.ascontiguousarray(frame).tobytes()).hexdigest()[:16] for frame in frames]


class Camera:
    """Notes the frames of an env's episodes in a file, from the `first` on, in whichever process it runs.

    It patches the env and is no wrapper, so that the recorded spec is that of an ordinary env.
    """

    def __init__(self, path, first=0):
        self.path, self.first = path, first

    def on(self, env):
        step, reset, episode, has_stepped = env.step, env.reset, -1, True

        def note(is_first):
            if episode >= self.first:
                with self.path.open("a") as file:
                    print(json.dumps([episode, is_first, digests([env.render()])[0]]), file=file)

        def filmed_reset(**keywords):
            nonlocal episode, has_stepped
            result = reset(**keywords)
            episode, has_stepped = episode + has_stepped, False
            note(True)
            return result

        def filmed_step(action):
            nonlocal has_stepped
            result, has_stepped = step(action), True
            note(False)
            return result

        env.reset, env.step = filmed_reset, filmed_step
        return env

    def frames(self, episode):
        seen = []
        for number, is_first, digest in map(json.loads, self.path.read_text().splitlines()):
            if number == episode:
                seen = [digest] if is_first else [*seen, digest]
        return seen


class Drift(gym.Env):
    """A cheap env that draws from its generator in every reset and step, and whose frame shows its whole state."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)
    steps = 0  # of all instances

    def __init__(self, render_mode=None, scale=1.0, end=0.1, noise=None, **ignored):
        self.render_mode, self.scale, self.end, self.noise = render_mode, scale, end, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.random(self.np_random.integers(1, 4)).sum() + (options or {}).pop("shift", 0)
        return np.array([self.x]), {}

    def step(self, action):
        Drift.steps += 1
        self.x += self.scale * (action - 0.5) + (np.random.random() if self.noise == "global" else 0)
        reward = 1.0 if self.noise else self.x
        return np.array([self.x]), reward, bool(self.np_random.random() < self.end), False, {}

    def render(self):
        return frame_of(self.x)


def frame_of(x):
    return np.frombuffer(np.float64(x).tobytes() * 6, np.uint8).reshape(4, 4, 3)


def drift(**arguments):
    if "Drift-v0" not in gym.registry:
        gym.register("Drift-v0", Drift, max_episode_steps=30)
    return gym.make("Drift-v0", **{"render_mode": "rgb_array"} | arguments)
