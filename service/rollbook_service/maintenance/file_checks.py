"""Whether each version of a file that a writer saved has all its bytes."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from rollbook._reading.writers import StoredWriter
from rollbook_service.maintenance.row_checks import stored_rows


def broken_versions(writer: StoredWriter) -> Iterator[str]:
    """Chunks whose writer was killed while it saved them are no fault, since no reader sees their version."""
    pieces = stored_rows(writer, "files", ["file", "name", "step", "size", "sha256"])
    versions = [row for rows in pieces for row in rows.to_pylist()]
    pieces = stored_rows(writer, "file_chunks", ["file", "data"]) if versions else iter(())
    digests, sizes = defaultdict[int, Any](hashlib.sha256), Counter[int]()
    for chunk in (row for rows in pieces for row in rows.to_pylist()):
        digests[chunk["file"]].update(chunk["data"])
        sizes[chunk["file"]] += len(chunk["data"])
    for version in versions:
        size, sha256 = sizes[version["file"]], digests[version["file"]].hexdigest()
        if (size, sha256) != (version["size"], version["sha256"]):
            cause = "fails its checksum" if size == version["size"] else f"has {size:,} of {version['size']:,} bytes"
            yield f"the version of {version['name']!r} at its writer's step {version['step']:,} {cause}"
