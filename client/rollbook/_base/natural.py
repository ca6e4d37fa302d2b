"""The order in which people expect names."""

import re
from typing import Any


def natural_key(text: str) -> tuple[list[Any], str]:
    """Puts `prey_9` before `prey_10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,100})", text))], text
