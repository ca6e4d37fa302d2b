"""The checksum of an event file's records, which is a masked CRC-32C.

TensorBoard computes it a byte at a time in Python, which is too slow for images. A CRC is linear, so that of a block is
the XOR of what each byte would give alone at its place. NumPy looks those up for many blocks at once.
"""

from functools import cache

import numpy as np
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import CRC_TABLE, masked_crc32c

from rollbook._columns.column import Array

_SHORT_BYTES = 128  # up to here, TensorBoard's loop is as fast
_BLOCK_BYTES = 512
_BLOCKS_AT_ONCE = 1024
_ONES = 0xFFFFFFFF
_MASK = 0xA282EAD8


def checksum(data: bytes) -> int:
    if len(data) <= _SHORT_BYTES:
        return int(masked_crc32c(data))
    # Zeros in front change nothing, and to start from all ones is to invert the first four bytes.
    padding = bytes(-len(data) % _BLOCK_BYTES)
    padded = b"".join((padding, bytes(byte ^ 0xFF for byte in data[:4]), memoryview(data)[4:]))
    blocks = np.frombuffer(padded, np.uint8).reshape(-1, _BLOCK_BYTES)
    table, rows, (first, second, third, fourth) = _tables()
    crc = 0
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        for own in np.bitwise_xor.reduce(table.take(blocks[start : start + _BLOCKS_AT_ONCE] + rows), axis=1).tolist():
            # What came before a block acts as if it were XORed into its first four bytes.
            crc = own ^ first[crc & 0xFF] ^ second[crc >> 8 & 0xFF] ^ third[crc >> 16 & 0xFF] ^ fourth[crc >> 24]
    crc ^= _ONES
    return ((crc >> 15 | crc << 17) + _MASK) & _ONES


@cache
def _tables() -> tuple[Array, Array, list[list[int]]]:
    """What each byte gives at each place of a block, where each place's row begins, and the first four rows."""
    table = np.empty((_BLOCK_BYTES, 256), np.uint32)
    table[-1] = CRC_TABLE
    for place in reversed(range(_BLOCK_BYTES - 1)):
        table[place] = table[-1][table[place + 1] & 0xFF] ^ (table[place + 1] >> 8)
    return table.ravel(), np.arange(_BLOCK_BYTES) * 256, table[:4].tolist()
