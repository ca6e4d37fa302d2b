"""Loads the optional C modules. Each stands in for Python that stores the same, more slowly."""

import contextlib
import importlib
import os
from typing import Any


def load(name: str) -> Any:
    """The module, or None if it was not built or ROLLBOOK_PURE_PYTHON is set."""
    if not os.environ.get("ROLLBOOK_PURE_PYTHON"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"rollbook.{name}")
    return None
