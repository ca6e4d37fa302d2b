"""The arguments of `init`, checked, with their environment variables and defaults."""

import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollbook._base import limits
from rollbook._base.arguments import check_choice, check_count, check_flag, check_text
from rollbook._base.labels import check_notes, check_tags
from rollbook._columns import codec
from rollbook._transport.address import Address, parse_address
from rollbook._transport.outbox import SPOOL_BYTES
from rollbook._transport.spool import spool_root
from rollbook._writer.configs import Changes, read_config

MODES = ("online", "offline", "disabled")


@dataclass(frozen=True)
class Settings:
    project: str
    id: str
    name: str | None
    group: str | None
    config: str  # tagged JSON, or empty if this process gives none
    config_changes: Changes
    resume_step: int | None
    address: Address
    mode: str
    strict: bool
    hooks: bool
    spool: Path
    spool_bytes: int
    tags: tuple[str, ...] = ()
    notes: str = ""


def check_settings(
    project: Any,
    name: Any,
    id: Any,
    group: Any,
    config: Any,
    resume_step: Any,
    url: Any,
    token: Any,
    mode: Any,
    strict: Any,
    hooks: Any = True,
    tags: Any = None,
    notes: Any = None,
) -> Settings:
    """Raises `TypeError` or `ValueError`, with the remedy, for any wrong argument."""
    if id is None:
        id = os.environ.get("ROLLBOOK_RUN_ID") or None
    if resume_step is not None and id is None:
        raise ValueError("resume_step needs the run that it resumes; pass its id=, or set ROLLBOOK_RUN_ID")
    mode_name = "ROLLBOOK_MODE" if mode is None else "mode"
    mode = os.environ.get("ROLLBOOK_MODE", "").strip().lower() or "online" if mode is None else mode
    entries, config_changes = read_config(config)
    return Settings(
        project=check_text(project, "project"),
        # `secrets` leaves the global generators alone, so recording cannot change a seeded experiment.
        id=f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}" if id is None else check_text(id, "id"),
        name=None if name is None else check_text(name, "name"),
        group=None if group is None else check_text(group, "group"),
        config=_config_json(entries),
        config_changes=config_changes,
        resume_step=None if resume_step is None else check_count(resume_step, "resume_step"),
        address=parse_address(url, token),
        mode=check_choice(mode, mode_name, MODES),
        strict=check_flag(strict, "strict"),
        hooks=check_flag(hooks, "hooks"),
        spool=spool_root(),
        spool_bytes=_spool_bytes(),
        tags=() if tags is None else check_tags(tags),
        notes="" if notes is None else check_notes(notes),
    )


def check_logdir(value: Any) -> Path:
    """The folder that `tensorboard` names, which need not exist yet."""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"tensorboard must be the folder of the event files, not {value!r}; pass a path")
    if not (text := os.fsdecode(value)) or "://" in text or os.path.isfile(text):
        raise ValueError(f"tensorboard must be a folder on this machine, not {text!r}; pass the writer's log folder")
    return Path(text).resolve()


def _config_json(entries: dict[Any, Any]) -> str:
    text = codec.dumps(entries) if entries else ""
    if len(text.encode()) > limits.CONFIG_BYTES:
        raise ValueError(
            f"config has {len(text.encode()):,} bytes as JSON; the limit is 1 MiB, so leave large data out"
        )
    return text


def _spool_bytes() -> int:
    text = os.environ.get("ROLLBOOK_SPOOL_BYTES", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"ROLLBOOK_SPOOL_BYTES must be a whole number of bytes, not {text!r}")
    return int(text) if text else SPOOL_BYTES
