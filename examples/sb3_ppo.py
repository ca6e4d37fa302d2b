"""Stable-Baselines3's PPO on CartPole under VecNormalize, with an evaluation env and the algorithm's own scalars."""

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import rollbook
from rollbook.compat.sb3 import Callback

config = {"steps": 4096, "lanes": 4, "n_steps": 256, "seed": 0}

with rollbook.init("cartpole", name="ppo", config=config) as run:
    # Steps hold what the agent saw. Scores are the env's own, from the monitors that make_vec_env adds.
    env = run.wrap(VecNormalize(make_vec_env("CartPole-v1", n_envs=config["lanes"])))
    eval_env = VecNormalize(make_vec_env("CartPole-v1", seed=100), training=False, norm_reward=False)
    eval_env = run.wrap(eval_env, name="eval", phase="eval")

    evaluation = EvalCallback(eval_env, eval_freq=2048 // config["lanes"], n_eval_episodes=3, verbose=0)
    model = PPO("MlpPolicy", env, n_steps=config["n_steps"], seed=config["seed"])
    model.learn(config["steps"], callback=[Callback(run), evaluation])

for episode in rollbook.open().run(run.id).episodes(phase="eval").to_pylist():
    print(f"evaluation at step {episode['step']}: score {episode['raw_reward']}")
