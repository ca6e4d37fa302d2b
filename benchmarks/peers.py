"""The time that Rollbook, Rerun, EnvLogger and Minari each add to a CartPole step, and their bytes on disk. Then the
time that a logged value takes in Rollbook, TensorBoard's writer and Trackio.

Each peer has a virtual environment of its own under .tools/peers, made on first use. contenders.py and loggers.py have
the loops.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from harness import PAIRS, Unavailable, figure, result, scratch, server, spread

ENVIRONMENTS = Path(__file__).resolve().parents[1] / ".tools" / "peers"
REQUIREMENTS = {
    "rerun": ["rerun-sdk==0.47.0"],
    "envlogger": ["envlogger==1.2", "numpy<2"],  # 1.3 needs a newer glibc than Debian 12 has
    "minari": ["minari[create,hdf5]==0.5.4", "pillow"],  # its HDF5 storage imports Pillow without asking for it
    "tensorboard": ["tensorboard==2.22.0"],
    "trackio": ["trackio==0.47.0"],
}


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    peer: str | None  # None for the environment that runs the benchmark
    # About a second's worth. Opening and closing cost a peer some 10 ms, so more steps would not flatter it.
    steps: int
    is_rival: bool = False  # whether it takes each step as it comes, as Rollbook does


ROLLBOOK = Contender("rollbook", "Rollbook through gRPC", None, 100_000)
CONTENDERS = (
    ROLLBOOK,
    Contender("statistics", "RecordEpisodeStatistics, which keeps no step", None, 50_000),
    Contender("rerun_log", "Rerun", "rerun", 10_000, is_rival=True),
    Contender("rerun_columns", "Rerun, given whole episodes that the loop gathers", "rerun", 10_000),
    Contender("envlogger", "EnvLogger", "envlogger", 10_000, is_rival=True),
    Contender("minari", "Minari", "minari", 3_000, is_rival=True),
)
# Their steps are values, ten to a call.
LOGGERS = (
    Contender("rollbook_values", "Rollbook through gRPC", None, 200_000),
    Contender("tensorboard", "TensorBoard's writer", "tensorboard", 10_000),
    Contender("trackio", "Trackio", "trackio", 100_000),
)


def install(peer):
    """Make the peer's environment, with our own release of Gymnasium. Returns why that failed, or None."""
    folder = ENVIRONMENTS / peer
    requirements = [*REQUIREMENTS[peer], f"gymnasium=={version('gymnasium')}"]
    stamp, wanted = folder / "installed", "\n".join([sys.version, *requirements])
    if stamp.exists() and stamp.read_text() == wanted and (folder / "bin" / "python").exists():
        return None
    print(f"  installing {requirements[0]} into {folder}", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--quiet", "--no-compile"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*pip, *requirements], env=environment, capture_output=True, text=True)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")] or [done.stderr.strip()]
        return f"{requirements[0]} cannot be installed ({errors[-1]})"
    stamp.write_text(wanted)
    return None


def without_network():
    """What to put before a command so that it can reach nothing, where the system offers that."""
    prefix = ["unshare", "--net", "--map-root-user"]
    works = shutil.which("unshare") and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    return prefix if works else []


@contextlib.contextmanager
def worker(peer, url):
    """A process that runs contenders.py. Gives a function that has it time one pair."""
    with scratch() as home, tempfile.TemporaryFile("w+") as log:
        if peer is None:
            command, environment = [sys.executable], os.environ | {"ROLLBOOK_URL": url}
        else:
            # A peer sees none of the user's settings, and so no address of a viewer or a collector.
            prefix, programs = without_network(), ENVIRONMENTS / peer / "bin"
            command, environment = [*prefix, programs / "python"], {"HOME": str(home), "PATH": os.environ["PATH"]}
            if peer == "rerun":
                opt_out = [*command, "-m", "rerun_cli", "analytics", "disable"]
                subprocess.run(opt_out, env=environment, stdout=log, stderr=log, check=True)
        command.append(Path(__file__).with_name("contenders.py"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes) as process:

            def pair(**request):
                print(json.dumps(request), file=process.stdin)
                if answer := process.stdout.readline():
                    return json.loads(answer)
                process.wait()
                log.seek(0)
                raise SystemExit(f"{request['name']} failed: {log.read()[-1000:]}")

            yield pair


def rounds(contenders, quick):
    """Each contender's pairs, for each step. In a round each has a turn, so that all see the same machine."""
    pairs = {contender: [] for contender in contenders}
    with scratch() as store, server(store) as remote, contextlib.ExitStack() as stack:
        workers = {peer: stack.enter_context(worker(peer, remote.url)) for peer in {one.peer for one in contenders}}
        for number in range(2 if quick else PAIRS + 1):
            for contender in contenders[:: -1 if number % 2 else 1]:
                steps, folder = 200 if quick else contender.steps, store / f"{contender.name}-{number}"
                folder.mkdir()
                answer = workers[contender.peer](
                    name=contender.name, steps=steps, folder=str(folder), bare_first=bool(number % 2)
                )
                if number:
                    pairs[contender].append({key: value / steps for key, value in answer.items()})
    return pairs


def measure(quick):
    with ThreadPoolExecutor() as threads:
        failures = dict(zip(REQUIREMENTS, threads.map(install, REQUIREMENTS), strict=True))
    pairs = rounds([one for one in (*CONTENDERS, *LOGGERS) if not failures.get(one.peer)], quick)
    for one in (one for one in LOGGERS if one in pairs):
        costs = [1e6 * pair["recorded"] for pair in pairs.pop(one)]
        yield result(f"a logged value: {one.label}", statistics.median(costs), "µs", note=f"{spread(costs)} rounds")
    added = {one: [1e6 * (pair["recorded"] - pair["bare"]) for pair in own] for one, own in pairs.items()}
    for one, own in pairs.items():
        slowdown = statistics.median(pair["recorded"] / pair["bare"] for pair in own)
        note = f"{spread(added[one])} pairs; recorded over bare {figure(slowdown)}"
        yield result(f"added to a CartPole step: {one.label}", statistics.median(added[one]), "µs", note=note)
    for one, own in pairs.items():
        if size := statistics.median(pair["bytes"] for pair in own):
            yield result(f"a CartPole step on disk, all files: {one.label}", size, "bytes")
    if any(failures.values()):
        raise Unavailable("; ".join(filter(None, failures.values())))

    def compare(name, contenders, **target):
        cheapest = min(contenders, key=lambda one: statistics.median(added[one]))
        # Noise can take all of Rollbook's added time in a round, or more. Such a round is then among the best.
        ratios = [theirs / max(ours, 0.001) for theirs, ours in zip(added[cheapest], added[ROLLBOOK], strict=True)]
        return result(
            name, statistics.median(ratios), "times", note=f"{spread(ratios)} rounds; {cheapest.label}", **target
        )

    rivals = [one for one in CONTENDERS if one.is_rival]
    yield compare("added time, the cheapest peer over Rollbook", rivals, at_least=10, stretch=40)
    yield compare("the same, if the loop may gather episodes itself", [one for one in CONTENDERS if one.peer])
