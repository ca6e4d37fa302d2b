"""A single-file actor-critic trainer, laid out as CleanRL's scripts are. Three lines, marked below, add Rollbook."""

import argparse
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import rollbook  # added


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exp-name", default="a2c")
    parser.add_argument("--env-id", default="CartPole-v1")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--total-timesteps", type=int, default=2048)
    parser.add_argument("--num-envs", type=int, default=2)
    parser.add_argument("--num-steps", type=int, default=16)
    parser.add_argument("--gamma", type=float, default=0.98)
    return parser.parse_args()


def make_env(env_id):
    return lambda: gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(gym.make(env_id)))


if __name__ == "__main__":
    args = parse_args()
    run_name = f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}"
    run = rollbook.init("cleanrl", group=args.exp_name, config=args, tensorboard=f"runs/{run_name}")  # added
    writer = SummaryWriter(f"runs/{run_name}")
    torch.manual_seed(args.seed)

    envs = gym.vector.AsyncVectorEnv([make_env(args.env_id)] * args.num_envs, autoreset_mode="SameStep")
    envs = run.wrap(envs)  # added
    inputs, actions = envs.single_observation_space.shape[0], int(envs.single_action_space.n)
    network = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, actions + 1))  # the logits, and the value
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)

    global_step = 0
    obs, _ = envs.reset(seed=args.seed)
    while global_step < args.total_timesteps:
        rollout = []
        for _ in range(args.num_steps):
            global_step += args.num_envs
            outputs = network(torch.as_tensor(obs))
            policy = torch.distributions.Categorical(logits=outputs[:, :-1])
            action = policy.sample()
            obs, reward, terminated, truncated, infos = envs.step(action.numpy())
            ended = terminated | truncated
            rollout.append((policy.log_prob(action), outputs[:, -1], torch.as_tensor(reward), torch.as_tensor(ended)))
            for lane in np.flatnonzero(ended):
                episodic_return = infos["final_info"]["episode"]["r"][lane]
                print(f"global_step={global_step}, episodic_return={episodic_return}")
                writer.add_scalar("charts/episodic_return", episodic_return, global_step)

        target, policy_loss, value_loss = network(torch.as_tensor(obs))[:, -1].detach(), 0, 0
        for log_prob, value, reward, ended in reversed(rollout):
            target = reward + args.gamma * target * ~ended
            policy_loss -= (log_prob * (target - value.detach())).mean() / args.num_steps
            value_loss += (target - value).square().mean() / args.num_steps
        optimizer.zero_grad()
        (policy_loss + 0.5 * value_loss).backward()
        optimizer.step()
        writer.add_scalar("losses/policy_loss", policy_loss.item(), global_step)
        writer.add_scalar("losses/value_loss", value_loss.item(), global_step)

    envs.close()
    writer.close()
