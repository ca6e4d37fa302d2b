"""`rollbook replicas`."""

import click

from rollbook import RollbookError
from rollbook._reading.remote import RemoteSource
from rollbook._reading.stored_run import utc
from rollbook.v1 import service_pb2
from rollbook_service.cli import output
from rollbook_service.cli.options import address_of, as_admin, confirm, json_option


@click.command()
@click.option("--url", metavar="URL", help="The replicas' grpc[s]://host:port.  [default: ROLLBOOK_URL]")
@click.option("--abandon", metavar="JOURNAL", help="Give up a journal that is lost for good, with what it held.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before abandoning.")
@json_option
def command(url: str | None, abandon: str | None, yes: bool, as_json: bool) -> None:
    """List a service's replicas, and whether each answers.

    The writers of one that does not answer wait for it. --abandon lets the others adopt them, and needs
    ROLLBOOK_ADMIN_TOKEN.
    """
    address = address_of(url)
    if not address.target:
        raise RollbookError(f"{address} is not a server; pass the replicas' address as --url grpc://host:port")
    if abandon is None:
        _list(RemoteSource(address), as_json)
        return
    if not yes:
        confirm(f"Give up the journal {abandon}, and lose what it has not flushed?", "nothing was abandoned")
    (done,) = RemoteSource(as_admin(address, None)).call("Abandon", service_pb2.AbandonRequest(journal=abandon))
    if as_json:
        output.print_json({"journal": abandon, "address": done.replica.address, "writers": done.writers})
    else:
        writers = output.counted(done.writers, "unfinished writer")
        output.print_line(f"Abandoned the journal {abandon}, which had {writers}. `rollbook verify` shows the loss")


def _list(server: RemoteSource, as_json: bool) -> None:
    found = list(server.call("ListReplicas", service_pb2.ListReplicasRequest()))
    if as_json:
        output.print_json(
            [
                {
                    "journal": one.replica.journal,
                    "address": one.replica.address,
                    "started_at": utc(one.replica.since_micros).isoformat(),
                    "problem": one.problem or None,
                }
                for one in found
            ]
        )
        return
    for one in found:
        state = f"cannot be reached: {one.problem}" if one.problem else "answers"
        output.print_line(f"{one.replica.journal}  {one.replica.address}  {state}")
    if not found:
        output.print_line("This server is no replica: it serves a folder, and has no --advertise")
