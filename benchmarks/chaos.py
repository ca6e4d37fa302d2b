"""Eight trainers record while their server is killed, frozen and cut off. Then every row and file is checked."""

import collections
import contextlib
import glob
import itertools
import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
from harness import result, scratch, server

TRAINERS = 8
SEGMENTS = "_journal/*/*.seg"
# A kill at a random time seldom lands within a write, so most wait for one, by the file that shows it.
MOMENTS = {
    "at a journal write": SEGMENTS,
    "within a part": "chaos/steps/*/*/.*.tmp",
    "between the parts and their record": "chaos/_writers/*/.*.tmp",
    "at random": None,
}

# Each observation is the step's number, so the files alone say which rows are lost or doubled.
TRAINER = """
import select, sys, warnings
import numpy as np
import rollbook

warnings.simplefilter("ignore")
run = rollbook.init("chaos", id=sys.argv[2], url=sys.argv[1])
recorder, steps = run.recorder(), 0
recorder.reset(np.full(64, 0))
print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0.25)[0]:
    for _ in range(100):
        steps += 1
        recorder.step(0, np.full(64, steps), 1.0, steps % 37 == 0)
        if steps % 37 == 0:
            recorder.reset(np.full(64, steps))
    if steps % 1000 == 0:
        run.save_qtable(np.full((100, 4), steps))
    if steps % int(sys.argv[3]) == 0:
        run.save(np.random.default_rng(steps).bytes(9 << 20), name="checkpoint")
    run.flush(0)
print(steps if run.finish(900) else -1)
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


def sizes(store, pattern, since):
    """The sizes of the files that match and that were written after a time."""
    found = {}
    # Before Python 3.12, `Path.glob` raises if a folder vanishes under it.
    for path in map(Path, glob.glob(f"{glob.escape(str(store))}/{pattern}")):
        with contextlib.suppress(FileNotFoundError):
            if (status := path.stat()).st_mtime > since:
                found[path] = status.st_size
    return found


def serve(store, pipe):
    from rollbook_service import cli

    os.dup2(pipe.fileno(), 1)
    cli.run(["serve", "--store", str(store), "--port", "0", "--http-port", "0", "--flush-seconds", "0.5"])


@contextlib.contextmanager
def doomed_server(store, wire):
    """It is forked from a process that has done the imports, which would otherwise take most of the time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rollbook_service.cli.serve", "rollbook_service.server"])
    reading, writing = context.Pipe(duplex=False)
    process = context.Process(target=serve, args=(store, writing))
    process.start()
    try:
        writing.close()
        if not (found := re.search(rb"grpc://\S+:(\d+)", os.read(reading.fileno(), 4096))):
            raise SystemExit("the server did not start")
        wire.target = int(found[1])
        yield psutil.Process(process.pid)
    finally:
        process.kill()
        process.join()
        reading.close()


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    while process.status() != psutil.STATUS_STOPPED:
        time.sleep(0.0002)


def catch(process, store, pattern, since):
    """Freeze the server just as it writes a file that matches. False if it wrote none in time."""
    before, deadline = sizes(store, pattern, since), time.monotonic() + 20
    while time.monotonic() < deadline:
        if written := dict(sizes(store, pattern, since).items() - before.items()):
            freeze(process)
            if any(path.exists() for path in written):
                return True
            process.send_signal(signal.SIGCONT)
        time.sleep(0.0005)
    return False


def torment(store, wire, dice, moment):
    """One server's life, which ends with `kill -9` at that moment. Returns the moment at which it did end."""
    began = time.time()
    with doomed_server(store, wire) as process:
        if not catch(process, store, SEGMENTS, began):
            raise SystemExit("the server took no batch")
        fault = dice.choice(["freeze", "cut", None])
        if fault == "freeze":
            time.sleep(dice.uniform(0.1, 1.0))
        process.send_signal(signal.SIGCONT)
        time.sleep(dice.uniform(0, 0.6))
        if fault == "cut":
            wire.cut()
            time.sleep(dice.uniform(0, 0.3))
        return moment if MOMENTS[moment] and catch(process, store, MOMENTS[moment], began) else "at random"


def checkpoint(store, number):
    chunks = pq.read_table(store / "chaos/file_chunks/t0", filters=[("file", "=", number)]).sort_by("offset")
    return b"".join(chunks["data"].to_pylist())


def measure(quick):
    return chaos(4 if quick else int(os.environ.get("CHAOS_KILLS", 100)))


def chaos(kills):
    dice, every = random.Random(0), 500 if kills < 10 else 4000
    with scratch() as store, contextlib.closing(Wire()) as wire, contextlib.ExitStack() as stack:
        trainers = []
        for number in range(TRAINERS):
            command = [sys.executable, "-c", TRAINER, wire.url, f"t{number}", str(every if not number else 10**9)]
            trainers.append(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            )
            stack.callback(trainers[-1].kill)
        for trainer in trainers:
            trainer.stdout.readline()
        moments = itertools.islice(itertools.cycle(MOMENTS), kills)
        hits = collections.Counter(torment(store, wire, dice, moment) for moment in moments)
        if missed := set(MOMENTS) - set(hits):
            raise SystemExit(f"no server was killed {min(missed)}")
        with server(store) as process:
            wire.target = int(process.url.rpartition(":")[2])
            for trainer in trainers:
                trainer.stdin.close()
            counts = [int(trainer.stdout.read() or -1) for trainer in trainers]
        if min(counts) <= 0:
            raise SystemExit(f"a trainer did not finish: {counts}")

        lost = doubled = 0
        for number, count in enumerate(counts):
            parts = [pq.read_table(path, columns=["obs"]) for path in store.glob(f"chaos/steps/t{number}/*/*.parquet")]
            numbers = [chunk.flatten().to_numpy()[::64] for part in parts for chunk in part["obs"].chunks]
            copies = np.bincount(np.concatenate([np.empty(0, int), *numbers]), minlength=count)
            lost += np.count_nonzero(copies[:count] == 0)
            doubled += copies.sum() - np.count_nonzero(copies[:count])
        pieces = pq.read_table(store / "chaos/files/t0").to_pylist()
        saved = {row["step"]: row["file"] for row in pieces}
        steps = range(every, counts[0] + 1, every)
        wrong = abs(len(pieces) - len(steps)) + sum(
            checkpoint(store, saved.get(step, -1)) != np.random.default_rng(step).bytes(9 << 20) for step in steps
        )
        verify = [sys.executable, "-m", "rollbook_service", "verify", "--url", store]
        verified = subprocess.run(verify, capture_output=True, text=True)
    if lost or doubled or wrong or verified.returncode:
        raise SystemExit(
            f"{lost:,} rows lost, {doubled:,} doubled, {wrong} files wrong\n{verified.stdout}{verified.stderr}"
        )
    note = f"{TRAINERS} trainers, {sum(counts):,} steps, {kills} kills; verify is clean"
    when = "kills: " + ", ".join(f"{count} {moment}" for moment, count in hits.items())
    return [
        result("chaos, rows lost", lost, at_most=0, note=note),
        result("chaos, rows doubled", doubled, at_most=0, note=when),
        result("chaos, checkpoints changed", wrong, at_most=0, note=f"of {len(steps)}, each of 9 MiB"),
    ]
