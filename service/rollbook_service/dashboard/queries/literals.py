"""Reads a state as Python prints it. Nothing in the text is evaluated."""

import ast
import math
from typing import Any

from rollbook._columns import codec

_MOST_CHARACTERS = 100_000
_NAMES = {"nan": math.nan, "inf": math.inf, "True_": True, "False_": False}
_NUMPY = ("np", "numpy")


def state_json(text: str) -> str | None:
    """The JSON under which that state is stored, or None if the text is no value."""
    try:
        return codec.dumps_key(_value(ast.parse(text[:_MOST_CHARACTERS].strip(), mode="eval").body))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _value(node: ast.expr) -> Any:
    """A bare word is text, and so is an Enum's member, which is stored by its name."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return _NAMES.get(name, name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand)
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            return tuple(map(_value, parts))
        case ast.Call(func=ast.Attribute(value=ast.Name(id=module)), args=[scalar]) if module in _NUMPY:
            return _value(scalar)
        case ast.Call(func=ast.Name(id="frozenset"), args=[ast.Set(elts=parts)]):
            return frozenset(map(_value, parts))
        case ast.Call(func=ast.Name(id="frozenset"), args=[]):
            return frozenset()
        case ast.Call(args=[], keywords=fields):  # a named tuple
            return tuple(_value(field.value) for field in fields)
    return ast.literal_eval(node)
