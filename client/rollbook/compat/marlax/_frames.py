"""Frames as columns, and how the values of `_log_frame` calls become them."""

import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook._base.arguments import is_unicode
from rollbook._columns.column import Array

# A frame in a flat list: these values, then each agent's reward, then each agent's x and y.
HEAD = ("step", "reward_loc", "activated", "collected", "terminated", "steps_without_reward")


@dataclass
class Frames:
    """Consecutive frames of one stream. Each array has an entry for each frame."""

    frame_idx: Array
    places: list[str]
    reward_loc: Array  # indexes `places`; -1 for None
    activated: Array
    collected: Array
    terminated: Array
    steps_without_reward: Array
    rewards: list[Array]  # one for each agent
    positions: list[tuple[Array, Array]]  # each agent's x and y

    def __len__(self) -> int:
        return len(self.frame_idx)


def frame_width(agents: int) -> int:
    return len(HEAD) + 3 * agents


def is_lasting(value: Any) -> bool:
    """Whether the caller cannot change it later, as it can a view of an array or a tensor."""
    return value is None or isinstance(value, (int, float, str, np.generic))


def lasting(value: Any) -> Any:
    """What `value` holds now. One that is no single value stays as it is, and `frames_of` refuses it."""
    try:
        return value if is_lasting(value) else value.item()
    except Exception:  # a foreign object may raise anything
        return value


def frames_of(flat: list[Any], agents: int, refuse: Callable[[str], None]) -> Frames:
    """The frames in `flat`. One that has a wrong value is left out, and `refuse` is told why."""
    width = frame_width(agents)
    try:
        return _columns(flat, agents)
    except (TypeError, ValueError, OverflowError, struct.error):
        mended: list[Any] = []
        for start in range(0, len(flat), width):
            try:
                mended += _mended(flat[start : start + width], agents)
            except ValueError as error:
                refuse(str(error))
        return _columns(mended, agents)


def _columns(flat: list[Any], agents: int) -> Frames:
    width = frame_width(agents)
    count = len(flat) // width

    def numbers(item: int, code: str) -> Array:
        # Twice as fast as NumPy's own conversion, which would also cut 1.5 to 1 and read text as a number.
        packed = struct.Struct(f"={count}{code}").pack(*flat[item::width])
        return np.frombuffer(packed, {"q": np.int64, "d": np.float64, "?": bool}[code])

    def flags(item: int) -> Array:
        if not set(flat[item::width]) <= {True, False}:
            raise ValueError
        return numbers(item, "?")

    locations = flat[1::width]
    places = sorted(set(locations) - {None})
    if not all(isinstance(place, str) and is_unicode(place) for place in places):
        raise ValueError
    codes = {None: -1} | {place: code for code, place in enumerate(places)}
    first_x = len(HEAD) + agents
    return Frames(
        frame_idx=numbers(0, "q"),
        places=list(map(str.__str__, places)),
        reward_loc=np.fromiter(map(codes.__getitem__, locations), np.int64, count),
        activated=flags(2),
        collected=flags(3),
        terminated=flags(4),
        steps_without_reward=numbers(5, "q"),
        rewards=[numbers(item, "d") for item in range(len(HEAD), first_x)],
        positions=[(numbers(item, "q"), numbers(item + 1, "q")) for item in range(first_x, width, 2)],
    )


def _mended(frame: list[Any], agents: int) -> list[Any]:
    """The same values in the types of their columns. Raises `ValueError` for one that its column cannot hold."""
    checks: list[Callable[[Any], Any]] = [_whole, _place, _flag, _flag, _flag, _whole]
    checks += [*[_number] * agents, *[_whole] * 2 * agents]
    names = [*HEAD, *["reward"] * agents, *["coordinate"] * 2 * agents]
    mended = []
    for name, check, value in zip(names, checks, frame, strict=True):
        try:
            mended.append(check(value.item() if hasattr(value, "item") else value))
        except Exception:  # a foreign object may raise anything
            raise ValueError(f"its {name} is {value!r:.80}, and must be {_WANTED[check]}") from None
    return mended


def _whole(value: Any) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    struct.pack("q", whole)
    return whole


def _number(value: Any) -> float:
    return float(struct.unpack("d", struct.pack("d", value))[0])


def _flag(value: Any) -> bool:
    return {True: True, False: False}[value]


def _place(value: Any) -> str | None:
    if value is not None and not is_unicode(str.__str__(value)):
        raise ValueError
    return None if value is None else str(value)


_WANTED: dict[Callable[[Any], Any], str] = {
    _whole: "a whole number that fits 64 bits",
    _number: "a number",
    _flag: "True or False",
    _place: "text or None",
}
