"""`rollbook import`."""

import os
from collections import Counter
from pathlib import Path

import click

from rollbook import RollbookError
from rollbook._base.extras import require_extra
from rollbook._reading.stored_run import listed
from rollbook_service.cli import output


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--format", type=click.Choice(["tensorboard"]), required=True, help="What DIR holds.")
@click.option(
    "--url", metavar="URL", help="A folder or grpc[s]://host:port.  [default: ROLLBOOK_URL, else ./rollbook-data]"
)
@click.option("--project", metavar="NAME", default="default", show_default=True, help="The project of the runs.")
@click.option("--group", metavar="NAME", help="Make the runs seeds of this experiment.")
@click.option("--score", metavar="TAG", help="The tag whose values are each run's score.")
def command(folder: Path, format: str, url: str | None, project: str, group: str | None, score: str | None) -> None:
    """Import the scalars, histograms, images and text of TensorBoard's event files.

    Each folder of event files in DIR becomes a run. Importing again adds only what is new.
    """
    require_extra(f"--format {format}", "tensorboard", "tensorboard")
    from rollbook.compat._tensorboard_import import import_runs
    from rollbook.compat._tensorboard_runs import find_runs

    with output.progress("reading"):
        found = find_runs(folder.resolve())
    if not found:
        names = sorted(os.listdir(folder))
        raise RollbookError(
            f"{folder} has no event files, in it or below; it {f'holds {listed(names, 20)}' if names else 'is empty'}. "
            "Pass a folder with files named events.out.tfevents.*"
        )
    for fault in (fault for run in found for fault in run.faults):
        output.print_problem(fault)
    left_out = output.drops_text(sum((run.left_out for run in found), Counter[str]()))
    if not (runs := [run for run in found if run.metrics or run.media]):
        raise RollbookError(f"the event files in {folder} have no values to import; they hold {left_out or 'nothing'}")
    for run, added, replaced, tag in import_runs(runs, url, project, group, score):
        tags = {*run.metrics, *(one.name for one in run.media)}
        facts = [output.counted(added, "new value"), output.counted(len(tags), "tag")]
        facts += [f"score {tag}"] * bool(tag) + [f"{replaced:,} replaced by a restart"] * bool(replaced)
        output.print_line(f"{run.name}: {', '.join(facts)}")
    if left_out:
        output.print_problem(f"these kinds of summary are not imported, and stay in the event files: {left_out}")
    if empty := [run.name for run in found if not (run.metrics or run.media)]:
        output.print_problem(f"these folders have no values, and are left out: {listed(empty)}")
    if score is not None and (unscored := [run.name for run in runs if score not in run.metrics]):
        output.print_problem(f"these runs have no tag {score!r}, and so no score: {listed(unscored)}")
