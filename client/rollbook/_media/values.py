"""The values that `Run.log` takes besides numbers, and that `StoredMedia.value` gives back.

Each copies its argument. A wrong one must not crash training, so it is `Run.log` that reports it.
"""

import json
from collections.abc import Callable
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np

from rollbook._columns.column import Array
from rollbook._media.pixels import to_numbers, to_pixels

_Copy = TypeVar("_Copy")
_BINS = 64


class _Copied(Generic[_Copy]):
    def __init__(self, copy: Callable[[], _Copy]) -> None:
        self._problem: str | None = None
        try:
            self._copy = copy()
        except Exception as error:  # a foreign array may raise anything
            self._problem = str(error)

    def _checked(self) -> _Copy:
        if self._problem is not None:
            raise ValueError(self._problem)
        return self._copy


class Histogram(_Copied[tuple[Array, Array, int]]):
    """How the numbers of an array of any shape are spread over 64 even bins, from the least to the greatest."""

    def __init__(self, values: Any) -> None:
        super().__init__(lambda: _binned(to_numbers(values)))

    @classmethod
    def from_bins(cls, counts: Any, edges: Any, not_finite: int = 0) -> "Histogram":
        """One that is binned already, as `numpy.histogram` gives it."""
        histogram = cls.__new__(cls)
        _Copied.__init__(histogram, lambda: (*_bins(to_numbers(counts), to_numbers(edges)), int(not_finite)))
        return histogram

    @property
    def counts(self) -> Array:
        return self._checked()[0]

    @property
    def edges(self) -> Array:
        """One more than `counts`."""
        return self._checked()[1]

    @property
    def not_finite(self) -> int:
        """How many of the numbers were NaN or infinite, and so are in no bin."""
        return self._checked()[2]

    def to_json(self) -> str:
        return json.dumps({"counts": self.counts.tolist(), "edges": self.edges.tolist(), "not_finite": self.not_finite})


class Image(_Copied[Array]):
    """An array shaped `(height, width)`, or with 1, 3 or 4 channels last or first.

    Its values run from 0 to 255, or from 0 to 1 if they are floats and none is greater.
    """

    def __init__(self, array: Any) -> None:
        super().__init__(lambda: to_pixels(array))

    @property
    def array(self) -> Array:
        """uint8, with any channels last."""
        return self._checked()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype)


class Video(_Copied[tuple[Array, float]]):
    """A list of images, or an array whose first axis counts them. It needs the `video` extra, and is stored lossily."""

    def __init__(self, frames: Any, fps: float = 30) -> None:
        super().__init__(lambda: (to_pixels(frames, is_video=True), check_fps(fps)))

    @property
    def frames(self) -> Array:
        """uint8, with any channels last."""
        return self._checked()[0]

    @property
    def fps(self) -> float:
        return self._checked()[1]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.frames, dtype)


class Text(str):
    """Text, such as a model's answer. It is always shown as it is, and never as HTML or Markdown."""

    __slots__ = ()

    @property
    def text(self) -> str:
        return str.__str__(self)


Media = Histogram | Image | Video | Text


def check_fps(fps: Any) -> float:
    if not isinstance(fps, Real) or not 0.01 <= float(fps) <= 1000:
        raise ValueError(f"its fps is {fps!r}; pass a number from 0.01 to 1,000")
    return float(fps)


def _binned(numbers: Array) -> tuple[Array, Array, int]:
    if not numbers.size:
        raise ValueError("it has no numbers")
    finite = numbers[np.isfinite(numbers)].astype(np.float64, copy=False)
    least, most = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    shares = np.linspace(0, 1, _BINS + 1)
    # The span itself may overflow, or be too narrow for so many edges.
    edges = np.unique((least * (1 - shares) + most * shares).clip(least, most))
    edges = edges if len(edges) > 1 else edges.repeat(2)
    return np.histogram(finite, edges)[0], edges, numbers.size - finite.size


def _bins(counts: Array, edges: Array) -> tuple[Array, Array]:
    if counts.ndim != 1 or not counts.size or edges.shape != (counts.size + 1,):
        raise ValueError(f"it has counts of shape {counts.shape} and edges of shape {edges.shape}; pass one edge more")
    if not (np.isfinite(edges).all() and np.isfinite(counts).all() and (edges[1:] >= edges[:-1]).all()):
        raise ValueError("its counts and edges must be finite, and its edges must rise")
    return counts, edges.astype(np.float64)
