"""The `rollbook` command. Each subcommand is a module here, with a `command` in it, and loads only when it is run."""

import difflib
import io
import os
import signal
import sys
import threading
import warnings
from importlib import import_module

import click

from rollbook import RollbookError, __version__
from rollbook_service.cli.heap import keep_arrow_on_the_heap
from rollbook_service.cli.output import print_problem

_COMMANDS = (
    "demo",
    "serve",
    "runs",
    "show",
    "render",
    "edit",
    "diff",
    "sql",
    "plot",
    "import",
    "export",
    "sync",
    "verify",
    "delete",
    "token",
    "replicas",
)
_MODULES = {"import": "import_runs"}  # where a command's name cannot be that of its module


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            command: click.Command = import_module(f"{__name__}.{_MODULES.get(cmd_name, cmd_name)}").command
            command.name = cmd_name
            return command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        near = difflib.get_close_matches(cmd_name, _COMMANDS, 1) or _COMMANDS
        raise click.UsageError(f"there is no command {cmd_name!r}; try {', '.join(near)}", ctx)


@click.group(cls=_Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="rollbook")
@click.pass_context
def _rollbook(context: click.Context) -> None:
    """The flight recorder for reinforcement learning. Start with `rollbook demo`."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main() -> None:
    # gRPC would print a line for each failed handshake, which the commands report once and in plainer words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a display, and no command opens a window
    if sys.argv[1:2] == ["serve"]:  # here, since its module loads pyarrow
        keep_arrow_on_the_heap()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a name must not fail on a terminal that cannot show it
    warnings.showwarning = lambda message, *where, **more: print_problem(str(message))
    sys.unraisablehook = _repeat_a_lost_interrupt
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # it has been reported, and Python would report it again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _repeat_a_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a finaliser, such as the one that ends a gRPC call."""
    if unraisable.exc_type is KeyboardInterrupt:
        timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)


def run(arguments: list[str]) -> int:
    """Run one command, and return its exit status. Any error becomes one line on standard error."""
    try:
        with _rollbook.make_context("rollbook", list(arguments)) as context:
            _rollbook.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except (KeyboardInterrupt, click.Abort):
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else " ".join(["rollbook", *set(arguments[:1]) & set(_COMMANDS)])
        print_problem(f"{' '.join(error.format_message().split()).rstrip('.')}; see `{path} --help`")
        return error.exit_code
    except (RollbookError, click.ClickException) as error:
        print_problem(str(error))
        return 1
    except OSError as error:
        print_problem(f"{error}; check the path, its permissions and the free space")
        return 1
    except Exception as error:
        if os.environ.get("ROLLBOOK_DEBUG"):
            raise
        print_problem(f"unexpected {type(error).__name__}: {error}; set ROLLBOOK_DEBUG=1 for a traceback to report")
        return 1
    return 0
