"""A CartPole loop saves a 2 GiB file to a server, and goes on stepping while it is sent."""

import hashlib
import json
import subprocess
import sys

import numpy as np
from harness import result, scratch, server

import rollbook

TRAINER = """
import json, sys, threading, time
import gymnasium
import rollbook
from harness import peak_mib

def play(is_done):
    steps, longest, last, began = 0, 0.0, time.perf_counter(), time.perf_counter()
    while not is_done():
        if any(env.step(steps % 2)[2:4]):
            env.reset()
        steps, longest, last = steps + 1, max(longest, time.perf_counter() - last), time.perf_counter()
    return steps / (last - began), longest, last - began

with rollbook.init("checkpoints", id="r", url=sys.argv[1], strict=True) as run:
    env = run.wrap(gymnasium.make("CartPole-v1"))
    env.reset()
    until = time.monotonic() + float(sys.argv[3])
    before, memory = play(lambda: time.monotonic() > until), peak_mib()
    began = time.perf_counter()
    run.save(sys.argv[2], name="checkpoint")
    call = time.perf_counter() - began
    (waiting := threading.Thread(target=run.flush, args=(None,))).start()
    print(json.dumps([before, call, play(lambda: not waiting.is_alive()), peak_mib() - memory]))
"""


def measure(quick):
    mib, digest, dice = 32 if quick else 2048, hashlib.sha256(), np.random.default_rng(0)
    with scratch() as folder, server(folder / "store") as process:
        with (folder / "checkpoint").open("wb") as file:
            for _ in range(mib // 16):
                digest.update(data := dice.bytes(16 << 20))
                file.write(data)
        command = [sys.executable, "-c", TRAINER, process.url, folder / "checkpoint", "0.2" if quick else "5"]
        before, call, during, memory = json.loads(subprocess.check_output(command, cwd=sys.path[0]))
        saved = rollbook.open(process.url).run("r").file("checkpoint")
        with saved.download(folder / "checkpoint").open("rb") as file:
            found = hashlib.sha256()
            while data := file.read(16 << 20):
                found.update(data)
        if found.digest() != digest.digest():
            raise SystemExit("the file came back changed")
    took = f"{mib:,} MiB were durable after {during[2]:.1f} s"
    yield result("saving a checkpoint, the call", call * 1e3, "ms", at_most=100, note=took)
    yield result("saving a checkpoint, the trainer's added memory", memory, "MiB", at_most=256)
    pauses = f"the longest step took {during[1] * 1e3:.0f} ms, and {before[1] * 1e3:.0f} ms before"
    yield result("a step while a checkpoint is sent, over one before", before[0] / during[0], "times", note=pauses)
