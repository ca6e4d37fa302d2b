"""Turns what Stable-Baselines3's logger would show in TensorBoard, besides scalars, into Rollbook's media."""

import io
import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import logger

from rollbook import Histogram, Image, Text, Video
from rollbook._columns.column import Array
from rollbook._media.pixels import to_numbers


def as_media(value: Any) -> Any:
    """What to give `Run.log`, or None if `value` is no medium. It raises if the value is malformed."""
    if isinstance(value, str):
        return Text(value)
    if isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim:
        return Histogram(value)
    if isinstance(value, logger.Image):
        return Image(_pixels(value.image, value.dataformats.upper())[0])
    if isinstance(value, logger.Video):
        return Video(_pixels(value.frames, "NTCHW"), value.fps)
    if isinstance(value, logger.Figure):
        if isinstance(value.figure, list):
            return {number: _drawn(figure, value.close) for number, figure in enumerate(value.figure)}
        return _drawn(value.figure, value.close)
    return None


def _pixels(value: Any, axes: str) -> Array:
    """Frames with their channels last. As in TensorBoard, a batch becomes a grid, and floats are cut to 0 to 1."""
    array = to_numbers(value)
    if array.ndim != len(axes) or not array.size:
        raise ValueError(f"it has the shape {array.shape}, which does not fit the axes {axes}")
    axes += "".join(axis for axis in "NTHWC" if axis not in axes)
    array = np.expand_dims(array, tuple(range(array.ndim, len(axes)))).transpose([axes.index(one) for one in "NTHWC"])
    count, frames, height, width, channels = array.shape
    columns = math.ceil(math.sqrt(count))
    grid = np.zeros((frames, math.ceil(count / columns) * height, columns * width, channels), array.dtype)
    for number, tile in enumerate(array):
        top, left = number // columns * height, number % columns * width
        grid[:, top : top + height, left : left + width] = tile
    return grid.clip(0, 1) if grid.dtype.kind == "f" else grid


def _drawn(figure: Any, close: bool) -> Image:
    from matplotlib import pyplot
    from PIL import Image as pillow

    figure.savefig(drawn := io.BytesIO(), format="png")
    if close:
        pyplot.close(figure)
    with pillow.open(drawn) as image:
        return Image(image)
