"""Images kept as their changes from the recorder's call until they become Arrow, so that each is made whole only once.

A `Film` stands in for the array of a column. It can be cut and joined without developing its frames, and for anything
else it turns into the array.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from rollbook import _compiled
from rollbook._formats import changes
from rollbook._formats.column import Array

_LEAST_BYTES = 16_384  # a smaller image is quicker to copy
_LONGEST_CHAIN = 128  # of frames that each need the one before


@dataclass(slots=True)
class Frame:
    """The words of one image: all of them, or those at `places`, where it differs from the frame `before`."""

    words: Array
    nbytes: int  # its weight. From a camera, that is in a batch, but at least 1/16 of what the server unpacks
    before: Frame | None = None
    places: Array | None = None
    whole: Frame | None = None  # at the end of a chain: the same image, with which the next chain begins

    def developed(self) -> Array:
        chain = [self]
        while (before := chain[-1].before) is not None:
            chain.append(before)
        words = chain.pop().words.copy()
        if chain:
            chain.reverse()  # `put` takes its places in order, so the latest word for a place stays
            places: list[Any] = [frame.places for frame in chain]
            words.put(np.concatenate(places), np.concatenate([frame.words for frame in chain]))
        return words


class Camera:
    """Makes frames of arrays that all have one dtype and shape. Use it from one thread."""

    def __init__(self) -> None:
        self._latest: Frame | None = None
        self._shown = np.empty(0, np.uint64)  # the latest frame, developed
        self._chain = 0

    @staticmethod
    def suits(image: Array) -> bool:
        is_plain = image.dtype.isnative and image.dtype != bool and (image.itemsize < 8 or image.dtype.kind == "f")
        return is_plain and image.nbytes >= _LEAST_BYTES and not image.nbytes % changes.WORD_BYTES

    def shoot(self, image: Array) -> Frame:
        before, self._latest = self._latest, None  # so that an interrupt below costs no more than a whole frame
        if before and (found := _catch_up(self._shown, image, len(self._shown) // 8)):
            places, words = found
            frame = Frame(words, max(2 * words.nbytes, image.nbytes // 16), before, places)
            self._chain += 1
            if self._chain == _LONGEST_CHAIN:
                frame.whole, self._chain = Frame(self._shown.copy(), image.nbytes), 0
        else:
            self._shown, self._chain = image.flatten().view(np.uint64), 0
            frame = Frame(self._shown.copy(), image.nbytes)
        self._latest = frame.whole or frame
        return frame


def _catch_up(shown: Array, image: Array, most: int) -> tuple[Array, Array] | None:
    """Make the words `shown` those of `image`, unless more than `most` differ. Returns the places, and the words."""
    words = image.ravel().view(np.uint64)
    (places,) = (words != shown).nonzero()
    if len(places) > most:
        return None
    shown[places] = new = words[places]
    return places, new


if _copies := _compiled.load("_formats._copies"):
    _catch_up = _copies.catch_up


class Film:
    def __init__(self, frames: list[Frame], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._frames = frames
        self.dtype = dtype
        self.shape = (len(frames), *shape)
        self.size = math.prod(self.shape)
        self.nbytes = sum(map(attrgetter("nbytes"), frames))

    @staticmethod
    def unpacked(changed: bytes, data: bytes, count: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Film:
        """Raises `ValueError` as `changes.unpack` does."""
        first, later = changes.unpack(changed, data, count, math.prod(shape) * dtype.itemsize)
        frames = [Frame(first, first.nbytes)]
        for places, words in later:
            frame = Frame(words, first.nbytes, frames[-1], places)
            frames.append(frame if len(frames) % _LONGEST_CHAIN else Frame(frame.developed(), first.nbytes))
        return Film(frames, dtype, shape)

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, rows: Any) -> Any:
        return self._of(self._frames[rows]) if isinstance(rows, slice) else self.__array__()[rows]

    def take(self, rows: Array, axis: int) -> Any:
        if axis:
            return self.__array__().take(rows, axis)
        return self._of(list(map(self._frames.__getitem__, rows.tolist())))

    def packed(self) -> tuple[bytes, bytes] | None:
        """As `changes.pack`."""
        frames = self._frames
        if len(frames) < 2 or 4 * sum(frame.before is None for frame in frames[1:]) > len(frames):
            return None
        words = [frames[0].developed()]
        places: list[Any] = []
        for before, frame in pairwise(frames):
            if frame.before is (before.whole or before):
                places.append(frame.places)
                words.append(frame.words)
            else:
                whole = frame.developed()
                places.append(np.flatnonzero(whole != before.developed()))
                words.append(whole[places[-1]])
        return changes.bits_at(places, len(words[0])), np.concatenate(words).tobytes()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        images = np.empty(self.shape, self.dtype)
        for number, (image, frame) in enumerate(zip(images, self._frames, strict=True)):
            words = image.reshape(-1).view(np.uint64)
            if number and frame.before is self._frames[number - 1]:
                image[...] = images[number - 1]
                words[frame.places] = frame.words
            else:
                words[...] = frame.developed()
        return images if dtype is None else images.astype(dtype, copy=False)

    def __array_function__(self, function: Callable[..., Any], _: Any, given: Sequence[Any], named: Any) -> Any:
        if function is np.concatenate and len(given) == 1 and "axis" not in named:
            parts, form = [part for part in given[0] if len(part)], (self.dtype, self.shape[1:])
            alike = all((part.dtype, part.shape[1:]) == form for part in parts)
            if alike and named.get("dtype", self.dtype) == self.dtype:
                return self._of([frame for part in parts for frame in _frames_of(part)])
        return function(*_developed(given), **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__array__(), name)

    def _of(self, frames: list[Frame]) -> Film:
        return Film(frames, self.dtype, self.shape[1:])


def _frames_of(images: Film | Array) -> list[Frame]:
    if isinstance(images, Film):
        return images._frames
    return [Frame(image.ravel().view(np.uint64), image.nbytes) for image in images]


def _developed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_developed, value))
    return value.__array__() if type(value) is Film else value
