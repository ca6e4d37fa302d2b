"""Spares the sealing thread the cost of new memory for each batch."""

import numpy as np

from rollbook._base.limits import MIB


def keep_freed_memory() -> None:
    """Have glibc reuse what a batch frees, where it would return it to the kernel and pay for each page again.

    It raises its thresholds for that to the largest block that has been freed, and to twice as much. So this block,
    which is never touched, does what any array of its size would do. It overrides no setting of the user's.
    """
    np.empty(12 * MIB, np.uint8)
