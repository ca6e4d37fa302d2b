"""Large values that differ little from one row to the next, such as a game's frames, as their changes alone.

A general compressor would cost the trainer as much as an emulator's step. This costs one comparison of each frame.
"""

import numpy as np

from rollbook._formats.column import Array

WORD_BYTES = 8
LEAST_ROW_BYTES = 4096  # so that unpacking, a row at a time, costs about what copying does


def pack(rows: Array) -> tuple[bytes, bytes] | None:
    """The `changed` and the `data` of a `Column` message, or None if they would not save most of the room."""
    row_bytes = rows.nbytes // len(rows)
    if len(rows) < 2 or row_bytes < LEAST_ROW_BYTES or row_bytes % WORD_BYTES or rows.dtype == bool:
        return None
    words = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint64)
    changed = words[1:] != words[:-1]
    if np.count_nonzero(changed) > changed.size // 4:
        return None
    return bits(changed), words[0].tobytes() + words[1:][changed].tobytes()


def bits(changed: Array) -> bytes:
    return np.packbits(changed, bitorder="little").tobytes()


def unpack(changed: bytes, data: bytes, count: int, row_bytes: int) -> Array:
    """The bytes of all `count` rows.

    Raises:
        ValueError: The arguments do not fit each other. No more than 64 times their size has been allocated.
    """
    width = row_bytes // WORD_BYTES
    if row_bytes < LEAST_ROW_BYTES or row_bytes % WORD_BYTES:
        raise ValueError(f"needs values of at least {LEAST_ROW_BYTES:,} bytes, and a multiple of {WORD_BYTES}")
    if len(changed) != (wanted := ((count - 1) * width + 7) // 8):
        raise ValueError(f"has the wrong length: {len(changed):,} bytes where its rows need {max(wanted, 0):,}")
    flags = np.unpackbits(np.frombuffer(changed, np.uint8), count=(count - 1) * width, bitorder="little")
    places = np.flatnonzero(flags.view(bool))
    if len(data) != (wanted := (width + len(places)) * WORD_BYTES):
        raise ValueError(f"needs {wanted:,} bytes of data, and has {len(data):,}")
    given, words = np.frombuffer(data, np.uint64), np.empty((count, width), np.uint64)
    words[0], new = given[:width], given[width:]
    edges, columns = np.searchsorted(places, np.arange(count) * width).tolist(), places % width
    for row in range(1, count):
        own = slice(edges[row - 1], edges[row])
        words[row] = words[row - 1]
        words[row, columns[own]] = new[own]
    return words.view(np.uint8).ravel()
