"""Loggers for other libraries: `marlax.Tracer`, `rllib.callback` and `sb3.Callback`. Each loads on first use."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("marlax", "rllib", "sb3"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
