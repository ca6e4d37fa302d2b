"""Statistics, tables, figures and files made from stored runs."""

# ruff: noqa: E402

from rollbook._base.extras import require_whole as _require_whole

_require_whole("rollbook.analysis")

from rollbook.analysis._compare import compare
from rollbook.analysis._curves import curves
from rollbook.analysis._dataframe import to_dataframe
from rollbook.analysis._diff.difference import Difference
from rollbook.analysis._diff.runs import diff
from rollbook.analysis._improvement import probability_of_improvement
from rollbook.analysis._jsonl import to_jsonl
from rollbook.analysis._lives import lives
from rollbook.analysis._plot import plot
from rollbook.analysis._profile import performance_profile
from rollbook.analysis._ray import to_ray
from rollbook.analysis._score_matrix import score_matrix
from rollbook.analysis._teams import team_report

__all__ = [
    "Difference",
    "compare",
    "curves",
    "diff",
    "lives",
    "performance_profile",
    "plot",
    "probability_of_improvement",
    "score_matrix",
    "team_report",
    "to_dataframe",
    "to_jsonl",
    "to_ray",
]
