"""A recorder writes its usual observation into a row. Any other must come back as exactly."""

import pickle

import numpy as np
import pytest

import rollbook
from support.taps import stored

PAIR = np.array([1, 2], np.uint8)
CASES = {
    "bytes": [b"ab", b"", b"abc"],
    "bytes as long as the array": [PAIR, PAIR, b"ab", None, 3, PAIR],
    "another dtype of that size": [PAIR, PAIR, PAIR.astype(np.int8), PAIR.astype(bool), PAIR],
    "another shape of that size": [PAIR, PAIR, PAIR.reshape(2, 1), PAIR.reshape(1, 2), PAIR],
    "big-endian": [PAIR.astype(order) for order in (">f4", ">f4", "<f4", ">f4")],
    "empty": [np.zeros((3, 0), np.float32)] * 3,
    "no dimensions": [np.array(value, np.float32) for value in (1.5, 2.5, 3.5)],
    "any memory layout": [np.arange(6).reshape(2, 3).T, np.arange(12).reshape(3, 4)[::-1, ::2]] * 2,
}


def described(value):
    return (value.dtype.name, value.shape, value.tolist()) if isinstance(value, (np.ndarray, np.generic)) else value


@pytest.mark.parametrize("case", CASES)
def test_observations_come_back_as_given_from_a_recorder_and_from_its_pickle(store, case):
    given = CASES[case]
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(given[0])
        for obs in [*given[1:], given[0]]:
            recorder.step(0, obs, 1.0, False)
        twin_run, twin = pickle.loads(pickle.dumps((run, recorder)))
        for obs in [*given[1:], given[0]]:
            twin.step(0, obs, 1.0, False)
        assert twin_run.finish()
    read = [list(map(described, rollout.values("obs"))) for rollout in stored(store).rollouts()]
    assert read == [list(map(described, given))] * 2
