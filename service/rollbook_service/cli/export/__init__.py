"""`rollbook export`: runs in the forms that other programs read. Each format is a module here, with a `plan` in it."""

import os
from importlib import import_module
from pathlib import Path

import click

from rollbook import RollbookError
from rollbook._protocol.tables import TABLES
from rollbook._reading.stored_run import listed
from rollbook_service.cli.export.job import Job, Plan
from rollbook_service.cli.export.selection import Selection
from rollbook_service.cli.options import import_option, open_book, project_option, url_option
from rollbook_service.cli.output import counted, print_line, progress

# Each format, and the options that it takes.
_FORMATS = {
    "minari": ("--where", "--keep-incomplete"),
    "rllib": ("--where", "--keep-incomplete"),
    "parquet": ("--where", "--keep-incomplete", "--table"),
    "csv": ("--where", "--keep-incomplete", "--table"),
    "jsonl": ("--where", "--keep-incomplete"),
    "tensorboard": ("--where", "--keep-incomplete"),
    "marlax": (),
}


@click.command("export")
@click.argument("names", metavar="RUN...", nargs=-1, required=True)
@click.option("--format", "format_name", type=click.Choice(list(_FORMATS)), required=True, help="What to write.")
@click.option("--out", metavar="PATH", type=click.Path(path_type=Path), required=True, help="The file or folder.")
@click.option("--where", metavar="SQL", help="Only the episodes that pass this condition on the table episodes.")
@click.option("--table", type=click.Choice(TABLES), help="For parquet and csv.  [default: steps]")
@click.option("--keep-incomplete", is_flag=True, help="Also write episodes that were interrupted or are still open.")
@click.option("--force", is_flag=True, help="Replace files that exist.")
@import_option
@url_option
@project_option
def command(
    names: tuple[str, ...],
    format_name: str,
    out: Path,
    where: str | None,
    table: str | None,
    keep_incomplete: bool,
    force: bool,
    url: str | None,
    project: str | None,
) -> None:
    """Write runs in a form that other programs read.

    \b
    minari       a folder that is a Minari dataset
    rllib        a folder of transitions, for RLlib's offline algorithms
    parquet, csv one file with one table
    jsonl        one file of strict JSON, with a line for each rollout
    tensorboard  a folder of curves, with a subfolder for each run
    marlax       a folder with logs/*.parquet and qvals/agent_<i>.pkl;
                 of several runs, a subfolder for each

    \b
    The best tenth of the episodes:
      --where "ntile(10) over (order by total_reward desc) = 1"
    """
    given = {"--where": where is not None, "--table": table is not None, "--keep-incomplete": keep_incomplete}
    for option in (option for option, is_given in given.items() if is_given and option not in _FORMATS[format_name]):
        takers = ", ".join(name for name, options in _FORMATS.items() if option in options)
        raise click.UsageError(f"--format {format_name} takes no {option}, which is for {takers}")
    book = open_book(url, project)
    runs = list({(run.project, run.id): run for run in map(book.run, names)}.values())
    selection = Selection(book, runs, where, keep_incomplete)
    plan: Plan = import_module(f"{__name__}.{format_name}").plan(Job(selection, out.expanduser(), table or "steps"))
    _check_free(plan.paths, force)
    try:
        with progress("Exporting") as advance:
            written = plan.write(advance)
    except OSError as error:
        raise RollbookError(f"cannot write to {out} ({error}); make room there, or pass another --out") from None
    print_line(f"Exported {written} of {counted(len(runs), 'run')} to {out}.")
    if selection.left_out:
        print_line(f"Left out {selection.left_out_text()}.")
    if transformed := selection.transformed_streams():
        print_line(f"These streams have a transformed reward, which is not the env's own: {listed(transformed, 3)}.")


def _check_free(paths: list[Path], force: bool) -> None:
    taken = [path for path in paths if os.path.lexists(path)]
    for path in taken:
        if path.is_dir():
            raise RollbookError(f"{path} is a folder, and a file is to go there; pass a file's name as --out")
        if path.exists() and not path.is_file():
            raise RollbookError(f"{path} is a device or a pipe, which an export would replace; pass another --out")
    if taken and not force:
        others = f" and {counted(len(taken) - 1, 'other file')}" if taken[1:] else ""
        raise RollbookError(f"this would replace {taken[0]}{others}, so nothing was written; pass --force to allow it")
