"""`rollbook edit`."""

from typing import Any

import click

from rollbook import RollbookError, StoredRun
from rollbook._reading.stored_run import listed
from rollbook_service.cli import output
from rollbook_service.cli.options import (
    address_of,
    admin_token_option,
    as_admin,
    json_option,
    open_book,
    project_option,
    url_option,
)


@click.command()
@click.argument("run")
@click.option("--name", metavar="NAME", help="Its new name.")
@click.option("--group", metavar="NAME", help="Its new group; '' for none.")
@click.option("--tag", "added", metavar="TAG", multiple=True, help="Add this tag. May be repeated.")
@click.option("--untag", "removed", metavar="TAG", multiple=True, help="Remove this tag. May be repeated.")
@click.option("--notes", metavar="TEXT", help="Its new notes; '' for none.")
@admin_token_option
@url_option
@project_option
@json_option
def command(
    run: str,
    name: str | None,
    group: str | None,
    added: tuple[str, ...],
    removed: tuple[str, ...],
    notes: str | None,
    admin_token: str | None,
    url: str | None,
    project: str | None,
    as_json: bool,
) -> None:
    """Change a run's name, group, tags or notes. RUN is an id or a name."""
    changes: dict[str, Any] = {key: value for key, value in (("name", name), ("notes", notes)) if value is not None}
    if group is not None:
        changes["group"] = group or None
    if not (changes or added or removed):
        raise click.UsageError("say what to change, with --name, --group, --tag, --untag or --notes")
    try:
        stored = open_book(url, project, as_admin(address_of(url), admin_token).token).run(run)
        if added or removed:
            changes["tags"] = _tags(stored, added, removed)
        stored.update(**changes)
    except ValueError as error:
        raise RollbookError(str(error)) from None
    facts = {key: getattr(stored, key) for key in ("project", "id", "name", "group", "tags", "notes")}
    if as_json:
        output.print_json(facts | {"tags": list(stored.tags)})
    else:
        output.print_table((), [fact for fact in (facts | {"tags": ", ".join(stored.tags)}).items() if fact[1]])


def _tags(run: StoredRun, added: tuple[str, ...], removed: tuple[str, ...]) -> list[str]:
    if unknown := [tag for tag in removed if tag not in run.tags]:
        has = listed(run.tags) or "none"
        raise RollbookError(f"run {run.name!r} has no tag {listed(unknown)}, so nothing was changed; it has {has}")
    return list(dict.fromkeys([*(tag for tag in run.tags if tag not in removed), *added]))
