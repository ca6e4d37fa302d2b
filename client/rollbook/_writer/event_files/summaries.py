"""What one value of a summary holds. PyTorch writes a field for each kind, and TensorFlow 2 a tensor for a plugin."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tensorboard.compat.proto import types_pb2
from tensorboard.util.tensor_util import make_ndarray

from rollbook._columns.column import Array
from rollbook._media.values import Histogram

_PLUGINS = {"simple_value": "scalars", "histo": "histograms", "image": "images"}
_IMAGE_STARTS = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_MOST_BINS = 1_000_000  # a tensor of a few bytes may claim any shape


class Medium(NamedTuple):
    """A histogram, an image or a text, as it is stored."""

    tag: str
    kind: str
    data: bytes


def plugin_of(value: Any, known: dict[str, str]) -> str:
    """Some writers name the plugin only with a tag's first value, so `known` remembers it."""
    form: str = value.WhichOneof("value") or "empty"
    if form in _PLUGINS:
        return _PLUGINS[form]
    if named := value.metadata.plugin_data.plugin_name:
        known[value.tag] = named
    is_number = form == "tensor" and not value.tensor.tensor_shape.dim and value.tensor.dtype != types_pb2.DT_STRING
    return known.get(value.tag, "scalars" if is_number else form)


def scalar(value: Any) -> float:
    """Raises `ValueError` if it is malformed."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    if math.prod(_shape(value.tensor)) != 1:
        raise ValueError("it is not one number")
    return float(_numbers(value.tensor).item())


def media(value: Any, plugin: str) -> list[Medium]:
    """For one of `MEDIA_PLUGINS`. Raises `ValueError` if the value is malformed."""
    found = MEDIA_PLUGINS[plugin](value)
    if not all(medium.tag for medium in found):
        raise ValueError("it has no tag")
    return found


def _histogram(value: Any) -> list[Medium]:
    counts, edges = _bins_of_field(value.histo) if value.HasField("histo") else _bins_of_tensor(value.tensor)
    if not (counts >= 0).all():
        raise ValueError("it has counts that are negative or no numbers")
    if ((counts == counts.round()) & (counts < 2**53)).all():
        counts = counts.astype(np.int64)
    return [Medium(value.tag, "histogram", Histogram.from_bins(counts, edges).to_json().encode())]


def _bins_of_field(histo: Any) -> tuple[Array, Array]:
    """As TensorBoard shows them: without the empty bins at the ends, and from the least number to the greatest."""
    counts, rights = np.array(histo.bucket), np.array(histo.bucket_limit)
    if len(counts) != len(rights) or not len(filled := np.flatnonzero(counts)):
        raise ValueError("it has no numbers, or not one limit for each bin")
    first, last = filled[0], filled[-1]
    edges = np.concatenate([rights[[max(first - 1, 0)]], rights[first : last + 1]])
    if -math.inf < histo.min <= edges[1]:
        edges[0] = histo.min
    if edges[-2] <= histo.max < math.inf:
        edges[-1] = histo.max
    return counts[first : last + 1], edges


def _bins_of_tensor(tensor: Any) -> tuple[Array, Array]:
    if len(shape := _shape(tensor)) != 2 or shape[1] != 3 or not 0 < shape[0] <= _MOST_BINS:
        raise ValueError(f"it has the shape {shape}, and not two edges and a count for each bin")
    lefts, rights, counts = _numbers(tensor).T
    return counts, np.append(lefts, rights[-1])


def _images(value: Any) -> list[Medium]:
    """A tensor holds the width, the height, and then any number of images."""
    if value.HasField("image"):
        images = [value.image.encoded_image_string]
    elif len(value.tensor.string_val) >= 2:
        images = value.tensor.string_val[2:]
    else:
        raise ValueError("it holds no images")
    if not all(image.startswith(_IMAGE_STARTS) for image in images):
        raise ValueError("it is no PNG, JPEG or GIF")
    tags = [value.tag] if len(images) == 1 else [f"{value.tag}/{number}" for number in range(len(images))]
    return [Medium(tag, "image", image) for tag, image in zip(tags, images, strict=True)]


def _text(value: Any) -> list[Medium]:
    """A list or a table of texts becomes one, with a line for each row and tabs between its cells."""
    cells, shape = value.tensor.string_val, _shape(value.tensor)
    if value.tensor.dtype != types_pb2.DT_STRING or len(cells) != math.prod(shape):
        raise ValueError("it holds no text, or not as much as its shape says")
    width = max(shape[-1], 1) if len(shape) > 1 else 1
    text = b"\n".join(b"\t".join(cells[start : start + width]) for start in range(0, len(cells), width))
    return [Medium(value.tag.removesuffix("/text_summary"), "text", text.decode(errors="replace").encode())]


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(dim.size for dim in tensor.tensor_shape.dim)


def _numbers(tensor: Any) -> Array:
    try:
        if tensor.dtype != types_pb2.DT_STRING and (numbers := np.asarray(make_ndarray(tensor))).dtype.kind != "c":
            return numbers.astype(np.float64)
    except (TypeError, ValueError, KeyError):
        pass
    raise ValueError("it holds no real numbers")


MEDIA_PLUGINS: dict[str, Callable[[Any], list[Medium]]] = {"histograms": _histogram, "images": _images, "text": _text}
