"""Keeps an env's attributes where they were before it was wrapped."""

from typing import Any, ClassVar

from rollbook._inspection.layers import own, own_recorder

_ABSENT = object()


class Passthrough:
    """Reads and sets on the wrapped env whatever the wrapper does not have itself.

    A wrapper sets all its own attributes in `__init__`, and its recorder last.
    """

    _rollbook_inner: ClassVar[str] = "env"  # the attribute that holds the wrapped env

    def __getattr__(self, name: str) -> Any:
        inner = own(self, self._rollbook_inner)
        # `copy` and `pickle` look for special methods, even on an empty instance, and must not find the env's.
        if inner is None or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        in_class = getattr(type(self), name, _ABSENT)
        # A method is patched where it was read, or a patch that calls the original would call itself.
        is_own = callable(in_class) or (in_class is _ABSENT and own(self, name, _ABSENT) is not _ABSENT)
        if is_own or own_recorder(self) is None:
            object.__setattr__(self, name, value)
        else:
            setattr(own(self, self._rollbook_inner), name, value)


class StandIn(Passthrough):
    """A wrapper that passes `isinstance` for its env's own class, for a library that tests for that."""

    _rollbook_inner = "_rollbook_env"
    _rollbook_env: Any

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._rollbook_env.__class__

    def __reduce__(self) -> tuple[Any, ...]:
        """The default would go by `__class__`."""
        return object.__new__, (type(self),), vars(self)
