"""A plain model of `Book.transitions`, made step by step from `Rollout.arrays`, and a way to compare the two."""

from collections import Counter

import numpy as np


def at(values, index):
    """One entry of each array in some dicts and tuples."""
    if isinstance(values, dict):
        return {key: at(value, index) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(at(value, index) for value in values)
    return None if values is None else values[index]


def plain(value):
    """Hashable, and equal only for equal values. The tests' rewards and discounts are exact in binary."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return tuple(sorted((key, plain(part)) for key, part in value.items()))
    if isinstance(value, (list, tuple)):
        return tuple(map(plain, value))
    return "NaN" if value != value else value


def lives_of(rollouts, agents=None):
    """Each life's transitions, as a list of dicts."""
    for rollout in rollouts:
        for agent in sorted(set(rollout.agents) & set(agents or rollout.agents)):
            arrays = rollout.arrays(agent)
            steps = [step for step in rollout.agent_steps(agent) if step.life is not None]
            numbers = [step.life for step in steps if step.action is not None or arrays["action"] is None]
            for number in sorted(set(numbers[: len(arrays["reward"])])):
                yield [at(arrays, index) for index, own in enumerate(numbers) if own == number]


def modelled(lives, n_step=1, gamma=0.99, length=None):
    """The samples in order: each a tuple of transitions, of which there is one unless it is a sequence."""
    samples = []
    for life in lives:
        transitions = []
        for index, first in enumerate(life):
            steps = life[index : index + n_step]
            last = steps[-1]
            bootstraps = last["next_obs_valid"] and not last["terminated"]
            transition = first | {key: last[key] for key in ("next_obs", "next_obs_valid", "terminated", "truncated")}
            transition["reward"] = sum(gamma**ahead * step["reward"] for ahead, step in enumerate(steps))
            transition["discount"] = gamma ** len(steps) if bootstraps else 0.0
            transitions.append(_comparable(transition))
        size = length or 1
        samples += [tuple(transitions[start : start + size]) for start in range(0, len(life), size)]
    return samples


def given(batches):
    """As `modelled`, from batches."""
    samples = []
    for batch in batches:
        values = {key: value for key, value in batch.items() if key != "mask"}
        for row in range(len(batch["reward"])):
            if "mask" not in batch:
                samples.append((_comparable(at(values, row)),))
                continue
            count = int(batch["mask"][row].sum())
            assert count and batch["mask"][row, :count].all()
            assert _is_blank(at(values, (row, slice(count, None))))
            samples.append(tuple(_comparable(at(values, (row, step))) for step in range(count)))
    return samples


def assert_same_samples(found, expected):
    assert expected
    assert (Counter(found) - Counter(expected), Counter(expected) - Counter(found)) == ({}, {})


def _comparable(transition):
    if not transition["next_obs_valid"]:  # zeros, None or both, by the type of the observation
        assert _is_blank(transition["next_obs"])
        transition = transition | {"next_obs": None}
    return plain(transition)


def _is_blank(values):
    def is_blank(value):
        return all(map(is_blank, value)) if isinstance(value, tuple) else not value

    if isinstance(values, (dict, tuple)):
        return all(map(_is_blank, values.values() if isinstance(values, dict) else values))
    return is_blank(plain(values))
