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

from rollbook._base import compiled
from rollbook._columns import changes
from rollbook._columns.changes import PLACE, WORD
from rollbook._columns.column import Array, Buffer

_LEAST_BYTES = 16_384  # a smaller image is quicker to copy
_LONGEST_CHAIN = 128  # of frames that each need the one before


@dataclass(slots=True)
class Frame:
    """The words of one image: all of them, or those at `places`, where it differs from the frame `before`.

    A camera gives `words` and `places` as bytes, which take a fraction of an array's time to make, to join and to
    free. Elsewhere `words` may be a view whose length does not count bytes.
    """

    words: Buffer
    nbytes: int  # its weight. From a camera: its bytes in a batch, but more than 1/32 of the image's
    before: Frame | None = None
    places: bytes = b""
    whole: Frame | None = None  # at the end of a chain: the same image, with which the next chain begins

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A frame that an older release pickled has no `whole`, and has an array or None for `places`."""
        fields = state[1]
        fields["places"] = b"" if fields["places"] is None else bytes(fields["places"])
        Frame.__init__(self, **fields)

    def developed(self) -> Array:
        chain = [self]
        while (before := chain[-1].before) is not None:
            chain.append(before)
        words = np.frombuffer(chain.pop().words, WORD).copy()
        if chain:
            chain.reverse()  # `put` takes its places in order, so the latest word for a place stays
            places, new = b"".join([frame.places for frame in chain]), b"".join([frame.words for frame in chain])
            words.put(np.frombuffer(places, PLACE), np.frombuffer(new, WORD))
        return words


class Camera:
    """Makes frames of arrays that all have one dtype and shape. Use it from one thread."""

    def __init__(self) -> None:
        self._latest: Frame | None = None
        self._shown = np.empty(0, WORD)  # the latest frame, developed
        self._chain = 0

    @staticmethod
    def suits(image: Array) -> bool:
        is_plain = image.dtype.isnative and image.dtype != bool and (image.itemsize < 8 or image.dtype.kind == "f")
        return is_plain and image.nbytes >= _LEAST_BYTES and not image.nbytes % changes.WORD_BYTES

    def shoot(self, image: Array) -> Frame:
        before, self._latest = self._latest, None  # so that an interrupt below costs no more than a whole frame
        size = image.nbytes
        if before and (found := _catch_up(self._shown, image, size // 64)):  # an eighth of its words
            places, words = found
            frame = Frame(words, max(2 * len(words), size // 32 + 1), before, places)
            self._chain += 1
            if self._chain == _LONGEST_CHAIN:
                frame.whole, self._chain = Frame(self._shown.tobytes(), size), 0
        else:
            self._shown, self._chain = image.flatten().view(WORD), 0
            frame = Frame(self._shown.tobytes(), size)
        self._latest = frame.whole or frame
        return frame


def _catch_up(shown: Array, image: Array, most: int) -> tuple[bytes, bytes] | None:
    """Make the words `shown` those of `image`, unless more than `most` differ. Returns the places, and the words."""
    words = image.ravel().view(WORD)
    (places,) = (words != shown).nonzero()
    if len(places) > most:
        return None
    shown[places] = new = words[places]
    return places.tobytes(), new.tobytes()


if _copies := compiled.load("_columns._copies"):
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
        frames = [Frame(first, len(first))]
        for places, words in later:
            frame = Frame(words, len(first), frames[-1], places)
            frames.append(frame if len(frames) % _LONGEST_CHAIN else Frame(frame.developed().data, len(first)))
        return Film(frames, dtype, shape)

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, rows: Any) -> Any:
        return self._of(self._frames[rows]) if isinstance(rows, slice) else self.__array__()[rows]

    def take(self, rows: Array, axis: int) -> Any:
        if axis:
            return self.__array__().take(rows, axis)
        return self._of(list(map(self._frames.__getitem__, rows.tolist())))

    def packed(self) -> tuple[Buffer, Buffer] | None:
        """As `changes.pack`."""
        frames = self._frames
        if len(frames) < 2 or 4 * sum(frame.before is None for frame in frames[1:]) > len(frames):
            return None
        first = frames[0].developed()
        words: list[Buffer] = [first.data]
        places: list[bytes] = []
        spare = len(frames) * len(first) // 4  # frames that are no neighbours may be light, and still differ everywhere
        for before, frame in pairwise(frames):
            if frame.before is (before.whole or before):
                places.append(frame.places)
                words.append(frame.words)
            else:
                whole = frame.developed()
                (differing,) = (whole != before.developed()).nonzero()
                if (spare := spare - len(differing)) < 0:
                    return None
                places.append(differing.tobytes())
                words.append(whole[differing].tobytes())
        return changes.bits_at(places, len(first)), b"".join(words)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        images = np.empty(self.shape, self.dtype)
        for number, (image, frame) in enumerate(zip(images, self._frames, strict=True)):
            words = image.reshape(-1).view(WORD)
            if number and frame.before is self._frames[number - 1]:
                image[...] = images[number - 1]
                words[np.frombuffer(frame.places, PLACE)] = np.frombuffer(frame.words, WORD)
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
    return [Frame(image.ravel().view(WORD).data, image.nbytes) for image in images]


def _developed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_developed, value))
    return value.__array__() if type(value) is Film else value
