"""Whether each version of a file that a writer saved has all its bytes."""

import hashlib
from collections.abc import Iterator
from itertools import groupby

from rollbook._reading.writers import StoredWriter
from rollbook_service.maintenance.row_checks import stored_rows


def broken_versions(writer: StoredWriter) -> Iterator[str]:
    """Chunks whose writer was killed while it saved them are no fault, since no reader sees their version."""
    pieces = stored_rows(writer, "files", ["file", "name", "step", "size", "sha256"])
    versions = [row for rows in pieces for row in rows.to_pylist()]
    pieces = stored_rows(writer, "file_chunks", ["file", "data"]) if versions else iter(())
    found = {}
    for number, chunks in groupby((row for rows in pieces for row in rows.to_pylist()), lambda row: row["file"]):
        digest, size = hashlib.sha256(), 0
        for chunk in chunks:
            digest.update(chunk["data"])
            size += len(chunk["data"])
        found[number] = size, digest.hexdigest()
    for version in versions:
        size, sha256 = found.get(version["file"], (0, hashlib.sha256().hexdigest()))
        if (size, sha256) != (version["size"], version["sha256"]):
            cause = "fails its checksum" if size == version["size"] else f"has {size:,} of {version['size']:,} bytes"
            yield f"the version of {version['name']!r} at its writer's step {version['step']:,} {cause}"
