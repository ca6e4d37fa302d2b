"""What this worker remembers of the episodes of runs that have ended, since turning a page asks for it again."""

from rollbook._base.limits import MIB
from rollbook.analysis._memory import RunMemory

remembered = RunMemory(128 * MIB).remembered
