"""What attaching two floats and a vector adds to a CartPole step, over what recording that step adds.

Both are small beside the noise of CartPole's own time, so the env only repeats steps that CartPole took. Each value is
different at each step, as a policy's are, and the time runs from `init` until all is Parquet.
"""

import numpy as np
from growth import EPISODES, Repeating
from harness import CLOSE_PAIRS, alternate, check_rows, ratio, scratch, seconds, server

import rollbook


def play(env, outputs, attach=None):
    env.reset()
    for step, (value, log_prob, q) in enumerate(outputs):
        if attach is not None:
            attach(value=value, log_prob=log_prob, q=q)
        _, _, terminated, truncated, _ = env.step(step & 1)
        if terminated or truncated:
            env.reset()


def measure(quick):
    steps = 2_000 if quick else 200_000
    env, drawn = Repeating(10 if quick else EPISODES * 10), np.random.default_rng(0).normal(size=(steps, 4))
    drawn = drawn.astype(np.float32)
    outputs = list(zip(drawn[:, 0].tolist(), drawn[:, 1].tolist(), drawn[:, 2:].copy(), strict=True))
    with scratch() as store, server(store) as remote:

        def recorded(attaches):
            def record():
                with rollbook.init("bench", url=remote.url, strict=True) as run:
                    wrapped = run.wrap(env)
                    play(wrapped, outputs, rollbook.recorder_of(wrapped).attach if attaches else None)
                ids.append(run.id)

            ids = []
            taken = seconds(record)
            check_rows(store, ids[0], steps)
            last = rollbook.open(store).run(ids[0]).steps(columns=["extras"])["extras"][-1].as_py()
            if attaches and last["value"] != outputs[-1][0]:
                raise SystemExit(f"run {ids[0]} ends with the extras {last}")
            return taken

        rounds = alternate(
            lambda: recorded(True), lambda: (recorded(False), seconds(lambda: play(env, outputs))), quick, CLOSE_PAIRS
        )
    added = [((attached - plain) / steps, (plain - bare) / steps) for attached, (plain, bare) in rounds]
    yield ratio("CartPole, what attaching adds over what recording adds", added, at_most=1)
