"""`rollbook diff`."""

from dataclasses import fields

import click

from rollbook._base.arguments import check_text
from rollbook.analysis._diff.difference import lines_of
from rollbook.analysis._diff.runs import compare_runs, comparer_for
from rollbook_service.cli import output
from rollbook_service.cli.options import json_option, open_book, project_option, url_option

_STATUSES = {"same": 0, "value": 3, "longer": 4, "incomplete": 5}  # 1 and 2 are errors, as for every command


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--atol", type=float, metavar="X", help="Floats agree if they are at most this far apart.")
@click.option("--rtol", type=float, metavar="X", help="The same, as a share of the larger one. The two add up.")
@click.option("--ignore", multiple=True, metavar="PATH", help="A column or a key, as info/fps. May be repeated.")
@click.option("--stream", metavar="NAME", help="Only the streams of this name.")
@url_option
@project_option
@click.option("--url-b", metavar="URL", help="The store of B, if it is not that of A.")
@click.option("--project-b", metavar="NAME", help="The project of B, if it is not that of A.")
@json_option
def command(
    a: str,
    b: str,
    atol: float | None,
    rtol: float | None,
    ignore: tuple[str, ...],
    stream: str | None,
    url: str | None,
    project: str | None,
    url_b: str | None,
    project_b: str | None,
    as_json: bool,
) -> None:
    """Find the first step at which two runs part, and what differs in their set-up. A and B are ids or names.

    It exits with 0 if they are the same, 3 if they part, 4 if one is only longer, and 5 if no difference was found but
    not all could be compared.
    """
    try:
        comparer = comparer_for(atol, rtol, ignore)
        stream = None if stream is None else check_text(stream, "--stream")
        runs = open_book(url, project).run(a), open_book(url_b or url, project_b or project).run(b)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    with output.progress("comparing"):
        found = compare_runs(*runs, comparer, stream)
    if as_json:
        named = [{"project": run.project, "id": run.id, "name": run.name} for run in runs]
        output.print_json({"runs": named} | {field.name: getattr(found, field.name) for field in fields(found)})
    else:
        for letter, run in zip("AB", runs, strict=True):
            output.print_line(f"{letter} is {run.name}" + (f" ({run.id})" if run.id != run.name else ""))
        for number, line in enumerate(lines_of(found)):
            output.print_line(line, bold=not number)
    if status := _STATUSES[found.kind]:
        raise click.exceptions.Exit(status)
