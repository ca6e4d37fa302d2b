"""Describes a writer: who is recording, where, and with what code."""

import contextlib
import getpass
import os
import platform
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from rollbook._base.times import now_micros
from rollbook._log.frames import FrameKind, SegmentReader
from rollbook._log.segments import segments
from rollbook._store.store import log_name
from rollbook._version import __version__
from rollbook._writer.settings import Settings
from rollbook.v1 import runs_pb2, service_pb2

_LIBRARIES = ("numpy", "gymnasium", "pettingzoo", "stable_baselines3", "torch", "jax", "ale_py", "mujoco", "ray")


@dataclass(frozen=True)
class Origin:
    """Where a copy of a run comes from."""

    writer: str  # the id of the writer that `init` made
    unpickled_at_micros: int | None = None  # None in a fork of the original
    had_ended: bool = False  # that writer is known to have ended before this copy was unpickled


def has_ended_in_spool(settings: Settings, writer_id: str) -> bool:
    """Whether the spool shows that a writer of this run has ended. Offline, there is no store to ask."""
    folder = settings.spool / log_name(runs_pb2.Writer(id=writer_id, project=settings.project, run=settings.id))
    with contextlib.suppress(OSError):  # then the store decides, when it gets the copy's batches
        for path in segments(folder)[-1:]:
            with SegmentReader(path) as segment:
                for frame in [frame for frame in segment.frames() if frame.kind == FrameKind.BATCH][-1:]:
                    return bool(service_pb2.RecordRequest.FromString(segment.payload(frame) or b"").batch.status.end)
    return False


def describe_writer(settings: Settings, writer_id: str, origin: Origin | None, first_step: int) -> runs_pb2.Writer:
    """`origin` is given for the writer of a copy."""
    versions = {"python": platform.python_version(), "rollbook": __version__}
    versions |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return runs_pb2.Writer(
        id=writer_id,
        project=settings.project,
        run=settings.id,
        name=settings.name,
        group=settings.group,
        tags=settings.tags,
        notes=settings.notes,
        config=settings.config,
        started_at_micros=now_micros(),
        resume_step=None if origin else settings.resume_step,
        parent=origin.writer if origin else "",
        unpickled_at_micros=origin.unpickled_at_micros if origin else None,
        first_step=first_step,
        user=_printable(os.environ.get("ROLLBOOK_USER") or _login()),
        host=_printable(socket.gethostname()),
        git_commit=_git_commit(),
        versions=versions,
    )


def _printable(text: str) -> str:
    return text.encode(errors="replace")[:200].decode(errors="ignore")


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number that has no name
        return str(os.getuid())


def _git_commit() -> str:
    """The commit checked out around the working directory. It reads git's files: a subprocess would slow `init`."""
    with contextlib.suppress(OSError, ValueError, StopIteration):
        git = next(folder / ".git" for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".git").exists())
        if git.is_file():  # a worktree or a submodule
            git = git.parent / git.read_text().removeprefix("gitdir:").strip()
        head = (git / "HEAD").read_text().strip()
        if head.startswith("ref:"):
            shared = git / (git / "commondir").read_text().strip() if (git / "commondir").exists() else git
            head = _resolve(shared, head.removeprefix("ref:").strip())
        return head if len(bytes.fromhex(head)) in (20, 32) else ""
    return ""


def _resolve(git: Path, ref: str) -> str:
    if (git / ref).is_file():
        return (git / ref).read_text().strip()
    return next(line.split()[0] for line in (git / "packed-refs").read_text().splitlines() if line.endswith(f" {ref}"))
