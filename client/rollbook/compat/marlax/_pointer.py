"""`<log_path>/rollbook.json`, by which every tracer of one folder finds the same run."""

import json
import os
import secrets
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from rollbook._base.errors import RollbookError
from rollbook._log.disk import Disk

_FILE = "rollbook.json"


@dataclass
class Pointer:
    project: str
    run: str
    step: int = 0  # the clock, for a later tracer to go on from
    agents_in: str | None = None  # where the latest export can be read: "store" or "qvals"


def read_pointer(folder: Path) -> Pointer | None:
    try:
        fields = json.loads((folder / _FILE).read_bytes())
        pointer = Pointer(fields["project"], fields["run"], int(fields.get("step", 0)), fields.get("agents_in"))
        if not (isinstance(pointer.project, str) and isinstance(pointer.run, str)):
            raise TypeError
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        remedy = 'write {"project": ..., "run": ...} in it, or remove it to start a new run'
        raise RollbookError(f"{folder / _FILE} is damaged; {remedy}") from None
    return pointer


def write_pointer(folder: Path, pointer: Pointer) -> None:
    Disk().put(folder / _FILE, _text(pointer), shared=True)


def new_pointer() -> Pointer:
    run = os.environ.get("ROLLBOOK_RUN_ID") or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    return Pointer("marlax", run)


def claim_pointer(folder: Path) -> Pointer:
    """The folder's pointer, made now if it has none. Tracers that start together all get the first one's."""
    if (found := read_pointer(folder)) is not None:
        return found
    pointer, draft = new_pointer(), folder / f".{_FILE}.{secrets.token_hex(4)}"
    Disk().put(draft, _text(pointer))
    try:
        os.link(draft, folder / _FILE)
    except FileExistsError:
        return read_pointer(folder) or pointer
    except OSError:  # a file system without links
        write_pointer(folder, pointer)
    finally:
        draft.unlink()
    return pointer


def _text(pointer: Pointer) -> bytes:
    return json.dumps(asdict(pointer), indent=1).encode() + b"\n"
