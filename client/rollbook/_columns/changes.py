"""Large values that differ little from one row to the next, such as a game's frames, as their changes alone.

A general compressor would cost the trainer as much as an emulator's step. This costs one comparison of each frame.
"""

from itertools import pairwise

import numpy as np

from rollbook._columns.column import Array, Buffer

WORD, PLACE = np.dtype(np.uint64), np.dtype(np.intp)  # a place is the number of a word in its row
WORD_BYTES = 8
LEAST_ROW_BYTES = 4096  # so that unpacking, a row at a time, costs about what copying does


def pack(rows: Array) -> tuple[Buffer, Buffer] | None:
    """The `changed` and the `data` of a `Column` message, or None if they would not save most of the room."""
    row_bytes = rows.nbytes // len(rows)
    if len(rows) < 2 or row_bytes < LEAST_ROW_BYTES or row_bytes % WORD_BYTES or rows.dtype == bool:
        return None
    words = np.ascontiguousarray(rows).reshape(len(rows), -1).view(WORD)
    changed = words[1:] != words[:-1]
    if np.count_nonzero(changed) > changed.size // 4:
        return None
    bits = np.packbits(changed, bitorder="little")
    return bits.data, words[0].tobytes() + words[1:][changed].tobytes()


def bits_at(places: list[bytes], width: int) -> Buffer:
    """The `changed` of rows of `width` words, from the places that change in each but the first."""
    counts = np.fromiter(map(len, places), np.int64, len(places)) // PLACE.itemsize
    at = np.frombuffer(b"".join(places), PLACE) + np.repeat(np.arange(len(places)) * width, counts)
    bits = np.zeros((len(places) * width + 7) // 8, np.uint8)
    np.add.at(bits, at >> 3, (1 << (at & 7)).astype(np.uint8))
    return bits.data


def stands_for(changed: Buffer) -> int:
    """The bytes of the rows that `changed` describes, which are all but the first, rounded up to 64."""
    return len(changed) * 8 * WORD_BYTES


def unpack(changed: bytes, data: bytes, count: int, row_bytes: int) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """The words of the first of `count` rows and, for each later one, the places that change and their words.

    Raises:
        ValueError: The arguments do not fit each other.
    """
    width = row_bytes // WORD_BYTES
    if row_bytes < LEAST_ROW_BYTES or row_bytes % WORD_BYTES:
        raise ValueError(f"needs values of at least {LEAST_ROW_BYTES:,} bytes, and a multiple of {WORD_BYTES}")
    if len(changed) != (wanted := ((count - 1) * width + 7) // 8):
        raise ValueError(f"has the wrong length: {len(changed):,} bytes where its rows need {max(wanted, 0):,}")
    bits = np.frombuffer(changed, np.uint8)
    in_use = np.flatnonzero(bits != 0)  # most bytes are not, and need no unpacking
    flags = np.unpackbits(bits[in_use], bitorder="little").view(bool)
    if changed[-1]:  # then it is the last in use
        flags[len(flags) - (8 * len(changed) - (count - 1) * width) :] = False  # the bits that only fill it
    if len(data) != (wanted := (width + int(np.count_nonzero(flags))) * WORD_BYTES):
        raise ValueError(f"needs {wanted:,} bytes of data, and has {len(data):,}")
    found = np.flatnonzero(flags)  # only now: it may take 64 times the room of `changed`
    at = in_use[found >> 3] * 8 + (found & 7)
    edges, places = np.searchsorted(at, np.arange(count) * width), (at % width).tobytes()
    of_places, of_words = (edges * PLACE.itemsize).tolist(), (edges * WORD_BYTES + row_bytes).tolist()
    later = zip(pairwise(of_places), pairwise(of_words), strict=True)
    return data[:row_bytes], [(places[start:stop], data[first:end]) for (start, stop), (first, end) in later]
