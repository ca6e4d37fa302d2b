"""Large values that differ little from one row to the next, such as a game's frames, as their changes alone.

A general compressor would cost the trainer as much as an emulator's step. This costs one comparison of each frame.
"""

from itertools import pairwise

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
    bits = np.packbits(changed, bitorder="little").tobytes()
    return bits, words[0].tobytes() + words[1:][changed].tobytes()


def bits_at(places: list[Array], width: int) -> bytes:
    """The `changed` of rows of `width` words, from the places that change in each but the first."""
    at = np.concatenate(places) + np.repeat(np.arange(len(places)) * width, list(map(len, places)))
    bits = np.zeros((len(places) * width + 7) // 8, np.uint8)
    np.add.at(bits, at >> 3, (1 << (at & 7)).astype(np.uint8))
    return bits.tobytes()


def unpack(changed: bytes, data: bytes, count: int, row_bytes: int) -> tuple[Array, list[tuple[Array, Array]]]:
    """The words of the first of `count` rows and, for each later one, the places that change and their words.

    Raises:
        ValueError: The arguments do not fit each other.
    """
    width = row_bytes // WORD_BYTES
    if row_bytes < LEAST_ROW_BYTES or row_bytes % WORD_BYTES:
        raise ValueError(f"needs values of at least {LEAST_ROW_BYTES:,} bytes, and a multiple of {WORD_BYTES}")
    if len(changed) != (wanted := ((count - 1) * width + 7) // 8):
        raise ValueError(f"has the wrong length: {len(changed):,} bytes where its rows need {max(wanted, 0):,}")
    flags = np.unpackbits(np.frombuffer(changed, np.uint8), count=(count - 1) * width, bitorder="little")
    if len(data) != (wanted := (width + int(np.count_nonzero(flags))) * WORD_BYTES):
        raise ValueError(f"needs {wanted:,} bytes of data, and has {len(data):,}")
    places = np.flatnonzero(flags.view(bool))  # only now: it takes 64 times the room of `changed`
    given = np.frombuffer(data, np.uint64)
    edges, columns, new = np.searchsorted(places, np.arange(count) * width).tolist(), places % width, given[width:]
    return given[:width], [(columns[start:stop], new[start:stop]) for start, stop in pairwise(edges)]
