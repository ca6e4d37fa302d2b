"""`rollbook plot`: a figure of runs, and the table behind it."""

import csv
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
from click.core import ParameterSource

from rollbook import Book, RollbookError, StoredRun, analysis
from rollbook._measures.envs import Envs, streams_of
from rollbook._measures.threads import for_each_sound
from rollbook._reading.stored_run import listed
from rollbook.analysis._bootstrap import STATS
from rollbook.analysis._curves import AXES
from rollbook.analysis._groups import Member, group_labels, grouped
from rollbook.analysis._plot import check_figure_path
from rollbook_service.cli import output
from rollbook_service.cli.cells import csv_cell, plain_rows
from rollbook_service.cli.options import json_option, open_book, project_option, url_option

_MOST_THRESHOLDS = 100_000
_OF_SCORES = ("metric", "phase", "by", "task", "normalize")
# What each kind takes, under the names of its function's arguments.
_OPTIONS = {
    "curves": (*_OF_SCORES, "x", "bins", "stat", "ci", "seed"),
    "compare": (*_OF_SCORES, "last", "ci", "seed"),
    "profile": (*_OF_SCORES, "last", "ci", "seed", "thresholds"),
    "improvement": (*_OF_SCORES, "last", "ci", "seed"),
    "matrix": (*_OF_SCORES, "last"),
    "teams": ("phase", "every"),
    "lives": ("phase", "category", "position", "value"),
}
_OVER_SEEDS: dict[str, Callable[..., pa.Table]] = {
    "curves": analysis.curves,
    "compare": analysis.compare,
    "profile": analysis.performance_profile,
    "improvement": analysis.probability_of_improvement,
    "matrix": lambda runs, **given: analysis.score_matrix(runs, **given).table,
}


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("--out", metavar="PATH", type=click.Path(dir_okay=False, path_type=Path), help="A .png, .svg or .pdf.")
@click.option("--kind", type=click.Choice(list(_OPTIONS)), default="curves", help="What to draw.  [default: curves]")
@click.option(
    "--metric", metavar="NAME", help="score, length, a logged name, info:KEY or team:win_rate.  [default: score]"
)
@click.option("--phase", metavar="NAME", help="Whose episodes count.  [default: train; for lives, all]")
@click.option(
    "--by", metavar="KEY", multiple=True, help="group, name, run or a config key; may repeat.  [default: group]"
)
@click.option("--x", type=click.Choice(AXES), help="curves: the clock, or seconds of training.  [default: step]")
@click.option("--bins", type=int, help="Points along the x axis.  [default: 100]")
@click.option("--stat", type=click.Choice(STATS), help="Over seeds.  [default: iqm]")
@click.option("--ci", type=float, help="The intervals' confidence.  [default: 0.95]")
@click.option("--seed", type=int, help="Of the bootstrap.  [default: 0]")
@click.option(
    "--task", metavar="KEY", multiple=True, help="The config key that tells a suite's tasks apart, or env_id."
)
@click.option(
    "--normalize",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Each task's scores that count as 0 and 1: JSON, or CSV with the columns task, zero and one.",
)
@click.option("--last", type=float, help="The share of a run's clock that gives its final score.  [default: 0.1]")
@click.option(
    "--thresholds",
    type=(float, float, click.IntRange(1, _MOST_THRESHOLDS)),
    metavar="FROM TO COUNT",
    help="profile: evenly spaced scores.  [default: every final score]",
)
@click.option("--every", type=int, help="teams: episodes a window.  [default: a fiftieth; outside train, a stream]")
@click.option("--category", metavar="KEY", help="lives: the key or path that says what an agent is on.")
@click.option("--position", metavar="KEY", help="lives: the one that says where it is.")
@click.option("--value", metavar="KEY", multiple=True, help="lives: one to average; may repeat.")
@click.option("--column", "columns", metavar="NAME", multiple=True, help="teams, lives: a panel; may repeat.")
@click.option("--title", help="Above the figure.")
@click.option("--xlabel", help="Instead of the x axis's own name.")
@click.option("--ylabel", help="Instead of the y axis's own name.")
@click.option("--size", type=(float, float), metavar="WIDTH HEIGHT", help="In inches.")
@url_option
@project_option
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(
    names: tuple[str, ...],
    out: Path | None,
    kind: str,
    columns: tuple[str, ...],
    url: str | None,
    project: str | None,
    as_json: bool,
    as_csv: bool,
    **options: Any,
) -> None:
    """Draw a figure for a paper, or print the table behind it.

    A RUN is an id, a name or a group; without any, all runs are drawn.

    \b
    curves       a line for each group, with a bootstrap band over its seeds
    compare      each group's final IQM, mean and median, with intervals
    profile      the share of each group's runs that end above each score
    improvement  how likely a run of one group is to beat a run of another
    matrix       every run's final score, by task
    teams        one run's reward and win rate by team
    lives        one run's lifetimes, rewards and exploration by team
    """
    if as_json and as_csv:
        raise click.UsageError("--json and --csv cannot go together; choose one")
    if out is None and not (as_json or as_csv):
        raise click.UsageError("pass --out with a file such as figure.pdf, or --json or --csv for the table alone")
    looks = {name: options.pop(name) for name in ("title", "xlabel", "ylabel", "size")}
    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in options.items() if source(name) is not ParameterSource.DEFAULT}
    for name in (name for name in given if name not in _OPTIONS[kind]):
        kinds = " or ".join(other for other, taken in _OPTIONS.items() if name in taken)
        raise click.UsageError(f"--{name} does nothing for {kind}; leave it out, or pass --kind {kinds}")
    given |= {name: given[name][0] for name in ("by", "task", "value") if len(given.get(name, ())) == 1}
    if isinstance(given.get("value"), tuple):
        given["value"] = list(given["value"])
    if "normalize" in given and "task" not in given:
        raise click.UsageError("--normalize has scores by task; pass --task too, with env_id or a config key")
    if "thresholds" in given:
        if not np.isfinite(given["thresholds"][1] - given["thresholds"][0]):
            raise click.UsageError("--thresholds takes two finite scores and a count, such as 0 2 41")
        given["thresholds"] = np.linspace(*given["thresholds"])
    if out is not None:
        check_figure_path(out)
    runs = _chosen(open_book(url, project), names)
    try:
        with output.progress(f"reading {output.counted(len(runs), 'run')}"):
            table = _table(kind, runs, given)
    except ValueError as error:
        raise RollbookError(str(error)) from None
    if out is not None:
        analysis.plot(table, out, columns=columns or None, **looks)
    if as_json:
        output.print_json(table.to_pylist())
    elif as_csv:
        csv.writer(sys.stdout).writerows(map(_cell, row) for row in (table.column_names, *plain_rows(table)))
    else:
        output.print_line(f"Drew {output.counted(len(runs), 'run')} in {out}.")


def _chosen(book: Book, names: Sequence[str]) -> list[StoredRun]:
    runs, chosen = book.runs(), []
    if not runs:
        raise RollbookError("there are no runs to draw; check --url and --project, or try `rollbook demo`")
    for name in names:
        by_id = [run for run in runs if run.id == name]
        # If nothing answers to the name, the book's error lists what would.
        chosen += by_id or [run for run in runs if name in (run.name, run.group)] or [book.run(name)]
    return list(dict.fromkeys(chosen or runs))


def _table(kind: str, runs: list[StoredRun], given: dict[str, Any]) -> pa.Table:
    if kind in _OVER_SEEDS:
        _refuse_mixed_projects(runs, given.get("by", "group"), given.get("task"))
        return _OVER_SEEDS[kind](runs, **given)
    if len(runs) > 1:
        over_seeds = ", or draw --metric team:win_rate over seeds" if kind == "teams" else ""
        ids = listed([run.id for run in runs])
        raise RollbookError(f"--kind {kind} draws one run; name one of {ids}{over_seeds}")
    if kind == "lives":
        return analysis.lives(runs[0], **given)
    phase = given.get("phase", "train")
    return analysis.team_report(
        runs[0], every=given["every"] if "every" in given else _window(runs[0], phase), phase=phase
    )


def _window(run: StoredRun, phase: str) -> int | None:
    """Episodes in a window of a team report: a fiftieth of training, and elsewhere each test run whole."""
    if phase != "train":
        return None
    episodes = run.scan("episodes", columns=["stream", "episode"], phase="train").read_all()
    return max(1, int(episodes.group_by(["stream", "episode"]).aggregate([]).num_rows) // 50)


def _refuse_mixed_projects(runs: list[StoredRun], by: Any, task: Any) -> None:
    """Two projects may each have a group "ppo". Nothing in a figure would show that they were taken for seeds."""
    if len({run.project for run in runs}) == 1:
        return
    streams = for_each_sound(runs, streams_of)
    runs, members = list(streams), [Member(run, Envs.of_logs(own).default) for run, own in streams.items()]
    tasks = group_labels(members, task, "task")
    for label, places in grouped(group_labels(members, by)).items():
        if len({(runs[at].project, tasks[at]) for at in places}) > len({tasks[at] for at in places}):
            projects = listed(sorted({runs[at].project for at in places}))
            raise RollbookError(f"{label!r} has runs in the projects {projects}; pass --project, or add --by project")


def _cell(value: Any) -> str:
    return output.printable(csv_cell(value)) if sys.stdout.isatty() else csv_cell(value)
