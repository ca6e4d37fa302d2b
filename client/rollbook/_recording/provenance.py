"""Who is recording, where, and with what code."""

import contextlib
import getpass
import os
import platform
import secrets
import socket
import sys
from pathlib import Path

from rollbook._formats.times import now_micros
from rollbook._recording.settings import Settings
from rollbook._version import __version__
from rollbook.v1 import runs_pb2

_LIBRARIES = ("numpy", "gymnasium", "pettingzoo", "stable_baselines3", "torch", "jax", "ale_py", "mujoco", "ray")


def new_writer_id() -> str:
    return secrets.token_hex(8)


def describe_writer(settings: Settings, writer_id: str, parent: str, first_step: int) -> runs_pb2.Writer:
    """`parent` is the id of the writer that this one is a copy of, if any."""
    versions = {"python": platform.python_version(), "rollbook": __version__}
    versions |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return runs_pb2.Writer(
        id=writer_id,
        project=settings.project,
        run=settings.id,
        name=settings.name,
        group=settings.group,
        config=settings.config,
        started_at_micros=now_micros(),
        resume_step=None if parent else settings.resume_step,
        parent=parent,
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
