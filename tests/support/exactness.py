"""What it means for a value to come back as it was given, and a loop that gives values."""

import numpy as np


def canonical(value, dtypes=True):
    """A form in which `==` tells dtype, shape, nesting, NaN and the sign of zero apart.

    A 0-d array is its scalar, and bool, int64 and float64 scalars are Python's own. Without `dtypes`, numbers are
    compared by value, and lists as arrays are.
    """
    if isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, (str, bytes)):
        if value.dtype.kind not in "biuf" or value.dtype.itemsize > 8:
            return ("array", value.dtype.str, value.shape, repr(value.tolist()))
        if not dtypes or (not value.shape and value.dtype.name in ("bool", "int64", "float64")):
            return canonical(value.tolist(), dtypes)
        native = np.asarray(value, value.dtype.name)
        data = repr(native.tolist()) if value.dtype.kind == "f" and value.size < 10_000 else native.tobytes()
        return ("array", value.dtype.name, value.shape, data)
    if isinstance(value, dict):
        return {canonical(key): canonical(item, dtypes) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (type(value).__name__, getattr(value, "_fields", None), *(canonical(item, dtypes) for item in value))
    if isinstance(value, (set, frozenset)):
        return (type(value).__name__, frozenset(map(canonical, value)))
    if isinstance(value, (float, complex)):
        return repr(value) if dtypes or not isinstance(value, float) or not value.is_integer() else int(value)
    if type(value) is int and not dtypes:
        return value
    return (type(value).__name__, value)


def assert_same(found, given, dtypes=True):
    assert canonical(found, dtypes) == canonical(given, dtypes)


def play(run, obs=(), action=(), info=(), reward=(), flush_after=(), **options):
    """One episode of a single recorder, with a step for each entry. Its last observation is also its final one."""
    steps = max(map(len, (obs, action, info, reward)))
    obs, action = list(obs) or [0] * steps, list(action) or [0] * steps
    info, reward = list(info) or [None] * steps, list(reward) or [1.0] * steps
    recorder = run.recorder(**options)
    recorder.reset(obs[0])
    for t in range(steps):
        recorder.step(action[t], obs[min(t + 1, steps - 1)], reward[t], t == steps - 1, False, info[t])
        if t in flush_after:
            assert run.flush()
