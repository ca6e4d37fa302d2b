"""A policy gradient on gymnax's CartPole in one jitted scan, with three vmapped seeds as three runs."""

from contextlib import ExitStack

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.wrappers import LogWrapper

import rollbook

SEEDS = [0, 1, 2]
BLOCKS, UPDATES, STEPS, LANES = 6, 10, 64, 16  # a block has UPDATES updates, of STEPS steps in each lane
TIME_LIMIT, REWARD_SCALE, GAMMA, RATE = 200, 0.1, 0.97, 1.0

env, env_params = gymnax.make("CartPole-v1")
env, env_params = LogWrapper(env), env_params.replace(max_steps_in_episode=TIME_LIMIT)


def log_probs(weights, obs):
    return jax.nn.log_softmax((obs * jnp.array([0.5, 1, 10, 1])) @ weights)  # the pole's angle is small


def reset(key):
    return jax.vmap(env.reset, (0, None))(jax.random.split(key, LANES), env_params)


def play(weights, obs, state, key, steps):
    """Returns the last observation and state, and the steps under the names that `extend` has for them."""

    def step(carry, key):
        obs, state = carry
        keys = jax.random.split(key, 1 + LANES)
        action = jax.random.categorical(keys[0], log_probs(weights, obs))
        stepped = jax.vmap(env.step, (0, 0, 0, None))(keys[1:], state, action, env_params)
        next_obs, state, reward, terminated, truncated, info = stepped
        return (next_obs, state), {
            "obs": obs,
            "action": action,
            "reward": REWARD_SCALE * reward,  # LogWrapper lies beneath this, so its infos have the true score
            "terminated": terminated,
            "truncated": truncated,
            "final_obs": info.pop("final_observation"),
            "info": info,
        }

    return jax.lax.scan(step, (obs, state), jax.random.split(key, steps))


def loss_of(weights, steps):
    def discounted(later, step):
        now = step["reward"] + GAMMA * later * ~(step["terminated"] | step["truncated"])
        return now, now

    _, returns = jax.lax.scan(discounted, jnp.zeros(LANES), steps, reverse=True)
    every = log_probs(weights, steps["obs"])
    taken = jnp.take_along_axis(every, steps["action"][..., None], -1)[..., 0]
    loss = -(taken * (returns - returns.mean(axis=1, keepdims=True))).mean()
    return loss, {"loss": loss, "entropy": -(jnp.exp(every) * every).sum(-1).mean()}


@jax.vmap
def start(seed):
    key, reset_key = jax.random.split(jax.random.key(seed))
    obs, state = reset(reset_key)
    return {"weights": jnp.zeros((4, 2)), "obs": obs, "state": state, "key": key, "step": jnp.int32(0)}


@jax.jit
@jax.vmap
def train(learner):
    """Returns the learner after one block, that block, and for each update its losses and its count of steps."""

    def update(learner, _):
        key, play_key = jax.random.split(learner["key"])
        (obs, state), steps = play(learner["weights"], learner["obs"], learner["state"], play_key, STEPS)
        gradient, losses = jax.grad(loss_of, has_aux=True)(learner["weights"], steps)
        weights, step = learner["weights"] - RATE * gradient, learner["step"] + STEPS * LANES
        return {"weights": weights, "obs": obs, "state": state, "key": key, "step": step}, (steps, losses, step)

    learner, (steps, losses, counts) = jax.lax.scan(update, learner, length=UPDATES)
    block = jax.tree.map(lambda leaf: leaf.reshape(UPDATES * STEPS, *leaf.shape[2:]), steps)
    return learner, block | {"last_obs": learner["obs"]}, losses, counts


@jax.jit
@jax.vmap
def evaluate(learner):
    """A block in which each lane ends at least one episode."""
    reset_key, play_key = jax.random.split(jax.random.key(1000))
    (obs, _), block = play(learner["weights"], *reset(reset_key), play_key, TIME_LIMIT)
    return block | {"last_obs": obs}


def by_seed(outputs):
    """Fetches the outputs from the device once, and gives each seed's part."""
    fetched = jax.device_get(outputs)
    return [jax.tree.map(lambda leaf, index=index: leaf[index], fetched) for index in range(len(SEEDS))]


def main():
    with ExitStack() as stack:
        configs = [{"seed": seed, "gamma": GAMMA, "rate": RATE} for seed in SEEDS]
        runs = [stack.enter_context(rollbook.init("gymnax", group="gradient", config=config)) for config in configs]
        recorders = [run.vector_recorder(LANES, autoreset="same_step") for run in runs]
        learners = start(jnp.array(SEEDS))
        for _ in range(BLOCKS):
            learners, *outputs = train(learners)
            parts, scores = by_seed((*outputs, evaluate(learners))), []
            for run, recorder, (block, losses, counts, test_block) in zip(runs, recorders, parts, strict=True):
                recorder.extend(**block)
                run.log(losses, step=counts)
                test = run.vector_recorder(LANES, autoreset="same_step", name="test", phase="eval", episodes_per_lane=1)
                test.extend(**test_block)
                scores.append(test.summary().reward)
                test.close()
            print(f"step {runs[0].step}: test scores {np.round(scores)}")


if __name__ == "__main__":
    main()
