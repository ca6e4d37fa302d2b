"""Stand-ins for other libraries' loggers: `marlax.Tracer` and `sb3.Callback`. Each loads on first use."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("marlax", "sb3"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
