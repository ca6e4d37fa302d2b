"""Keeps an env's attributes where they were before it was wrapped."""

from typing import Any, ClassVar

from rollbook._wrappers.layers import RECORDER_ATTRIBUTE


class Passthrough:
    """Reads and sets on the wrapped env whatever the wrapper does not have itself.

    A wrapper sets all its own attributes in `__init__`, and its recorder last.
    """

    _rollbook_inner: ClassVar[str] = "env"  # the attribute that holds the wrapped env

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` look for special methods, even on an empty instance, and must not find the env's.
        if name.startswith("__") or self._rollbook_inner not in self.__dict__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.__dict__[self._rollbook_inner], name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        # A method is patched where it was read, or a patch that calls the original would call itself.
        if RECORDER_ATTRIBUTE not in own or name in own or callable(getattr(type(self), name, None)):
            object.__setattr__(self, name, value)
        else:
            setattr(own[self._rollbook_inner], name, value)
