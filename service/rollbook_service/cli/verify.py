"""`rollbook verify`."""

from typing import Any

import click

from rollbook.v1 import service_pb2
from rollbook_service.cli import maintenance, output
from rollbook_service.cli.options import address_of, json_option, open_book, project_option, url_option


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@url_option
@project_option
@json_option
def command(names: tuple[str, ...], url: str | None, project: str | None, as_json: bool) -> None:
    """Check that runs are whole: every batch there once, parts undamaged, episodes and Q-tables consistent.

    It lists gaps, drops, lost workers, missing rows and damage, and exits with 1 if there are any.
    Without a RUN it checks all.
    """
    book, address = open_book(url, project), address_of(url)

    def check(project: str | None, run: str | None) -> list[dict[str, Any]]:
        return [
            {"project": project, "run": run, "writer": found.writer or None, "kind": found.kind, "detail": found.detail}
            for found in maintenance.verify(address, service_pb2.RunKey(project=project, id=run))
        ]

    findings = [] if names else check(project, None)
    runs = list(map(book.run, dict.fromkeys(names))) or book.runs()
    with output.progress("verifying") as advance:
        for done, run in enumerate(runs):
            advance(done, len(runs), run.name)
            findings += check(run.project, run.id)
    if as_json:
        output.print_json({"runs": len(runs), "problems": findings})
    else:
        for finding in findings:
            where = f"{finding['project']}/{finding['run']}: " if finding["run"] else ""
            output.print_line(f"{where}{finding['kind']}: {finding['detail']}")
        verdict = output.counted(len(findings), "problem") if findings else "all is whole"
        output.print_line(f"Checked {output.counted(len(runs), 'run')}: {verdict}")
    if findings:
        raise click.exceptions.Exit(1)
