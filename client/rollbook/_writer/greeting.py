"""What a run that is being recorded says of itself: one line from `init`, and a table in a notebook."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from rollbook._base import notebook
from rollbook._writer.masking import MASK
from rollbook._writer.session import Session
from rollbook._writer.settings import Settings

# No server's address has a password, but `user:password@host:port` without a scheme is taken for a folder.
_PASSWORD = re.compile(r"(?<=:).*(?=@)")
_greeted: set[tuple[str, str, str]] = set()


def greet(settings: Settings) -> None:
    """Say on standard error where the run goes and how to see it, the first time that this process opens the run."""
    key = settings.project, settings.id, str(settings.address)
    is_quiet = os.environ.get("ROLLBOOK_QUIET", "").strip().lower() not in ("", "0", "false")
    if settings.mode == "disabled" or is_quiet or key in _greeted:
        return
    _greeted.add(key)
    line = f"Rollbook records the run {settings.name or settings.id!r} to {_place(settings)}. {_advice(settings)}"
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None, closed, or unable to encode
        sys.stderr.write(f"{line}\n")  # in one piece, since many ranks may share it
        sys.stderr.flush()


def live_card(session: Session, config: Mapping[Any, Any]) -> str:
    """It asks nothing of the store, which may be out of reach."""
    settings = session.settings
    is_disabled = settings.mode == "disabled"
    facts = {"project": settings.project, "id": settings.id, "group": settings.group, "tags": ", ".join(settings.tags)}
    facts |= {
        "notes": settings.notes,
        "state": "disabled" if is_disabled else "ended" if session.finished else "recording",
        "goes to": None if is_disabled else _place(settings),
        "step": f"{session.clock.value:,}",
        "dropped": ", ".join(f"{reason}: {count:,}" for reason, count in session.problems.counts().items()),
    }
    advice = "" if is_disabled else notebook.remark(_advice(settings))
    return notebook.card(f"Run {settings.name or settings.id}", notebook.facts(facts), notebook.config(config), advice)


def _place(settings: Settings) -> str:
    return f"the spool {settings.spool}" if settings.mode == "offline" else _url(settings)


def _url(settings: Settings) -> str:
    return _PASSWORD.sub(MASK, str(settings.address))


def _advice(settings: Settings) -> str:
    if settings.mode == "offline":
        return f"Send it later with: {shlex.join(['rollbook', 'sync', '--url', _url(settings)])}"
    if settings.address.folder is not None:
        return f"See it in a browser with: {shlex.join(['rollbook', 'serve', '--store', _url(settings)])}"
    run = ["--", settings.id] if settings.id.startswith("-") else [settings.id]
    command = ["rollbook", "show", "--url", _url(settings), "--project", settings.project, *run]
    return f"See it with: {shlex.join(command)}"
