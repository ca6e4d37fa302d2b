"""The *form* of a value: its type and its shape, down to each number in it. Values of one form take equal room."""

from __future__ import annotations

import enum
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rollbook._columns.batched import Lists, Shape
from rollbook._columns.column import Array
from rollbook._columns.infer import fits_a_record, fits_an_array
from rollbook._columns.plain import NATIVE_DTYPES, NUMBER_SCALARS, is_named_tuple

_MOST_BYTES = 65_536  # of a field. Beside more, the cost of setting it aside is as nothing
_MOST_DEPTH = 8
_MOST_PARTS = 256
_MOST_FORMS = 1024  # within one, which bounds the time that learning takes
PYTHON_SCALARS: dict[type, np.dtype[Any]] = {kind: np.dtype(kind) for kind in (bool, int, float)}
REALS = NUMBER_SCALARS | set(PYTHON_SCALARS)
DICTS = (dict, OrderedDict)


class FormKind(enum.IntEnum):
    NOTHING = 0  # no value has this form
    IGNORED = 1  # every value has it, and nothing is kept
    NUMBER = 2  # any real number, kept as a float64
    SCALAR = 3  # a number of one dtype
    ARRAY = 4
    DICT = 5
    TUPLE = 6
    LIST = 7  # of items that all have one form
    FLAGS = 8  # end flags in the form of its one part, or False for all
    FALSE_FLAGS = 9  # the same, if none is set


@dataclass(frozen=True)
class Form:
    kind: FormKind
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()  # of an array, or the length of a list
    parts: tuple[Form, ...] = ()
    keys: tuple[str, ...] = ()
    container: type | None = None  # of a tuple or a list
    by_lane: bool = False  # the first axis of the array or the list is the lanes

    @cached_property
    def size(self) -> int:
        """In bytes."""
        item_bytes = sum(part.size for part in self.parts) if self.dtype is None else self.dtype.itemsize
        return math.prod(self.shape) * item_bytes

    @cached_property
    def count(self) -> int:
        """Of this form and all within it."""
        return 1 + sum(part.count for part in self.parts)

    def flattened(self) -> list[tuple[int, int, int, int, Any]]:
        """For compiled code: this form, and then all within it."""
        within = [described for part in self.parts for described in part.flattened()]
        detail: Any = self.container or self.keys
        if self.dtype is not None:
            detail = {FormKind.NUMBER: REALS, FormKind.SCALAR: self.dtype.type}.get(self.kind)
            detail = detail or np.empty(self.shape, self.dtype)
        length = self.shape[0] if self.kind is FormKind.LIST else len(self.parts)
        return [(self.kind, self.size, length, self.count, detail), *within]

    def read(self, packed: Array) -> Any:
        """The batched value that holds `packed`, a contiguous array with the bytes of one value in each row."""
        count = len(packed)
        if not self.size:
            return None
        if self.dtype is not None:
            values = packed.view(self.dtype).reshape(count, *self.shape)
            return values.reshape(-1, *self.shape[1:]) if self.by_lane else values
        if self.kind is FormKind.LIST:
            items = self.parts[0].read(packed.reshape(count * self.shape[0], -1))
            numbers = items.array if isinstance(items, Lists) else items
            return items if self.by_lane else Lists(numbers.reshape(count, self.shape[0], *numbers.shape[1:]))
        parts, offset = [], 0
        for part in self.parts:
            parts.append(part.read(np.ascontiguousarray(packed[:, offset : offset + part.size])))
            offset += part.size
        if self.kind is FormKind.DICT:
            return {key: part for key, part in zip(self.keys, parts, strict=True) if part is not None}
        return parts[0] if self.container is None else tuple.__new__(self.container, parts)


NOTHING, IGNORED = Form(FormKind.NOTHING), Form(FormKind.IGNORED)
NUMBER, FLAG = Form(FormKind.NUMBER, np.dtype(np.float64)), Form(FormKind.SCALAR, np.dtype(bool))


def form_of(value: Any, depth: int = 0) -> Form:
    """That of one agent's action or observation, or of a value in its info. `NOTHING` unless it is all numbers."""
    kind = type(value)
    if kind in REALS:
        return Form(FormKind.SCALAR, np.dtype(kind))
    if kind is np.ndarray and value.dtype in NATIVE_DTYPES and value.size and fits_an_array(value.dtype, value.shape):
        return _checked(Form(FormKind.ARRAY, value.dtype, value.shape))
    if depth == _MOST_DEPTH or not isinstance(value, (dict, tuple, list)) or not value:
        return NOTHING
    if kind is list:
        item = form_of(value[0], depth + 1)
        return list_form(len(value), item) if item.kind in (FormKind.SCALAR, FormKind.LIST) else NOTHING
    if isinstance(value, dict):
        return _dict_form(value, lambda _, part: form_of(part, depth + 1))
    is_tuple = kind is tuple or (isinstance(value, tuple) and is_named_tuple(value))
    if is_tuple and len(value) <= _MOST_PARTS and _fits_a_record(kind):
        return _with_parts(Form(FormKind.TUPLE, container=kind), (form_of(part, depth + 1) for part in value))
    return NOTHING


def info_form(info: Any, kept_keys: Collection[Any] | None) -> Form:
    """That of a dict of which only `kept_keys` are recorded, or all if that is None."""
    info = {} if info is None else info
    return _dict_form(info, lambda key, part: form_of(part, 1) if kept_keys is None or key in kept_keys else IGNORED)


def list_form(length: int, item: Form, *, by_lane: bool = False) -> Form:
    return _checked(Form(FormKind.LIST, shape=(length,), parts=(item,), container=list, by_lane=by_lane))


def flags_form(part: Form, *, takes_ends: bool) -> Form:
    return _checked(Form(FormKind.FLAGS if takes_ends else FormKind.FALSE_FLAGS, parts=(part,)))


def batch_form(form: Form, shape: Shape, *, is_info: bool = False) -> Form:
    """`form` as that of a value for all lanes. `NOTHING` unless each of its arrays begins with their axes."""
    if form.kind is FormKind.ARRAY:
        leading = shape.leading[:1] if is_info else shape.leading
        return replace(form, by_lane=True) if form.shape[: len(leading)] == leading else NOTHING
    if form.kind is FormKind.DICT or (form.kind is FormKind.TUPLE and not is_info):
        return _with_parts(form, (batch_form(part, shape, is_info=is_info) for part in form.parts))
    return form if form is IGNORED else NOTHING


def _dict_form(value: Any, part_form: Callable[[str, Any], Form]) -> Form:
    if type(value) not in DICTS or len(value) > _MOST_PARTS or not set(map(type, value)) <= {str}:
        return NOTHING
    return _with_parts(Form(FormKind.DICT, keys=tuple(value)), (part_form(key, part) for key, part in value.items()))


def _with_parts(form: Form, parts: Iterable[Form]) -> Form:
    """It looks at no more parts than it must, since a value may hold itself many times over."""
    taken, count = [], 0
    for part in parts:
        taken.append(part)
        if part is NOTHING or (count := count + part.count) > _MOST_FORMS:
            return NOTHING
    return _checked(replace(form, parts=tuple(taken)))


def _fits_a_record(kind: type) -> bool:
    return fits_a_record(getattr(kind, "_fields", ()), kind.__name__)


def _checked(form: Form) -> Form:
    return NOTHING if NOTHING in form.parts or form.size > _MOST_BYTES else form
