"""The rows of `files`, as the page is told of them."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from rollbook import StoredRun
from rollbook._reading.stored_run import tables_of
from rollbook_service.dashboard.queries.memory import remembered


def versions_of(run: StoredRun, **filters: str) -> pa.Table:
    """In order of name and step."""
    question = ("files", *filters.items())
    return remembered(run, question, lambda: tables_of(run).read("files", None, filters), lambda rows: rows.nbytes)


def described(row: Mapping[str, Any]) -> dict[str, Any]:
    facts = {name: row[name] for name in ("name", "kind", "step", "size", "sha256", "writer", "stream", "episode")}
    # As text, a number of any size comes back from the page as it left.
    facts |= {"file": str(row["file"]), "saved_at": row["saved_at"].timestamp()}
    details = json.loads(row["details"] or "{}")
    for name in ("fps", "frames", "width", "height") if row["kind"] == "video" else ():
        value = details.get(name)
        facts[name] = value if type(value) in (int, float) and 0 < value < 2**53 else None
    return facts


def image_type(data: bytes) -> str:
    """Only ever one that can hold no script, whatever the bytes are."""
    return "jpeg" if data.startswith(b"\xff\xd8") else "gif" if data.startswith(b"GIF8") else "png"
