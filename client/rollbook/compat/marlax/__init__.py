"""A stand-in for MARLAX's tracer: change the import, and frames and Q-tables go to Rollbook.

from rollbook.compat.marlax import Tracer
"""

from rollbook._base.extras import require_whole as _require_whole

_require_whole("rollbook.compat.marlax")

from rollbook.compat.marlax._tracer import Tracer  # noqa: E402

__all__ = ["Tracer"]
