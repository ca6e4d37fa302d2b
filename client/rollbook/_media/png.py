"""Writes PNG with the standard library, since the SDK may need no imaging library."""

import struct
import zlib

import numpy as np

from rollbook._columns.column import Array

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels


def encode_png(pixels: Array) -> bytes:
    """`pixels` are uint8, shaped `(height, width)` or `(height, width, 3 or 4)`."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width = pixels.shape[:2]
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[pixels.size // (height * width)], 0, 0, 0)
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each row opens with its filter: none
    data = zlib.compress(rows.tobytes(), 3)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
