"""`rollbook token`."""

from typing import Any

import click

from rollbook._base.arguments import is_unicode
from rollbook._reading.remote import RemoteSource
from rollbook._reading.stored_run import utc
from rollbook._store.store import Store
from rollbook._transport.address import Address
from rollbook.v1 import service_pb2
from rollbook.v1.tokens_pb2 import Token
from rollbook_service.access import named_tokens
from rollbook_service.access.callers import ROLES, role_name
from rollbook_service.cli import output
from rollbook_service.cli.options import address_of, admin_token_option, as_admin, json_option, open_book, url_option


@click.group()
def command() -> None:
    """Give people tokens of their own. Through a server, this needs ROLLBOOK_ADMIN_TOKEN."""


@command.command()
@click.argument("name")
@click.option("--role", type=click.Choice(list(ROLES)), required=True, help="Each may do what those before it may.")
@click.option("--project", "projects", metavar="NAME", multiple=True, help="Only for this project. Repeat it for more.")
@admin_token_option
@url_option
@json_option
def create(
    name: str, role: str, projects: tuple[str, ...], admin_token: str | None, url: str | None, as_json: bool
) -> None:
    """Make a token, and print it. NAME becomes the user of the runs that it records."""
    if not all(map(is_unicode, (name, *projects))):
        raise click.UsageError("names must be valid Unicode")
    address, token = as_admin(address_of(url), admin_token), Token(name=name, role=ROLES[role], projects=projects)
    if address.store is not None:
        secret = named_tokens.create(_store(address), token)
    else:
        (response,) = RemoteSource(address).call("CreateToken", service_pb2.CreateTokenRequest(token=token))
        secret = response.secret
    if as_json:
        output.print_json({"name": name, "role": role, "projects": sorted(set(projects)), "token": secret})
    else:
        click.echo(secret)
        click.echo("Use it as ROLLBOOK_TOKEN. It cannot be shown again, since only its hash is stored.", err=True)


@command.command(name="list")
@admin_token_option
@url_option
@json_option
def list_tokens(admin_token: str | None, url: str | None, as_json: bool) -> None:
    """List the tokens that are valid."""
    address = as_admin(address_of(url), admin_token)
    if address.store is not None:
        tokens = list(named_tokens.valid(_store(address)))
    else:
        tokens = [one.token for one in RemoteSource(address).call("ListTokens", service_pb2.ListTokensRequest())]
    rows: list[dict[str, Any]] = [
        {
            "name": one.name,
            "role": role_name(one.role),
            "projects": one.projects[:],
            "created_at": utc(one.created_at_micros),
        }
        for one in tokens
    ]
    if as_json:
        output.print_json(rows)
    elif not rows:
        output.print_problem("there are no named tokens; make one with `rollbook token create`")
    else:
        cells = (
            [
                row["name"],
                row["role"],
                ", ".join(map(repr, row["projects"])) or "all",
                output.age_text(row["created_at"]),
            ]
            for row in rows
        )
        output.print_table(["name", "role", "projects", "created"], cells)


@command.command()
@click.argument("name")
@admin_token_option
@url_option
def revoke(name: str, admin_token: str | None, url: str | None) -> None:
    """End a token, within seconds on every replica. Its runs stay its user's."""
    if not is_unicode(name):
        raise click.UsageError("names must be valid Unicode")
    address = as_admin(address_of(url), admin_token)
    if address.store is not None:
        named_tokens.revoke(_store(address), name)
    else:
        list(RemoteSource(address).call("RevokeToken", service_pb2.RevokeTokenRequest(name=name)))
    output.print_line(f"Revoked the token {name!r}")


def _store(address: Address) -> Store:
    """It must be one already, or a mistyped folder would get a token that no server knows."""
    assert address.store is not None
    open_book(str(address))
    return Store(address.store)
