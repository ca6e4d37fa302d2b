"""Checks of single arguments, with messages that say what to pass."""

import math
import operator
import re
from numbers import Real
from typing import Any

from rollbook._base import limits


def is_unicode(text: str) -> bool:
    """False if `text` has a lone surrogate, which UTF-8 cannot hold."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def check_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {type(value).__name__}; pass a string")
    if not value or not is_unicode(value):
        raise ValueError(f"{name} must be valid text that is not empty, not {value!r}")
    if len(value.encode()) > limits.NAME_BYTES:
        raise ValueError(f"{name} has {len(value.encode()):,} bytes; the limit is {limits.NAME_BYTES:,}, so shorten it")
    return str.__str__(value)


def check_count(value: Any, name: str, least: int = 0) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        count = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= count < 2**62:
        raise ValueError(f"{name} must be a whole number from {least} to 2**62, not {count}")
    return count


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def check_share(value: Any, name: str, *, may_be_all: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (0 < float(value) < 1 or (may_be_all and float(value) == 1)):
        most = "at most" if may_be_all else "below"
        raise ValueError(f"{name} is a share, so it must be above 0 and {most} 1, not {value!r}")
    return float(value)


def check_flag(value: Any, name: str) -> bool:
    if value is not True and value is not False and type(value).__name__ not in ("bool", "bool_"):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def parse_size(text: str) -> int:
    """The bytes of a size as Kubernetes writes one, with or without a B. Raises `ValueError`."""
    if (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())) is None:
        raise ValueError(f"{text!r} is no size; write it as in 512MiB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def as_number(value: Any) -> float:
    """A real number, or anything whose `.item()` is one, as a float.

    Raises:
        ValueError: It is neither.
    """
    try:
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, (str, bytes)):
            raise TypeError
        return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        shape = f" of shape {tuple(value.shape)}" if getattr(value, "shape", None) else ""
        raise ValueError(f"it is not one number, but a value of type {type(value).__name__}{shape}") from None


def as_step(value: Any) -> int:
    """A whole number, which may be given as a float or a tensor."""
    number = _small_number(value)
    if number is None or number != int(number):
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def nearest_step(value: Any) -> int:
    """A position on the clock. One halfway between two steps takes the later, so that 0.5, 1.5 and 2.5 stay apart."""
    if (number := _small_number(value)) is None:
        raise ValueError(f"{value!r} is no step: pass a number below 2**62")
    return int(number) if number == int(number) else math.floor(number + 0.5)


def _small_number(value: Any) -> float | None:
    try:
        number = value.item() if hasattr(value, "item") else value
    except (TypeError, ValueError, RuntimeError):
        return None
    return number if isinstance(number, (int, float)) and abs(number) < 2**62 else None


def check_timeout(seconds: Any) -> float | None:
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) >= 0):
        raise ValueError(f"timeout must be a number of seconds, or None for no limit, not {seconds!r}")
    return None if seconds is None or float(seconds) > 1e9 else float(seconds)
