"""A stand-in for MARLAX's tracer: change the import, and frames and Q-tables go to Rollbook.

from rollbook.compat.marlax import Tracer
"""

from rollbook.compat.marlax._tracer import Tracer

__all__ = ["Tracer"]
