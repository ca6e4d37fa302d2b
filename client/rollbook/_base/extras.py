"""Says what to install when a feature needs more than is there."""

import sys
from importlib.util import find_spec

from rollbook._base.errors import RollbookError


class NotInstalled(RollbookError, ImportError):
    """A feature needs an extra, or the whole of Rollbook where only the client is installed."""


def require_extra(feature: str, extra: str, *modules: str) -> None:
    """Raise `NotInstalled` unless all `modules`, which are top-level ones of `extra`, can be found. Imports none."""
    for module in modules:
        if find_spec(module) is None:
            remedy = f"install it with `pip install '.[{extra}]'` in a clone of Rollbook"
            raise NotInstalled(f"{feature} needs {module}, which is missing; {remedy}", name=module)


def require_whole(feature: str) -> None:
    """Raise `NotInstalled` unless the reader's libraries can be found. Imports none."""
    for module in ("pyarrow", "duckdb"):
        if find_spec(module) is None:
            raise NotInstalled(whole_needed(feature), name=module)


def whole_needed(feature: str) -> str:
    return (
        f"{feature} needs the whole of Rollbook, and only its client is installed; "
        "install it with `pip install .` in a clone of Rollbook"
    )


def absent_command() -> None:
    """The `rollbook` command of a client-only install, which warnings about the spool send people to."""
    elsewhere = ", or copy the spool to a machine that has it" if sys.argv[1:2] == ["sync"] else ""
    sys.exit(f"rollbook: {whole_needed('this command')}{elsewhere}")
