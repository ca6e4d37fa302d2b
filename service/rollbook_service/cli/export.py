"""`rollbook export`: runs in the forms that other programs read."""

import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import click

from rollbook import RollbookError
from rollbook._formats.disk import Disk
from rollbook._formats.store import path_name
from rollbook_service.cli.options import open_book, project_option, url_option
from rollbook_service.cli.output import counted, print_line, progress

if TYPE_CHECKING:
    from rollbook import Rollout, StoredRun

_Advance = Callable[[int, int, str], None]


class _Export(Protocol):
    """Planned, and not yet written."""

    @property
    def paths(self) -> list[Path]:
        """Every file that `write` makes, replaces or removes."""

    def write(self, advance: _Advance) -> None:
        """Write each file whole or not at all, in bounded memory."""


class _JsonLines:
    def __init__(self, runs: Sequence["StoredRun"], out: Path) -> None:
        if out.is_dir():
            raise RollbookError(f"{out} is a folder, and jsonl is one file; pass --out {out / 'rollouts.jsonl'}")
        self.paths = [out]
        self._runs = runs

    def write(self, advance: _Advance) -> None:
        from rollbook.analysis import to_jsonl

        disk, out = Disk(), self.paths[0]
        disk.make_folders(out.absolute().parent)
        draft = out.with_name(f".rollbook-{secrets.token_hex(8)}.tmp")
        try:
            with draft.open("x", encoding="utf-8") as file:
                to_jsonl(self._rollouts(advance), file)
            disk.sync_path(draft)
            disk.rename(draft, out)
        finally:
            disk.remove(draft)

    def _rollouts(self, advance: _Advance) -> Iterator["Rollout"]:
        for run in self._runs:
            rollouts = run.rollouts()
            for done, rollout in enumerate(rollouts, start=1):
                yield rollout
                advance(done, len(rollouts), run.name)


def _jsonl(runs: Sequence["StoredRun"], out: Path) -> Sequence[_Export]:
    return [_JsonLines(runs, out)]


def _marlax(runs: Sequence["StoredRun"], out: Path) -> Sequence[_Export]:
    from rollbook.compat.marlax._export import FolderExport

    if len(runs) == 1:
        return [FolderExport(runs[0], out)]
    names = Counter(run.name for run in runs)
    return [FolderExport(run, out / path_name(run.name if names[run.name] == 1 else run.id)) for run in runs]


_FORMATS: dict[str, Callable[[Sequence["StoredRun"], Path], Sequence[_Export]]] = {"jsonl": _jsonl, "marlax": _marlax}


@click.command("export")
@click.argument("names", metavar="RUN...", nargs=-1, required=True)
@click.option("--format", "format_name", type=click.Choice(list(_FORMATS)), required=True, help="What to write.")
@click.option("--out", metavar="PATH", type=click.Path(path_type=Path), required=True, help="The file or folder.")
@click.option("--force", is_flag=True, help="Replace files that exist.")
@url_option
@project_option
def command(
    names: tuple[str, ...], format_name: str, out: Path, force: bool, url: str | None, project: str | None
) -> None:
    """Write runs in a form that other programs read.

    \b
    jsonl   one file of strict JSON, with a line for each rollout
    marlax  a folder with logs/*.parquet and qvals/agent_<i>.pkl;
            of several runs, a subfolder for each
    """
    book = open_book(url, project)
    runs = list({(run.project, run.id): run for run in map(book.run, names)}.values())
    exports = _FORMATS[format_name](runs, out)
    taken = [path for export in exports for path in export.paths if os.path.lexists(path)]
    if taken and not force:
        others = f" and {counted(len(taken) - 1, 'other file')}" if taken[1:] else ""
        raise RollbookError(f"this would replace {taken[0]}{others}, so nothing was written; pass --force to allow it")
    try:
        with progress("Exporting") as advance:
            for export in exports:
                export.write(advance)
    except OSError as error:
        raise RollbookError(f"cannot write to {out} ({error}); make room there, or pass another --out") from None
    files = sum(len(export.paths) for export in exports)
    print_line(f"Exported {counted(len(runs), 'run')} to {out}: {counted(files, 'file')}.")
