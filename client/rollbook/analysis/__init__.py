"""Statistics, tables, figures and files made from stored runs."""

from rollbook.analysis._curves import compare, curves
from rollbook.analysis._dataframe import to_dataframe
from rollbook.analysis._jsonl import to_jsonl
from rollbook.analysis._lives import lives
from rollbook.analysis._teams import team_report

__all__ = ["compare", "curves", "lives", "team_report", "to_dataframe", "to_jsonl"]
