"""What a table says of itself beside its numbers, so that `plot` can write it on the figure."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbook._columns.column import Array
from rollbook._measures.envs import value_name
from rollbook.analysis._groups import Label


class Caption(NamedTuple):
    """Of one group's rows, or of a whole table that has no groups."""

    group: Label = None
    differing: Sequence[str] = ()  # the keys in which its runs differ, though they are taken for seeds
    interrupted: int = 0  # episodes
    lost: int = 0  # lives of which a reward could not be kept
    # Of each line: its team, its task if tasks have a line each, its number of runs and its final value.
    finals: Sequence[tuple[str | None, Label, int, float | None]] = ()
    partial_bins: int = 0  # left out of a suite's curve because a task has no value in them


def with_captions(table: pa.Table, captions: Sequence[Caption], **described: Any) -> pa.Table:
    """They are the schema's metadata, which outlasts a filter and stays out of the columns."""
    described["captions"] = json.dumps(captions)
    return table.replace_schema_metadata({f"rollbook.{name}": str(value) for name, value in described.items()})


def captions_of(table: pa.Table) -> list[Caption]:
    """Those of the groups that the table still has."""
    named = [name for name in ("group", "other") if name in table.column_names]
    groups = {group for name in named for group in table[name].to_pylist()} if "group" in named else {None}
    captions = (Caption(*fields) for fields in json.loads(described(table, "captions") or "[]"))
    return [caption for caption in captions if caption.group in groups]


def described(table: pa.Table, name: str) -> str:
    return str((table.schema.metadata or {}).get(f"rollbook.{name}".encode(), b"").decode())


def with_value_names(table: pa.Table, plain: str, has_plain: Array, has_transformed: Array) -> pa.Table:
    """If any row holds a transformed reward, add the column `metric`, which says what each row's value is."""
    if not has_transformed.any():
        return table
    names = pa.array([value_name(plain, kinds) for kinds in ([False], [True], [False, True])])
    return table.append_column("metric", names.take(np.where(has_transformed, 1 + has_plain, 0)))
