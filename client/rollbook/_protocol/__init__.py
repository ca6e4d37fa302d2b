"""Columns as the messages in `rollbook.v1`, and the checks on those that arrive."""
