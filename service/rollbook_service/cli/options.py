"""The options that several commands share, and the store that they name."""

import os
import sys
from dataclasses import replace
from importlib import import_module
from types import ModuleType

import click

import rollbook
from rollbook._transport.address import Address, parse_address

url_option = click.option(
    "--url",
    metavar="URL",
    help="A folder, grpc[s]://host:port or s3://bucket/prefix.  [default: ROLLBOOK_URL, else ./rollbook-data]",
)
project_option = click.option("--project", metavar="NAME", help="Only this project.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print strict JSON.")
admin_token_option = click.option(
    "--admin-token", metavar="TOKEN", help="For a server.  [default: ROLLBOOK_ADMIN_TOKEN]"
)
superseded_option = click.option("--superseded", is_flag=True, help="Include what a resumed run has replaced.")


def imported(module: str) -> ModuleType:
    """A module that the user has named. As with `python -m`, it may lie in the working directory."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        return import_module(module)
    except Exception as error:  # a module may raise anything
        raise rollbook.RollbookError(f"{module!r} cannot be imported ({error!r})") from error


import_option = click.option(
    "--import",
    "modules",
    metavar="MODULE",
    multiple=True,
    expose_value=False,
    callback=lambda context, option, modules: list(map(imported, modules)),
    help="Import what registers the env, such as ale_py. May be repeated.",
)


def address_of(url: str | None) -> Address:
    """Where `--url` points. The token is ROLLBOOK_TOKEN: an argument would show in the list of processes."""
    try:
        return parse_address(url, buckets=True)
    except ValueError as error:
        raise rollbook.RollbookError(str(error)) from None


def open_book(url: str | None, project: str | None = None, token: str | None = None) -> "rollbook.Book":
    """The store that `--url` and `--project` name."""
    try:
        return rollbook.open(url, project=project, token=token)
    except ValueError as error:
        raise rollbook.RollbookError(str(error)) from None


def as_admin(address: Address, token: str | None) -> Address:
    token = token or os.environ.get("ROLLBOOK_ADMIN_TOKEN")
    try:
        return replace(address, token=parse_address(str(address), token, buckets=True).token)
    except ValueError as error:
        raise rollbook.RollbookError(str(error)) from None


def confirm(question: str, otherwise: str) -> None:
    click.echo(f"{question} [y/N] ", nl=False, err=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise rollbook.RollbookError(f"{otherwise}; answer y, or pass --yes")
