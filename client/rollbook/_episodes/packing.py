"""A single recorder's usual observation goes on the tape as bare bytes or, if it is an image, as a frame.

Copying an array costs three times as much as taking its bytes, and stacking arrays ten times as much as joining them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from rollbook._base import limits
from rollbook._columns.column import Array, is_number_dtype, numbers
from rollbook._columns.combine import Variants
from rollbook._columns.images import Camera, Film, Frame
from rollbook._columns.infer import by_group, columns_of


@dataclass(slots=True)
class _Bytes:
    """An observation that really is a byte string."""

    value: bytes


class Packing:
    """Packs the arrays that have the dtype and the shape of the first one that a step gave."""

    def __init__(self) -> None:
        self.dtype: np.dtype[Any] | None = None
        self.shape: tuple[int, ...] = ()
        self.pack: Callable[[Array], Any] = np.ndarray.tobytes  # for an array of that dtype and shape

    @property
    def makes_frames(self) -> bool:
        return self.pack is not np.ndarray.tobytes

    def apart(self) -> "Packing":
        """One that packs alike, and shares nothing with this one."""
        twin = Packing()
        twin.dtype, twin.shape = self.dtype, self.shape
        twin.pack = Camera().shoot if self.makes_frames else self.pack
        return twin

    def packed(self, obs: Any, learn: bool = False) -> Any:
        """A plain value as it goes on the tape."""
        if type(obs) is not np.ndarray:
            return _Bytes(obs) if type(obs) is bytes else obs
        if learn and self.dtype is None and is_number_dtype(obs.dtype) and obs.ndim <= limits.DIMENSIONS:
            self.pack = Camera().shoot if Camera.suits(obs) else self.pack
            self.shape, self.dtype = obs.shape, obs.dtype
        if self.dtype is None or (obs.dtype, obs.shape) != (self.dtype, self.shape):
            return obs
        self.dtype = obs.dtype  # the fast paths compare by identity, which an unpickled dtype has lost
        return self.pack(obs)

    def columns(self, packed: Sequence[Any]) -> Variants:
        """As `columns_of`, for values from the tape."""
        return by_group(packed, list(map(type, packed)), self._columns_of_type, False)

    def _columns_of_type(self, kind: type, packed: Sequence[Any]) -> Variants:
        if kind is bytes:
            return [numbers(np.frombuffer(b"".join(packed), self.dtype).reshape(len(packed), *self.shape))]
        if kind is Frame and self.dtype is not None:
            return [numbers(cast(Array, Film(list(packed), self.dtype, self.shape)))]
        return columns_of([item.value for item in packed] if kind is _Bytes else packed)
