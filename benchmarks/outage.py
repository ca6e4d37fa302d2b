"""What a minute without the server costs a trainer: its speed, and its memory above a bare loop's."""

import contextlib
import json
import statistics
import subprocess
import sys

from harness import check_rows, result, scratch, server

# It takes a number of seconds on each line, and answers with the times of that many seconds of recorded and of bare
# stretches, which alternate so that both see the same machine. A second run adds 20 MB of images a second.
TRAINER = """
import json, resource, sys, time, warnings
import gymnasium as gym
import numpy as np

def stretch(env):
    began = time.perf_counter()
    for step in range(10_000):
        _, _, terminated, truncated, _ = env.step(step % 3 % 2)
        if terminated or truncated:
            env.reset()
    return time.perf_counter() - began

warnings.simplefilter("ignore")
url, load = sys.argv[1:]
bare, env, run, steps = gym.make("CartPole-v1"), gym.make("CartPole-v1"), None, 0
frame = np.zeros((84, 84, 4), np.uint8)
if url:
    import rollbook
    run = rollbook.init("bench", id=load, url=url)
    env, frames = run.wrap(env), run.recorder()
bare.reset(seed=0), env.reset(seed=0)
for line in sys.stdin:
    times, began = [], time.monotonic()
    while time.monotonic() - began < float(line):
        if load == "cartpole":
            times.append((stretch(env), stretch(bare)))
            steps += 10_000
        else:
            time.sleep(0.01)
            for _ in range(7 if run else 0):
                frames.step(0, frame, 0.0, False)
                steps += 1
    if sys.platform == "linux":  # whose ru_maxrss starts at the size of the parent process
        peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 2**10
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({"times": times, "peak_mib": peak, "steps": steps}), flush=True)
sys.exit(run is not None and not run.finish(120))
"""


class Trainer(subprocess.Popen):
    def __init__(self, url, load):
        command = [sys.executable, "-c", TRAINER, url, load]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def train(self, seconds):
        print(seconds, file=self.stdin)
        return self.report()

    def report(self):
        return json.loads(self.stdout.readline())


def outage(loads, seconds):
    """Each load's reports: with the server up, then down, and of a bare loop. All loads share the one outage."""
    bare = {}
    for load in loads:
        with Trainer("", load) as trainer:
            bare[load] = trainer.train(min(seconds / 4, 1))
    with scratch() as store, contextlib.ExitStack() as stack:
        with server(store) as first:
            trainers = {load: stack.enter_context(Trainer(first.url, load)) for load in loads}
            up = {load: trainers[load].train(seconds * share) for load, share in loads.items()}
            first.kill()
        for trainer in trainers.values():
            print(seconds, file=trainer.stdin)
        down = {load: trainer.report() for load, trainer in trainers.items()}
        with server(store, "--port", first.url.rpartition(":")[2]):
            for trainer in trainers.values():
                trainer.communicate()
        for load in loads:
            check_rows(store, load, down[load]["steps"])
    return {load: (up[load], down[load], bare[load]) for load in loads}


def measure(quick):
    seconds = 2 if quick else 60
    # With each load, the share of that time for which it first trains alone, with the server up.
    reports = outage({"cartpole": 1 / 4, "images": 1 / 20}, seconds)
    (up, down, bare), (_, images, bare_images) = reports["cartpole"], reports["images"]

    def cost(report):
        return statistics.fmean(pair[0] for pair in report["times"]) / statistics.fmean(
            pair[1] for pair in report["times"]
        )

    note = f"recorded over bare: {cost(down):.2f} down for {seconds} s, {cost(up):.2f} up"
    return [
        result("CartPole's time, server down over server up", cost(down) / cost(up), "times", at_most=1.1, note=note),
        result("server down, memory above bare, CartPole", down["peak_mib"] - bare["peak_mib"], "MiB", at_most=128),
        result(
            "server down, memory above bare, 20 MB/s of images",
            images["peak_mib"] - bare_images["peak_mib"],
            "MiB",
            at_most=128,
        ),
    ]
