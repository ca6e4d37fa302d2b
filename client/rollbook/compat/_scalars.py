"""Picks the numbers out of what a trainer reports, which also holds text, lists, and arrays such as videos."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np


def scalars(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        name: scalars(value) if isinstance(value, Mapping) else value
        for name, value in values.items()
        if isinstance(value, (Mapping, Real))
        or (getattr(value, "shape", None) == () and not isinstance(value, np.flexible))
    }
