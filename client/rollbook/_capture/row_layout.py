"""The layout of a step buffer's rows, which a stream learns from its steps.

A row is a head, and then for each field of a `Call` one byte for its state and room for a value of its form.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from rollbook._capture.autoreset import FINAL_KEYS
from rollbook._capture.forms import (
    FLAG,
    IGNORED,
    NOTHING,
    NUMBER,
    Form,
    batch_form,
    flags_form,
    form_of,
    info_form,
    list_form,
)
from rollbook._columns.batched import Shape
from rollbook._episodes.events import FIELD_TYPES, Call
from rollbook._episodes.flags import is_vector_shape
from rollbook._protocol.tables import ColumnType

ABSENT, IN_ROW, ASIDE = range(3)  # the states of a field. None is absent
HEAD = struct.Struct("=qdq")  # the writer's count of steps, the time, and the key of what is aside or 0


@dataclass(frozen=True)
class RowLayout:
    forms: tuple[Form, ...]  # one for each field of a `Call`

    @staticmethod
    def of(**forms: Form) -> RowLayout:
        """By the names of fields. The values of the others always go aside."""
        return RowLayout(tuple(forms.get(name, NOTHING) for name in Call._fields))

    @cached_property
    def row_bytes(self) -> int:
        return HEAD.size + sum(1 + form.size for form in self.forms)

    @cached_property
    def row_type(self) -> np.dtype[Any]:
        fields = [("clock", "i8"), ("time", "f8"), ("key", "i8")]
        for name, form in zip(Call._fields, self.forms, strict=True):
            fields += [(f"{name} state", "u1"), (name, f"V{form.size}")]
        return np.dtype(fields)

    @cached_property
    def flattened(self) -> tuple[tuple[int, int, int, int, Any], ...]:
        return tuple(described for form in self.forms for described in form.flattened())

    def event_row(self, clock: int, time: float, key: int) -> bytes:
        """The row of a call that has only an event."""
        return (HEAD.pack(clock, time, key) + bytes([ASIDE])).ljust(self.row_bytes, b"\0")


def layout_for(
    step: Call, shape: Shape | None, keeps_obs: bool, info_keys: Collection[Any] | None, takes_ends: bool
) -> RowLayout:
    """For steps like this one. Unless it `takes_ends`, a step that ends an episode does not fit.

    With a `shape`, the values hold all lanes: in arrays, or in a list with an entry for each.
    """

    def of_lanes(value: Any, of_one: Callable[[Any], Form], is_info: bool = False) -> Form:
        if shape is None:
            return of_one(value)
        if type(value) is not list:
            return batch_form(of_one(value), shape, is_info=is_info)
        fits = len(value) == shape.lanes and shape.agents is None
        return list_form(shape.lanes, of_one(value[0]), by_lane=True) if fits else NOTHING

    def one_for_each(value: Any, item: Form) -> Form:
        is_array = shape is not None and type(value) is np.ndarray and value.shape == shape.leading
        return of_lanes(value, form_of if is_array else lambda _: item)

    def of_info(info: Any) -> Form:
        found = info_form(info, info_keys)
        return found if shape is None or FINAL_KEYS.isdisjoint(found.keys) else NOTHING  # those have to be taken out

    def of_reward(reward: Any) -> Form:
        if type(reward) is np.ndarray and is_vector_shape(reward.shape, () if shape is None else shape.leading):
            return of_lanes(reward, form_of)
        return NOTHING if reward is None else one_for_each(reward, NUMBER)

    by_type: dict[ColumnType, Callable[[Any], Form]] = {
        ColumnType.VALUE: lambda value: of_lanes(value, form_of),
        ColumnType.OBSERVATION: lambda obs: of_lanes(obs, form_of) if keeps_obs else IGNORED,
        ColumnType.FLOAT64: of_reward,
        ColumnType.BOOL: lambda flags: flags_form(
            one_for_each(step.terminated if flags is False else flags, FLAG), takes_ends=takes_ends
        ),
        ColumnType.INFO: lambda values: of_lanes(values, partial(info_form, kept_keys=None)),
    }
    forms = {name: by_type[kind] for name, kind in FIELD_TYPES.items() if kind in by_type}
    forms["info"] = lambda info: of_lanes(info, of_info, is_info=True)
    return RowLayout.of(**{name: form(getattr(step, name)) for name, form in forms.items()})
