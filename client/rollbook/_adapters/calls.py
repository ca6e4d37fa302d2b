"""Reads a call to an env whatever its signature, so that a wrapper takes what the env itself takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollbook._episodes.flags import as_flag

NOT_GIVEN: Any = object()  # the default of a `step` whose action may come by name


def argument(arguments: Sequence[Any], keywords: Mapping[str, Any], place: int, name: str) -> Any:
    return keywords.get(name, arguments[place] if place < len(arguments) else None)


def seed_and_options(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, Any]:
    """Of a `reset`."""
    return argument(arguments, keywords, 0, "seed"), argument(arguments, keywords, 1, "options")


def positional(first: Any, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """The positional arguments that `step` was given."""
    return () if first is NOT_GIVEN else (first, *rest)


def action_of(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if arguments:
        return arguments[0]
    return keywords.get("action", keywords.get("actions", next(iter(keywords.values()), None)))


def obs_and_info(result: Any) -> tuple[Any, Any]:
    """Of a `reset`. Older envs return just the observation."""
    if type(result) is tuple and len(result) == 2 and type(result[1]) is dict:  # asking for a `Mapping` is slow
        return result
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    return (result[0], result[1]) if is_pair and isinstance(result[1], (Mapping, list, type(None))) else (result, None)


def is_set(flag: Any) -> bool:
    """An end flag as a recorder reads it. Pass the flag itself on, so that the recorder can warn if it is neither."""
    try:
        return flag is not False and as_flag(flag)
    except Exception:  # whatever a foreign array raises
        return False


def is_step(result: Any) -> bool:
    return isinstance(result, (tuple, list)) and len(result) == 5


ODD_STEP = "the env's step did not return Gymnasium's five values"
