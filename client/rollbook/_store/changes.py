"""Notes of the runs that have changed lately, so that a catalog need not look at every run to find those.

A note is an empty file, `<project>/_changes/<microseconds>.<random>.<run>`, and only the newest are kept. It is a
hint: one that is lost delays a catalog's news until its next look at all runs.
"""

import contextlib
import re
import secrets
from collections import deque

from rollbook._base.times import now_micros
from rollbook._store.files import Files

KEPT_NOTES = 128
_PRUNE_ONE_IN = 32
_NOTE = re.compile(r"\d{16,18}\.[0-9a-f]+\.[^.]+")


def note_change(files: Files, project: str, run: str) -> None:
    """Call it after the change. `project` and `run` are names of folders."""
    with contextlib.suppress(OSError):
        files.touch(f"{project}/_changes/{now_micros():016}.{secrets.token_hex(4)}.{run}")
        if not secrets.randbelow(_PRUNE_ONE_IN):
            old = [f"{project}/_changes/{note}" for note in notes(files, project)[:-KEPT_NOTES]]
            deque(files.map(files.remove, old), maxlen=0)


def notes(files: Files, project: str) -> list[str]:
    """Oldest first."""
    return list(filter(_NOTE.fullmatch, files.names(f"{project}/_changes")))


def run_of(note: str) -> str:
    return note.rpartition(".")[2]


def micros_of(note: str) -> int:
    return int(note.partition(".")[0])
