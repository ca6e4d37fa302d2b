"""`rollbook demo`."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

import rollbook
from rollbook._book.episode_videos import render_and_save
from rollbook._transport.address import DEFAULT_FOLDER
from rollbook_service.cli import output, taxi
from rollbook_service.cli.options import address_of
from rollbook_service.server import Settings, serving_in_thread

_PROJECT = "taxi"
_SEEDS = (0, 1, 2)
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_POINTS = 16
_QUERY = "select name, phase, avg(total_reward) from episodes join runs using (run) group by all order by all"


@click.command()
@click.option("--url", default=DEFAULT_FOLDER, metavar="DIR", show_default=True, help="The folder to record to.")
def command(url: str) -> None:
    """Train on Taxi, record it over gRPC, and read it back."""
    folder = address_of(url or DEFAULT_FOLDER).folder
    if folder is None:
        raise click.UsageError("the demo starts a server of its own, so --url must be a folder")
    began = time.monotonic()
    with _own_settings(), serving_in_thread(Settings(folder, port=0, http_port=0, exclusive=False)) as server:
        output.print_line(f"Q-learning on {taxi.env_id()}, {len(_SEEDS)} seeds, recorded to {server.url}", bold=True)
        group = _unused_group(folder)
        ids = [_record(server.url, group, seed) for seed in _SEEDS]
    book = rollbook.open(folder, project=_PROJECT)
    runs = [book.run(id) for id in ids]
    output.print_line()
    output.print_line(f"Read back from the Parquet files in {url}, {time.monotonic() - began:.1f} s later", bold=True)
    header = ("run", "train steps", "episodes", "Q-tables", "first 100", "learning curve", "last 100", "greedy")
    output.print_table(header, map(_result, runs), indent="  ", optional=("episodes", "Q-tables"))
    _show_rides(folder, runs[0])
    is_default = url == DEFAULT_FOLDER and not os.environ.get("ROLLBOOK_URL")
    _suggest(runs[0], () if is_default else ("--url", url))
    _suggest_dashboard(url or DEFAULT_FOLDER)


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """A run id in the user's environment would make the three seeds one run, and `init` would name a passing server."""
    saved = {name: os.environ.pop(name) for name in ("ROLLBOOK_RUN_ID", "ROLLBOOK_QUIET") if name in os.environ}
    os.environ["ROLLBOOK_QUIET"] = "1"
    try:
        yield
    finally:
        del os.environ["ROLLBOOK_QUIET"]
        os.environ.update(saved)


def _unused_group(folder: Path) -> str:
    taken = {run.group for run in rollbook.open(folder, project=_PROJECT).runs()}
    names = ["q-learning", *(f"q-learning-{count}" for count in range(2, len(taken) + 2))]
    return next(name for name in names if name not in taken)


def _record(url: str, group: str, seed: int) -> str:
    config, name = taxi.Config(seed), f"{group}-seed{seed}"
    with rollbook.init(_PROJECT, name=name, group=group, config=config, url=url, mode="online") as run:
        with output.progress(f"  seed {seed}") as advance:
            for episodes, score in taxi.train(run, config):
                advance(episodes, config.episodes, f"episode {episodes:,}, score {score:+.1f}")
        if not run.finish():
            raise rollbook.RollbookError("the demo's run could not be stored; check the folder's free space")
    output.print_line(f"  seed {seed}: {run.step:,} training steps, scoring {score:+.1f} at the end")
    return run.id


def _result(run: rollbook.StoredRun) -> tuple[str, ...]:
    training = run.episodes(columns=["total_reward", "length"], phase="train")
    scores = training["total_reward"].to_numpy()
    greedy = run.episodes(columns=["total_reward"], phase="eval")["total_reward"].to_numpy()
    first, last, best = (output.Figure(f"{part.mean():+.1f}") for part in (scores[:100], scores[-100:], greedy))
    counts = (int(training["length"].to_numpy().sum()), len(scores), len(run.qtables()))
    # On a linear scale the first episodes' -500 would flatten all that follows.
    curve = np.arcsinh([part.mean() / 5 for part in np.array_split(scores, _CURVE_POINTS)])
    heights = np.rint(np.interp(curve, (curve.min(), curve.max()), (0, len(_BARS) - 1))).astype(int)
    return (run.name, *map(output.number_text, counts), first, "".join(_BARS[h] for h in heights), last, best)


def _show_rides(folder: Path, run: rollbook.StoredRun) -> None:
    """Nothing was drawn during training. Each ride is played again from its actions."""
    columns = ["stream", "episode", "total_reward"]
    rides = sorted(run.episodes(columns=columns, phase="train").to_pylist(), key=lambda ride: ride["total_reward"])
    for label, ride in (("best", rides[-1]), ("worst", rides[0])):
        rollout = run.rollout(ride["episode"], ride["stream"])
        output.print_line()
        output.print_line(
            f"The {label} ride of {run.name}, played again: episode {rollout.episode:,}, "
            f"{output.counted(len(rollout), 'step')}, {ride['total_reward']:+.0f}",
            bold=True,
        )
        for line in taxi.ride_as_text(rollout):
            click.echo(f"  {line}")
        if find_spec("av") and find_spec("pygame"):
            _save_video(folder, run, rollout)


def _save_video(folder: Path, run: rollbook.StoredRun, rollout: rollbook.Rollout) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            render_and_save(str(folder), run, rollout, Path(scratch, "ride.mp4"))
        except rollbook.RollbookError as error:
            output.print_problem(str(error))
        else:
            output.print_line("  Its video is saved with the episode, and is in the dashboard's Media tab.")


def _suggest(run: rollbook.StoredRun, where: tuple[str, ...]) -> None:
    output.print_line()
    output.print_line("Next", bold=True)
    for arguments in (
        ("runs",),
        ("show", run.name),
        ("show", run.name, "--stream", "eval", "--episode", "0"),
        ("sql", _QUERY),
    ):
        output.print_line("  " + output.command_text(*arguments, *where))


def _suggest_dashboard(folder: str) -> None:
    output.print_line()
    address = f"http://{Settings.host}:{Settings.http_port}/#/curves?project={_PROJECT}"
    output.print_line(f"Open the dashboard on these runs, at {address}", bold=True)
    output.print_line("  " + output.command_text("serve", "--store", folder))
