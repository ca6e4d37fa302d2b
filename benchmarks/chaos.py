"""Eight trainers record while their server is killed, frozen and cut off. Then every row is counted."""

import contextlib
import random
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pyarrow.parquet as pq
from harness import result, scratch, server

TRAINERS = 8

# Each observation is the step's number, so the files alone say which rows are lost or doubled.
TRAINER = """
import select, sys, warnings
import numpy as np
import rollbook

warnings.simplefilter("ignore")
run = rollbook.init("chaos", id=sys.argv[2], url=sys.argv[1])
recorder, steps = run.recorder(), 0
recorder.reset(np.full(64, 0))
while not select.select([sys.stdin], [], [], 0.05)[0]:
    for _ in range(50):
        steps += 1
        recorder.step(0, np.full(64, steps), 1.0, steps % 37 == 0)
        if steps % 37 == 0:
            recorder.reset(np.full(64, steps))
    if steps % 1000 == 0:
        run.save_qtable(np.full((100, 4), steps))
    run.flush(0)
print(steps if run.finish(120) else -1)
"""


class Wire:
    """Forwards one loopback port to the current server's, and can cut what passes through."""

    def __init__(self):
        self.target = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"grpc://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            self._sockets += (near, far)
            threading.Thread(target=self._copy, args=(far, near), daemon=True).start()
            self._copy(near, far)

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def journal_bytes(store):
    size = 0
    for path in store.glob("_journal/*/*.seg"):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def torment(store, wire, dice):
    """One server's life: it ends with `kill -9`, at some time after it has begun to take batches."""
    with server(store, "--flush-seconds", 0.5) as process:
        wire.target = int(process.url.rpartition(":")[2])
        sizes, deadline = [journal_bytes(store)], time.monotonic() + 10
        while sizes[-1] <= min(sizes) and time.monotonic() < deadline:
            time.sleep(0.01)
            sizes.append(journal_bytes(store))
        time.sleep(dice.uniform(0, 0.6))
        fault = dice.choice(["freeze", "cut", None])
        if fault == "freeze":
            process.send_signal(signal.SIGSTOP)
            time.sleep(dice.uniform(0.1, 1.5))
            process.send_signal(signal.SIGCONT)
        elif fault == "cut":
            wire.cut()
        time.sleep(dice.uniform(0, 0.4))
        process.kill()


def measure(quick):
    kills, dice = 4 if quick else 100, random.Random(0)
    with scratch() as store, contextlib.closing(Wire()) as wire, contextlib.ExitStack() as stack:
        trainers = []
        for number in range(TRAINERS):
            command = [sys.executable, "-c", TRAINER, wire.url, f"t{number}"]
            trainers.append(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            )
            stack.callback(trainers[-1].kill)
        for _ in range(kills):
            torment(store, wire, dice)
        with server(store) as process:
            wire.target = int(process.url.rpartition(":")[2])
            counts = [int(trainer.communicate(b"stop")[0]) for trainer in trainers]
        if min(counts) <= 0:
            raise SystemExit(f"a trainer did not finish: {counts}")

        lost = doubled = 0
        for number, count in enumerate(counts):
            parts = [pq.read_table(path, columns=["obs"]) for path in store.glob(f"chaos/steps/t{number}/*/*.parquet")]
            numbers = [chunk.flatten().to_numpy()[::64] for part in parts for chunk in part["obs"].chunks]
            copies = np.bincount(np.concatenate([np.empty(0, int), *numbers]), minlength=count)
            lost += np.count_nonzero(copies[:count] == 0)
            doubled += copies.sum() - np.count_nonzero(copies[:count])
        verify = [sys.executable, "-m", "rollbook_service", "verify", "--url", store]
        verified = subprocess.run(verify, capture_output=True, text=True)
    if lost or doubled or verified.returncode:
        raise SystemExit(f"{lost:,} rows lost, {doubled:,} doubled\n{verified.stdout}{verified.stderr}")
    note = f"{TRAINERS} trainers, {sum(counts):,} steps, {kills} kills; verify is clean"
    return [
        result("chaos, rows lost", lost, at_most=0, note=note),
        result("chaos, rows doubled", doubled, at_most=0, note=note),
    ]
