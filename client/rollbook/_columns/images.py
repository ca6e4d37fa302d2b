"""Images kept as their changes, from a recorder's call until they become Arrow, so each is made whole only once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from rollbook._base import compiled, limits
from rollbook._columns import changes
from rollbook._columns.changes import PLACE, WORD
from rollbook._columns.column import Array, Buffer, Column, EncodedColumn, is_number_dtype
from rollbook._columns.layout import Kind, Layout

_LEAST_BYTES = 16_384  # a smaller image is quicker to copy
_LONGEST_CHAIN = 128  # of images that each need the one before


@dataclass(slots=True)
class EncodedImage:
    """The words of one image: all of them, or those at `places`, where it differs from the image `before`.

    An encoder gives `words` and `places` as bytes, which take a fraction of an array's time to make, to join and to
    free. Elsewhere `words` may be a view whose length does not count bytes.
    """

    layout: Layout
    words: Buffer
    nbytes: int  # its weight. From an encoder that is its bytes in a batch, but more than 1/32 of the whole image's
    before: EncodedImage | None = None
    places: bytes = b""
    whole: EncodedImage | None = None  # at the end of a chain: the same image, with which the next chain begins

    def all_words(self) -> Array:
        chain = [self]
        while (before := chain[-1].before) is not None:
            chain.append(before)
        words = np.frombuffer(chain.pop().words, WORD).copy()
        if chain:
            chain.reverse()  # `put` takes its places in order, so the latest word for a place stays
            places, new = b"".join([image.places for image in chain]), b"".join([image.words for image in chain])
            words.put(np.frombuffer(places, PLACE), np.frombuffer(new, WORD))
        return words


class DeltaEncoder:
    """Encodes the images that have the dtype and the shape of the first one it took. Use it from one thread."""

    def __init__(self) -> None:
        self._form: tuple[np.dtype[Any], tuple[int, ...]] | None = None
        self._layout = Layout(Kind.NULL)
        self._latest: EncodedImage | None = None
        self._words = np.empty(0, WORD)  # all those of the latest image
        self._chain = 0

    @property
    def latest_bytes(self) -> int:
        return self._latest.nbytes if self._latest else 0

    def takes(self, array: Array) -> bool:
        if self._form is None and array.nbytes >= _LEAST_BYTES and not array.nbytes % changes.WORD_BYTES:
            dtype = array.dtype  # a column's layout depends on the values of 64-bit whole numbers, so those are out
            is_plain = is_number_dtype(dtype) and dtype.isnative and dtype.kind != "b"
            if is_plain and (dtype.itemsize < 8 or dtype.kind == "f") and array.ndim <= limits.DIMENSIONS:
                self._form, self._layout = (dtype, array.shape), Layout(Kind.ARRAY, dtype.name, array.shape)
        return (array.dtype, array.shape) == self._form

    def encode(self, array: Array) -> EncodedImage:
        before, self._latest = self._latest, None  # so that an interrupt below costs no more than a whole image
        layout, size = self._layout, array.nbytes
        if before and (found := _catch_up(self._words, array, size // 64)):  # an eighth of its words
            places, words = found
            image = EncodedImage(layout, words, max(2 * len(words), size // 32 + 1), before, places)
            self._chain += 1
            if self._chain == _LONGEST_CHAIN:
                image.whole, self._chain = EncodedImage(layout, self._words.tobytes(), size), 0
        else:
            self._words, self._chain = array.flatten().view(WORD), 0
            image = EncodedImage(layout, self._words.tobytes(), size)
        self._latest = image.whole or image
        return image


def _catch_up(held: Array, image: Array, most: int) -> tuple[bytes, bytes] | None:
    """Make the words `held` those of `image`, unless more than `most` differ. Returns the places, and the words."""
    words = image.ravel().view(WORD)
    (places,) = (words != held).nonzero()
    if len(places) > most:
        return None
    held[places] = new = words[places]
    return places.tobytes(), new.tobytes()


if _copies := compiled.load("_columns._copies"):
    _catch_up = _copies.catch_up


class ImageColumn(EncodedColumn):
    """A column that holds `images` in place of an array. Taking and joining rows leaves them encoded."""

    __slots__ = ("images",)

    def __init__(
        self, layout: Layout, images: Sequence[EncodedImage], size: int = -1, present: Array | None = None
    ) -> None:
        super().__init__(layout, len(images) if present is None else size, present)
        self.images = images

    @staticmethod
    def unpacked(changed: bytes, data: bytes, count: int, layout: Layout) -> Column:
        """Raises `ValueError` as `changes.unpack` does."""
        first, later = changes.unpack(changed, data, count, math.prod(layout.shape) * np.dtype(layout.dtype).itemsize)
        images = [EncodedImage(layout, first, len(first))]
        for places, words in later:
            image = EncodedImage(layout, words, len(first), images[-1], places)
            is_chain_full = not len(images) % _LONGEST_CHAIN
            images.append(EncodedImage(layout, image.all_words().data, len(first)) if is_chain_full else image)
        return ImageColumn(layout, images)

    def _decode(self) -> Array:
        arrays = np.empty((len(self.images), *self.layout.shape), self.layout.dtype)
        for number, (array, image) in enumerate(zip(arrays, self.images, strict=True)):
            words = array.reshape(-1).view(WORD)
            if number and image.before is self.images[number - 1]:
                array[...] = arrays[number - 1]
                words[np.frombuffer(image.places, PLACE)] = np.frombuffer(image.words, WORD)
            else:
                words[...] = image.all_words()
        return arrays

    @property
    def nbytes(self) -> int:
        return 16 + self.size // 8 + sum(map(attrgetter("nbytes"), self.images))

    def spread(self, rows: Array | None, size: int) -> Column:
        if rows is None or len(rows) == size:
            return self
        return ImageColumn(self.layout, self.images, size, rows if self.present is None else rows[self.present])

    def take(self, rows: Array, *, share: bool = False) -> Column:
        slots, present = self._taken(rows)
        return ImageColumn(self.layout, list(map(self.images.__getitem__, slots.tolist())), len(rows), present)

    def packed(self) -> tuple[Buffer, Buffer] | None:
        """As `changes.pack`."""
        images = self.images
        if len(images) < 2 or 4 * sum(image.before is None for image in images[1:]) > len(images):
            return None
        first = images[0].all_words()
        words: list[Buffer] = [first.data]
        places: list[bytes] = []
        spare = len(images) * len(first) // 4  # images that are no neighbours may be light, and still differ everywhere
        for before, image in pairwise(images):
            if image.before is (before.whole or before):
                places.append(image.places)
                words.append(image.words)
            else:
                whole = image.all_words()
                (differing,) = (whole != before.all_words()).nonzero()
                if (spare := spare - len(differing)) < 0:
                    return None
                places.append(differing.tobytes())
                words.append(whole[differing].tobytes())
        return changes.bits_at(places, len(first)), b"".join(words)


def encoded_images(column: Column) -> Sequence[EncodedImage]:
    """Its present rows. Those of an ordinary column are each encoded whole."""
    if isinstance(column, ImageColumn):
        return column.images
    return [EncodedImage(column.layout, array.ravel().view(WORD).data, array.nbytes) for array in column.data]
