"""Finds out how much Python a step runs in Rollbook's capture."""

import os
import sys
from collections import Counter
from pathlib import Path

import rollbook

PACKAGE = Path(rollbook.__file__).parent
IS_COMPILED = any(PACKAGE.glob("_capture/*.so")) and not os.environ.get("ROLLBOOK_PURE_PYTHON")
STEPS = 400


def assert_on_the_fast_path(step):
    """`step()` takes one step of a recorded env, and returns whether that was a usual one, which ended no episode.

    Such a step is one call of the buffer, and nothing of it is copied in any other way.
    """
    allowed = {"step", "snapshot", "attach"} | (
        set() if IS_COMPILED else {"add", "action", "extras", "value", "plain", "<dictcomp>", "<lambda>"}
    )
    found, names = Counter(), []

    def note(frame, event, _):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.parent in (PACKAGE / "_capture", PACKAGE / "_columns"):
            names.append(frame.f_code.co_name)

    for _ in range(40):  # in which the layout is learned
        step()
    for count in range(25 * STEPS):  # on a busy machine, most steps look at the backlog
        if count >= STEPS and found.total() > STEPS / 4:
            break
        names.clear()
        sys.setprofile(note)
        try:
            is_usual = step()
        finally:
            sys.setprofile(None)
        # Now and then a step also looks at the backlog, and then calls the buffer again.
        if is_usual and "_make_room" not in names:
            found[frozenset(names) - allowed] += 1
    assert set(found) == {frozenset()}, found
    assert found.total() > STEPS / 4


def stepper(env):
    """For a Gymnasium env or vector env."""
    env.reset(seed=0)
    env.action_space.seed(0)

    def step():
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if not hasattr(env, "num_envs") and (terminated or truncated):
            env.reset()
            return False
        return True

    return step
