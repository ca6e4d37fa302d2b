"""Functions that write values of a form as bytes, for the step buffer where there is no compiled code.

Each is made from source, as a dataclass's methods are, since a walk over the form would cost three times as much. No
recorded value is part of that source: keys and shapes reach the function as constants, by name.
"""

import struct
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rollbook._capture.forms import DICTS, PYTHON_SCALARS, REALS, Form, FormKind
from rollbook._capture.row_layout import ABSENT, ASIDE, HEAD, IN_ROW

# A packer gives None, or raises one of these, for a value that does not have its form.
UNFIT = (TypeError, OverflowError, struct.error)
Packer = Callable[..., bytes | None]


@lru_cache(256)
def value_packer(form: Form) -> Packer:
    source = _Source()
    source.add(form, "value")
    return source.function("value", "")


class RowPackers(dict[int, Packer]):
    """By the mask of what goes aside: from a count of steps, a key and the fields of a `Call` to a whole row."""

    def __init__(self, forms: Sequence[Form]) -> None:
        self._forms = forms

    def __missing__(self, is_aside: int) -> Packer:
        return self.setdefault(is_aside, _row_packer(self._forms, is_aside))


@lru_cache(256)
def _row_packer(forms: Sequence[Form], is_aside: int) -> Packer:
    source, names = _Source(), [f"field{number}" for number in range(len(forms))]
    source.arguments += ["clock", f"{source.constant(time.time)}()", "key"]
    for field, (form, name) in enumerate(zip(forms, names, strict=True)):
        if is_aside >> field & 1:
            source.formats.append(f"B{form.size}x")
            source.arguments.append(f"{ABSENT} if {name} is None else {ASIDE}")
            continue
        source.formats.append("B")
        source.arguments.append(str(IN_ROW if form.size else ABSENT))
        if form.size:
            source.add(form, name)
        elif form.kind is not FormKind.IGNORED:
            is_empty = f"type({name}) is dict and not {name}" if form == Form(FormKind.DICT) else "False"
            source.require(f"{name} is None or {is_empty} or {source.constant(value_packer(form))}({name}) == b''")
    return source.function(", ".join(["clock", "key", *(f"{name}=None" for name in names)]), HEAD.format[1:])


class _Source:
    def __init__(self) -> None:
        self.formats: list[str] = []
        self.arguments: list[str] = []  # of `struct.pack`
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        self._constants[name := f"constant{len(self._constants)}"] = value
        return name

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def add(self, form: Form, name: str) -> None:
        """Check and pack the variable of that name."""
        kind, dtype, constant = form.kind, form.dtype, self.constant
        if kind is FormKind.NOTHING:
            self.require("False")
        elif kind is FormKind.ARRAY:
            self.require(f"type({name}) is {constant(np.ndarray)} and {name}.shape == {constant(form.shape)}")
            self.require(f"{name}.dtype is {constant(dtype)} or {name}.dtype == {constant(dtype)}")
            self._add_bytes(form, f"{name}.tobytes()")
        elif dtype is not None:
            alike = {dtype.type, *(python for python, own in PYTHON_SCALARS.items() if own == dtype)}
            self.require(f"type({name}) in {constant(REALS if kind is FormKind.NUMBER else alike)}")
            code = dtype.char if dtype.kind in "bf" else {1: "b", 2: "h", 4: "i", 8: "q"}[dtype.itemsize]
            self.formats.append(code.upper() if dtype.kind == "u" else code)
            self.arguments.append(name)
        elif kind is FormKind.FLAGS and form.parts[0].kind is FormKind.SCALAR:
            self.add(form.parts[0], name)
        elif kind in (FormKind.FLAGS, FormKind.FALSE_FLAGS):
            none_set, pack = constant(bytes(form.size)), constant(value_packer(form.parts[0]))
            self._lines.append(f"{name} = {none_set} if {name} is False else {pack}({name})")
            self.require(f"{name} is not None" if kind is FormKind.FLAGS else f"{name} == {none_set}")
            self._add_bytes(form, name)
        elif kind is FormKind.LIST:
            self.require(f"type({name}) is list and len({name}) == {form.shape[0]}")
            self._add_bytes(form, f"b''.join(map({constant(value_packer(form.parts[0]))}, {name}))")
        elif kind is not FormKind.IGNORED:
            self._add_parts(form, name)

    def function(self, parameters: str, first_formats: str) -> Packer:
        pack = self.constant(struct.Struct("=" + first_formats + "".join(self.formats)).pack)
        body = [*self._lines, f"return {pack}({', '.join(self.arguments)})"]
        exec("\n    ".join([f"def pack({parameters}):", *body]), self._constants)
        packer: Packer = self._constants["pack"]
        return packer

    def _add_bytes(self, form: Form, expression: str) -> None:
        self.formats.append(f"{form.size}s")
        self.arguments.append(expression)

    def _add_parts(self, form: Form, name: str) -> None:
        parts, is_dict = [f"{name}_{number}" for number in range(len(form.parts))], form.kind is FormKind.DICT
        if is_dict:
            self.require(f"type({name}) in {self.constant(DICTS)} and [*{name}] == {self.constant([*form.keys])}")
            self.require(f"{{*map(type, {name})}} <= {self.constant({str})}")  # an enum's member may equal a text
        else:
            self.require(f"type({name}) is {self.constant(form.container)} and len({name}) == {len(parts)}")
        self._lines.append(f"[{', '.join(parts)}] = {name}{'.values()' if is_dict else ''}")
        for part, part_name in zip(form.parts, parts, strict=True):
            self.add(part, part_name)
