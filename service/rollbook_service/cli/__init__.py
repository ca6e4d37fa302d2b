"""The `rollbook` command. Each subcommand is a module here, with a `command` in it, and loads only when it is run."""

import sys
from importlib import import_module

import click

from rollbook import RollbookError, __version__

_COMMANDS = ("serve",)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="rollbook")
def _rollbook() -> None:
    """The flight recorder for reinforcement learning."""


def main() -> None:
    try:
        _rollbook(prog_name="rollbook")
    except RollbookError as error:
        sys.exit(f"rollbook: {error}")
