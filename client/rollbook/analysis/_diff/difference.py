"""The answer of `diff`, and its words."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

_MOST_CHARACTERS = 200
_BY_POLICY = "All before it agrees, so look at the policy: its seed, its weights or its arithmetic."
_BY_ENV = "The actions before it agree, so look at the env: its seed, its version or its wrappers."
_BY_LOOP = "The steps before it agree, so look at where the loop resets the env."
_CAUSES = {
    **dict.fromkeys(("action", "extras"), _BY_POLICY),
    **dict.fromkeys(("obs", "final_obs", "reward", "reward_vector", "terminated", "truncated", "agent"), _BY_ENV),
    **dict.fromkeys(("reset", "lane"), _BY_LOOP),
}


@dataclass(frozen=True, eq=False)
class Difference:
    """How two runs compare. The first is called A, and the second B.

    Attributes:
        kind: `value` if they part. `longer` if they agree until one ends. `incomplete` if no difference was found, but
            not all could be compared. `diff` gives None in place of `same`.
        longer: `a` or `b`, if the kind is `longer`. The place is then that of its first further step.
        stream, episode, t, lane, agent: The place in A. `stream` is an id, and `t` is None if the steps were not kept.
        step: About where that lies on the run's clock.
        column: Which value differs.
        path: The column with the keys within it, as `obs/image`.
        a, b: The values at `path`, or None for a run that has none.
        element: In arrays of one shape, the index of the first element that differs.
        setup: For each entry of the set-up that differs, its value in A and in B.
        steps_compared: How many rows of `steps` were compared before the answer was certain.
        notes: What was not compared, and why.
    """

    kind: Literal["value", "longer", "incomplete", "same"]
    longer: Literal["a", "b"] | None = None
    stream: str | None = None
    stream_name: str | None = None
    episode: int | None = None
    t: int | None = None
    lane: int | None = None
    agent: Hashable = None
    step: int | None = None
    column: str | None = None
    path: str | None = None
    a: Any = None
    b: Any = None
    element: tuple[int, ...] | None = None
    detail: str | None = None
    setup: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    steps_compared: int = 0
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join(lines_of(self))


def lines_of(found: Difference) -> list[str]:
    lines = _verdict(found) + [f"Note: {note}." for note in found.notes]
    if not found.setup:
        return [*lines, "Nothing that was recorded of their set-up differs."]
    entries = (f"  {key}: {_brief(a)} in A, {_brief(b)} in B" for key, (a, b) in found.setup.items())
    return [*lines, "Their set-up differs:", *entries]


def _verdict(found: Difference) -> list[str]:
    steps = f"{found.steps_compared:,} step{'' if found.steps_compared == 1 else 's'}"
    if found.kind == "same":
        return [f"The runs are the same in all {steps}."]
    if found.kind == "incomplete" and not found.steps_compared:
        return ["No steps could be compared."]
    if found.kind == "incomplete":
        return [f"The runs agree in the {steps} that could be compared."]
    if found.longer is not None:
        return [f"The runs agree in {steps}, and {found.longer.upper()} is only longer: it goes on at {_place(found)}."]
    lines = [f"The runs part at {_place(found)}.", f"  {found.path}: {found.detail}"]
    for name, value in (("A", found.a), ("B", found.b)):
        if found.element is None:
            lines.append(f"  {name}: {_brief(value)}")
        else:
            element = f"{list(found.element)} is {np.asarray(value)[found.element]!s}"
            lines.append(f"  {name}: {element} in {_brief(value)}")
    is_absent = found.column in ("obs", "action", "extras") and (found.a is None or found.b is None)
    if is_absent or found.column in ("info", "reset_info"):
        return [*lines, f"If that is to be expected, ignore {found.path} to look further."]
    return [*lines, _CAUSES[found.column]] if found.column in _CAUSES else lines


def _place(found: Difference) -> str:
    parts = [f"stream {found.stream_name!r}", f"episode {found.episode}"]
    parts += [f"t {found.t}"] * (found.t is not None) + [f"lane {found.lane}"] * (found.lane is not None)
    parts += [f"agent {found.agent!r}"] * (found.agent not in (None, "agent"))
    return ", ".join(parts) + ("" if found.step is None else f" (near step {found.step:,})")


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 12:
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, np.ndarray):
        text = " ".join(np.array2string(value, separator=", ", floatmode="unique").split())
    else:
        text = "nothing" if value is None else str(value) if isinstance(value, np.generic) else repr(value)
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
