"""`rollbook delete`."""

import datetime
import re
from typing import Any

import click

from rollbook._reading.stored_run import listed, overview
from rollbook._transport.address import Address
from rollbook.v1 import service_pb2
from rollbook_service.cli import maintenance, output
from rollbook_service.cli.options import (
    address_of,
    admin_token_option,
    as_admin,
    confirm,
    json_option,
    open_book,
    project_option,
    url_option,
)
from rollbook_service.maintenance.deletion import DELETABLE

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _age(context: click.Context, parameter: click.Parameter, text: str | None) -> datetime.timedelta | None:
    if text is None:
        return None
    if (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text.strip())) is None:
        raise click.BadParameter(f"{text!r} is no age; write a number and s, m, h, d or w, as in 30d")
    return datetime.timedelta(**{_UNITS[match[2]]: float(match[1])})


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("--table", type=click.Choice(list(DELETABLE)), help="Only this table; steps take their finals along.")
@click.option("--older-than", metavar="AGE", callback=_age, help="Only runs last heard longer ago, as in 30d or 12h.")
@click.option("--dry-run", is_flag=True, help="Only list what would go.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@admin_token_option
@url_option
@project_option
@json_option
def command(
    names: tuple[str, ...],
    table: str | None,
    older_than: datetime.timedelta | None,
    dry_run: bool,
    yes: bool,
    admin_token: str | None,
    url: str | None,
    project: str | None,
    as_json: bool,
) -> None:
    """Delete runs, or one table of them, for good. A late sync does not bring a deleted run back."""
    if not names and older_than is None:
        raise click.UsageError("name the runs to delete, or pass --older-than")
    address = as_admin(address_of(url), admin_token)
    book = open_book(url, project, address.token)
    runs = list(
        {(run.project, run.id): overview(run) for run in (map(book.run, names) if names else book.runs())}.values()
    )
    if older_than is not None:
        now = datetime.datetime.now(datetime.timezone.utc)
        if damaged := [run["id"] for run in runs if run["state"] == "damaged"]:
            output.print_problem(
                f"damaged runs stay, as their age is unknown and they may be running: {listed(damaged)}; "
                "to delete one, name it without --older-than"
            )
        # A bucket hears of a live run only at its flushes.
        runs = [
            run for run in runs if now - run["heard_at"] > older_than and run["state"] not in ("running", "damaged")
        ]
    found = _delete(address, runs, table, dry_run=True)
    doomed = [run for run in found if not table or run["files"]]
    spared = [run for run in found if table and not run["files"] and run["skipped"]]
    what = f"the {table} of " * bool(table) + output.counted(len(doomed), "run")
    if not as_json and doomed:
        _print(doomed)
    if doomed and not dry_run:
        if not yes:
            confirm(f"Delete {what} for good?", "nothing was deleted")
        doomed = _delete(address, doomed, table, dry_run=False)
    if as_json:
        output.print_json({"dry_run": dry_run, "table": table, "runs": doomed + spared})
    elif not doomed:
        output.print_line("Nothing to delete")
    else:
        size = output.size_text(sum(run["size_bytes"] for run in doomed))
        output.print_line(f"{'Would delete' if dry_run else 'Deleted'} {what}: {size}")
    if skipped := sum(run["skipped"] for run in doomed + spared):
        writers = output.counted(skipped, "writer")
        output.print_problem(
            f"the {table} of {writers} stay, as they may be recording; try later, or through their server"
        )


def _delete(address: Address, runs: list[dict[str, Any]], table: str | None, dry_run: bool) -> list[dict[str, Any]]:
    done = []
    with output.progress("looking" if dry_run else "deleting") as advance:
        for number, run in enumerate(runs):
            advance(number, len(runs), run["name"])
            key = service_pb2.RunKey(project=run["project"], id=run["id"])
            gone = maintenance.delete(address, service_pb2.DeleteRequest(run=key, table=table, dry_run=dry_run))
            known = {name: run[name] for name in ("project", "name", "id", "state", "user", "heard_at")}
            done.append(known | {"files": gone.files, "size_bytes": gone.size_bytes, "skipped": gone.writers_skipped})
    return done


def _print(runs: list[dict[str, Any]]) -> None:
    header = ["project", "name", "id", "state", "user"]
    output.print_table(
        [*header, "last heard", "size"],
        (
            [*map(run.get, header), output.age_text(run["heard_at"]), output.size_text(run["size_bytes"])]
            for run in runs
        ),
    )
