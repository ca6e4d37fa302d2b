"""Turns the arguments of `Run.log` into values for the writer, and reports those that cannot be kept."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._base.arguments import as_number, nearest_step
from rollbook._base.times import now_micros
from rollbook._columns.column import Array
from rollbook._columns.plain import as_array_of_items, is_named_tuple
from rollbook._media.values import Media
from rollbook._writer.files.calls import log_media, new_header
from rollbook._writer.logged import CLOCK_OR_COUNT, GIVEN_STEP, Series
from rollbook._writer.session import Session

_LONGEST_VECTOR = 64


def log(session: Session, values: Any, step: Any) -> None:
    problems = session.problems
    try:
        at = session.clock.value if step is None else _steps(step)
        if (fields := _fields(values)) is None:
            raise ValueError(f"they came in a value of type {type(values).__name__}, and not in a dict by name")
    except ValueError as error:
        problems.lose("metrics", f"metrics were not recorded, because {error}", topic="log")
        return
    items: list[Any] = []
    series: list[Series] = []
    now, place = now_micros(), CLOCK_OR_COUNT if step is None else GIVEN_STEP
    try:
        for name, value in _flattened(fields, "", (id(values),)):
            try:
                if isinstance(value, Media):
                    if not isinstance(at, int):
                        raise ValueError(f"a {type(value).__name__} takes one step, and not an array of them")
                    log_media(session, new_header(problems.name(name, "a name"), at, step is None, now), value)
                elif isinstance(at, int):
                    for suffix, number in _at_one_step(value):
                        items += (problems.name(name + suffix, "a metric's name"), at, place, number, now)
                else:
                    for suffix, numbers in _at_each_step(value, len(at)):
                        times = np.broadcast_to(now, len(at))
                        series.append(Series(problems.name(name + suffix, "a metric's name"), at, numbers, times))
            except ValueError as error:
                problems.lose("metrics", f"the metric {name!r} was not recorded, because {error}", topic=f"log {name}")
    finally:
        session.writer().log(items, series)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The entries of a mapping, of a named tuple, or of a dataclass such as a `Summary`."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _flattened(values: Mapping[Any, Any], prefix: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        fields = None if isinstance(value, (float, int)) else _fields(value)
        if fields is not None and id(value) not in parents and len(parents) < limits.NESTING:
            yield from _flattened(fields, f"{prefix}{key}/", (*parents, id(value)))
        elif isinstance(value, (list, tuple)) and value and isinstance(value[0], Media):
            yield from ((f"{prefix}{key}/{index}", item) for index, item in enumerate(value))
        elif value is not None:
            yield f"{prefix}{key}", value


def _steps(step: Any) -> int | Array:
    if not _is_array(step):
        return nearest_step(step)
    steps = _numbers(step, "step")
    if steps.ndim > 1 and steps.size != 1:
        raise ValueError(f"step has the shape {steps.shape}: pass one step, or a flat array of them")
    if not (np.abs(exact := steps.astype(np.float64)) < 2**62).all():
        raise ValueError("step holds a value that is no step: pass numbers below 2**62")
    if steps.dtype.kind == "f":  # rounded as `nearest_step` does
        steps = np.where(exact == np.floor(exact), exact, np.floor(exact + 0.5))
    return steps.astype(np.int64).ravel()


def _at_one_step(value: Any) -> list[tuple[str, float]]:
    """Each number of `value`, with what it adds to the name."""
    if not _is_array(value):
        return [("", as_number(value))]
    numbers = _numbers(value, "it")
    if numbers.ndim > 1 and numbers.size != 1:
        raise ValueError(f"it has the shape {numbers.shape}, and one step takes a number or a vector")
    if numbers.size > _LONGEST_VECTOR:
        raise ValueError(
            f"it has {numbers.size:,} numbers, and a vector may have {_LONGEST_VECTOR}; "
            "log their mean, or pass as step= an array with a step for each"
        )
    return list(zip(_suffixes(numbers.size), map(float, numbers.flat), strict=True))


def _at_each_step(value: Any, count: int) -> list[tuple[str, Array]]:
    """Each column of `value`, which has a row for each of `count` steps, with what it adds to the name."""
    numbers = _numbers(value, "it") if _is_array(value) else np.array(as_number(value))
    if len(rows := np.atleast_1d(numbers)) != count:
        found = f"has the shape {numbers.shape}" if numbers.ndim else "is one number"
        raise ValueError(f"it {found}, and step has the length {count:,}; pass a value for each step")
    if rows.ndim > 2 or (rows.ndim == 2 and rows.shape[1] > _LONGEST_VECTOR):
        raise ValueError(
            f"it has the shape {rows.shape}, and each step takes a number or a vector of up to {_LONGEST_VECTOR}; "
            "log a mean over the other axes"
        )
    columns = np.atleast_2d(rows.T).astype(np.float64, copy=False)
    return list(zip(_suffixes(len(columns)), columns, strict=True)) if count else []


def _suffixes(count: int) -> list[str]:
    return [""] if count == 1 else [f"/{index}" for index in range(count)]


def _is_array(value: Any) -> bool:
    return isinstance(value, (list, tuple, range)) or bool(getattr(value, "ndim", 0))


def _numbers(value: Any, subject: str) -> Array:
    """A NumPy copy of an array of real numbers. `subject` is what a message calls it."""
    try:
        numbers = as_array_of_items(value)
    except Exception as error:  # a ragged list, a traced array, or whatever else a foreign `__array__` dislikes
        raise ValueError(f"{subject} cannot be read as an array ({type(error).__name__})") from None
    if numbers is None or numbers.dtype.kind not in "biuf":
        raise ValueError(f"{subject} is a value of type {type(value).__name__} that holds more than real numbers")
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError(f"{subject} has masked entries; leave those out")
    return numbers
