"""Tells whether two plays drew the same frame, though a GPU rounds a few pixels differently each time."""

import numpy as np

from rollbook._columns.column import Array

_SIDE = 64  # the least number of blocks along a frame's side, unless it has fewer pixels
_ROUNDING = 2  # of 255


def thumbnail(frame: Array | str) -> Array | str:
    """The mean of each block of pixels, which is little enough to keep for every frame."""
    if isinstance(frame, str):
        return frame
    sizes = [max(1, side // _SIDE) for side in frame.shape[:2]]
    for axis, size in enumerate(sizes):
        frame = np.add.reduceat(frame, np.arange(0, frame.shape[axis], size), axis, np.uint32)
    return (frame // (sizes[0] * sizes[1])).astype(np.uint8)


def are_alike(one: Array | str, other: Array | str) -> bool:
    """Of two thumbnails."""
    if isinstance(one, str) or isinstance(other, str):
        return type(one) is type(other) and bool(one == other)
    return one.shape == other.shape and bool(abs(one.astype(np.int16) - other).max() <= _ROUNDING)
