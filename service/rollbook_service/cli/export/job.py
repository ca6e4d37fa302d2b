"""What a format is given, what it answers with, and how its files come to be in place."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollbook import StoredRun
from rollbook._log.disk import Disk
from rollbook._store.store import path_name
from rollbook_service.cli.export.selection import Advance, Selection


@dataclass(frozen=True)
class Job:
    selection: Selection
    out: Path
    table: str

    def run_folders(self) -> dict[StoredRun, Path]:
        """A subfolder for each run, under its name, or its id where several share the name."""
        runs = self.selection.runs
        uses = Counter(label for run in runs for label in {run.name, run.id})
        return {run: self.out / path_name(run.name if uses[run.name] == 1 else run.id) for run in runs}


@dataclass(frozen=True)
class Plan:
    """An export of which nothing is written yet."""

    paths: list[Path]  # every file that `write` makes, replaces or removes
    write: Callable[[Advance], str]  # writes each file whole or not at all, and says how much, as in "3 episodes"


@contextlib.contextmanager
def drafts(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yields where to write each of `paths`. They take their places when the block ends, and none does if it raises."""
    disk, targets = Disk(), [path.absolute() for path in paths]
    common = Path(os.path.commonpath([target.parent for target in targets]))
    # In a folder that exists, so that a failure leaves no new one; and near enough to be on the same file system.
    existing = next(folder for folder in (common, *common.parents) if os.path.lexists(folder))
    with tempfile.TemporaryDirectory(prefix=".rollbook-", suffix=".tmp", dir=existing) as folder:
        written = [Path(folder, target.relative_to(common)) for target in targets]
        for draft in written:
            draft.parent.mkdir(parents=True, exist_ok=True)
        yield written
        for draft, target in zip(written, targets, strict=True):
            disk.sync_path(draft)
            disk.make_folders(target.parent)
        for draft, target in zip(written, targets, strict=True):
            disk.rename(draft, target)
