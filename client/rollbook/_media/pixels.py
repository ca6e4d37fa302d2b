"""Makes bytes of colour from the arrays that users call images."""

from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._columns.column import Array
from rollbook._columns.plain import as_array_of_items

_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3  # a network's output may pass 0 or 1 by this much


def to_numbers(value: Any) -> Array:
    """A copy. Raises `ValueError` unless `value` is an array of real numbers, or a list of them or of such arrays."""
    numbers = np.array(value) if (found := as_array_of_items(value)) is None else found
    if numbers.dtype.kind not in "biuf":
        raise ValueError(f"it is of type {type(value).__name__}, and no array of real numbers")
    return numbers


def to_pixels(value: Any, *, is_video: bool = False) -> Array:
    """A uint8 copy, shaped `(height, width)` or `(height, width, 3 or 4)`, with a first axis of frames for a video."""
    if getattr(value, "mode", None) in ("P", "PA", "LA", "CMYK", "YCbCr", "HSV"):  # Pillow's, whose array is no colours
        value = value.convert("RGBA")
    numbers = to_numbers(value)
    frames = numbers if is_video else numbers[None]
    if frames.ndim == 4 and frames.shape[3] not in _CHANNELS and frames.shape[1] in _CHANNELS:
        frames = frames.transpose(0, 2, 3, 1)
    if not frames.size or not (frames.ndim == 3 or (frames.ndim == 4 and frames.shape[3] in _CHANNELS)):
        first = "frames, " * is_video
        raise ValueError(
            f"it has the shape {numbers.shape}; pass ({first}height, width), or with 1, 3 or 4 channels after the "
            "width or before the height"
        )
    if max(frames.shape[1:3]) > limits.IMAGE_SIDE:
        raise ValueError(f"it has the shape {numbers.shape}, and the limit is {limits.IMAGE_SIDE:,} pixels a side")
    frames = _as_bytes(frames[..., 0] if frames.shape[3:] == (1,) else frames)
    return frames if is_video else frames[0]


def _as_bytes(frames: Array) -> Array:
    if frames.dtype == np.uint8:
        return frames
    least, most = float(frames.min()), float(frames.max())
    if not -_ROUNDING <= least <= most <= 255:
        raise ValueError(f"its values run from {least:g} to {most:g}; scale them to 0 to 1, or to 0 to 255")
    is_share = frames.dtype.kind in "bf" and most <= 1 + _ROUNDING
    scaled: Array = (frames * np.float32(255 if is_share else 1)).round().clip(0, 255)
    return scaled.astype(np.uint8)
