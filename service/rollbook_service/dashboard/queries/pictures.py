"""Arrays as pictures: colour frames as they are, and anything else plane by plane, in grey."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollbook._columns.column import Array
from rollbook._media.png import encode_png

_MANY_CHANNELS = 4  # times the longer side of a board
_MOST_SIDE = 1024  # a larger picture is thinned out
_LEAST_FRAME_SIDE = 16  # smaller arrays hold a board's codes, not light
_NOT_FINITE = (255, 0, 255)


def planes(array: Array) -> Iterator[tuple[Array, str]]:
    """The parts of a numeric array that each make a picture, with their places in it. A vector has none."""
    return _planes(array, []) if array.size and sum(side > 1 for side in array.shape) > 1 else iter(())


def _planes(array: Array, place: list[str]) -> Iterator[tuple[Array, str]]:
    if array.ndim == 2 or _is_colour(array):
        yield array, f"[{', '.join(place)}]" if place else ""
    elif array.ndim == 3 and _is_colour(np.moveaxis(array, 0, -1)):
        yield from _planes(np.moveaxis(array, 0, -1), place)
    elif array.ndim == 3 and _has_channels_last(*array.shape):
        for index in range(array.shape[2]):
            yield from _planes(array[:, :, index], [*place, "…", str(index)])
    else:
        for index, part in enumerate(array):
            yield from _planes(part, [*place, str(index)])


def _has_channels_last(first: int, middle: int, last: int) -> bool:
    """Two equal sides make a board, and so do two short ones beside a long one. A frame has few channels."""
    if 1 in (first, last):
        return last < first
    if middle in (first, last):
        return middle != last
    if max(first, last) >= _MANY_CHANNELS * max(middle, min(first, last)):
        return last > first
    return last < first


def _is_colour(array: Array) -> bool:
    if array.ndim != 3 or array.shape[2] != 3 or min(array.shape[:2]) < _LEAST_FRAME_SIDE:
        return False
    return bool(array.dtype == np.uint8 or (array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1))


def picture(plane: Array, place: str) -> dict[str, Any]:
    """Its `url`, `width`, `height` and `note`, which says which part it is and what black and white mean."""
    every = -(-max(plane.shape[:2]) // _MOST_SIDE)
    plane, note = plane[::every, ::every], place
    if plane.ndim == 3:
        pixels = plane if plane.dtype == np.uint8 else np.rint(plane * 255).astype(np.uint8)
    elif plane.dtype == np.uint8 and min(plane.shape) >= _LEAST_FRAME_SIDE and plane.max() >= 32:
        pixels = plane
    else:
        pixels, scale = _stretched(plane)
        note = f"{place} {scale}".strip()
    url = "data:image/png;base64," + base64.b64encode(encode_png(pixels)).decode()
    return {"url": url, "width": pixels.shape[1], "height": pixels.shape[0], "note": note}


def _stretched(plane: Array) -> tuple[Array, str]:
    """From black at the least value, or at 0 if none is below it, to white at the greatest."""
    values = plane.astype(np.float64)
    finite = np.isfinite(values)
    low = values[finite].min(initial=0.0)
    high = values[finite].max(initial=low)
    # In halves, since the span of the largest floats would overflow.
    shares = (np.where(finite, values, low) / 2 - low / 2) / ((high / 2 - low / 2) or 1.0)
    pixels = np.rint(shares * 255).astype(np.uint8)
    if not finite.all():
        pixels = np.where(finite[:, :, None], pixels[:, :, None], _NOT_FINITE).astype(np.uint8)
    return pixels, f"{low:.3g} to {high:.3g}"
