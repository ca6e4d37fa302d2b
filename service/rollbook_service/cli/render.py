"""`rollbook render`."""

import os
from pathlib import Path
from typing import Any

import click

from rollbook import RollbookError
from rollbook._book.episode_videos import render_and_save
from rollbook._reading.replay.spec import MAKE
from rollbook_service.cli import output
from rollbook_service.cli.options import import_option, imported, open_book, project_option, url_option
from rollbook_service.cli.show import find_rollout


@click.command()
@click.argument("run")
@click.option("--episode", type=click.IntRange(0, 2**63 - 1), metavar="N", required=True, help="The one to play again.")
@click.option("--stream", metavar="NAME", help="The episode's stream, by id or name, if several have that number.")
@click.option("--out", metavar="FILE", type=click.Path(path_type=Path), required=True, help="An .mp4 or a .gif.")
@click.option("--save", is_flag=True, help="Also store the MP4 with its episode, where the dashboard shows it.")
@click.option("--make", metavar="MODULE:FUNCTION", help="Returns the env, if the record alone cannot build it.")
@import_option
@click.option("--force", is_flag=True, help="Replace a file that exists.")
@url_option
@project_option
def command(
    run: str,
    episode: int,
    stream: str | None,
    out: Path,
    save: bool,
    make: str | None,
    force: bool,
    url: str | None,
    project: str | None,
) -> None:
    """Play an episode again from its actions, and write its video. RUN is an id or a name."""
    out = out.expanduser()
    if out.suffix.lower() not in ((".mp4",) if save else (".mp4", ".gif")):
        raise click.UsageError("with --save, --out must end in .mp4" if save else "--out must end in .mp4 or .gif")
    if os.path.lexists(out) and not force:
        raise RollbookError(f"this would replace {out}, so nothing was written; pass --force to allow it")
    maker = None if make is None else _function(make)
    try:
        stored = open_book(url, project).run(run)
        rollout = find_rollout(stored, episode, stream, superseded=False)
        with output.progress("rendering"):
            if save:
                render_and_save(url, stored, rollout, out, maker)
            else:
                rollout.render(out, make=maker)
    except (RollbookError, ValueError) as error:  # its remedies are worded for Python
        message = str(error).replace(MAKE, "pass --make MODULE:FUNCTION, which returns the env")
        raise RollbookError(message.replace("registers it first", "registers it with --import")) from error
    saved = ", and saved with the episode" if save else ""
    output.print_line(f"Episode {episode}, of {output.counted(len(rollout), 'step')}, is written to {out}{saved}.")


def _function(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not attribute:
        raise click.UsageError(f"--make takes MODULE:FUNCTION, such as train:make_env, not {name!r}")
    if not callable(found := getattr(imported(module), attribute, None)):
        raise RollbookError(f"the module {module!r} has no function {attribute!r}")
    return found
