"""`rollbook runs`."""

from typing import Any

import click

from rollbook._reading.stored_run import STATES, overview
from rollbook_service.cli import output
from rollbook_service.cli.options import json_option, open_book, project_option, url_option

_LEAST_NEEDED = ("group", "user", "size", "episodes", "last heard", "steps")


@click.command()
@url_option
@project_option
@click.option("--group", metavar="NAME", help="Only this group.")
@click.option("--state", type=click.Choice(STATES), help="Only runs in this state.")
@json_option
def command(url: str | None, project: str | None, group: str | None, state: str | None, as_json: bool) -> None:
    """List runs, in order of start."""
    runs = [overview(run) for run in open_book(url, project).runs(group=group, state=state)]
    if as_json:
        output.print_json(runs)
    elif not runs:
        is_filtered = (project, group, state) != (None, None, None)
        output.print_problem("no run matches these filters" if is_filtered else "the store has no runs yet")
    else:
        rows = [_cells(run) for run in runs]
        header = [name for name in rows[0] if name not in ("group", "dropped") or any(row[name] for row in rows)]
        output.print_table(header, ([row[name] for name in header] for row in rows), optional=_LEAST_NEEDED)


def _cells(run: dict[str, Any]) -> dict[str, Any]:
    return {name: run[name] for name in ("project", "name", "id", "group", "state")} | {
        "steps": output.number_text(run["steps"]),
        "episodes": output.number_text(run["episodes"]),
        "user": run["user"],
        "size": output.size_text(run["size_bytes"]),
        "last heard": output.age_text(run["heard_at"]),
        "dropped": output.drops_text(run["dropped"]),
    }
