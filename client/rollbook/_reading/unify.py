"""Gives pieces that were recorded with different types one schema."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from rollbook._base.errors import BadQuery
from rollbook._columns import codec
from rollbook._columns.combine import combine
from rollbook._columns.layout import NULL, Join, Layout, join_all
from rollbook._store.arrow import from_arrow, layout_of, to_arrow

OWNER_COLUMNS = ("run", "stream", "agent")


def recorded_layout(schema: pa.Schema, column: str) -> Layout:
    """The layout of a column of users' values. A part that is older than the column has only nulls there."""
    index = schema.get_field_index(column)
    return (layout_of(schema.field(index)) if index >= 0 else None) or NULL


def common_layout(column: str, by_owner: Mapping[tuple[str, ...], Iterable[Layout]]) -> Layout:
    """One layout for `column`, given those that each run, stream and agent has.

    Raises:
        BadQuery: There is none, and a filter would help.
    """
    owned = {owner: join_all(layouts, Join.WIDEN) for owner, layouts in by_owner.items()}
    everything = [layout for layouts in owned.values() for layout in layouts]
    joined = join_all(everything, Join.WIDEN)
    if len(joined) <= 1:
        return joined[0] if joined else NULL
    if any(len(layouts) > 1 for layouts in owned.values()):  # one agent's own values differ, as with a OneOf space
        return join_all(everything, Join.FORCE)[0]
    for depth, name in enumerate(OWNER_COLUMNS):
        groups: dict[str, list[Layout]] = {}
        for owner, layouts in owned.items():
            groups.setdefault(owner[depth], []).extend(layouts)
        types = {key: join_all(layouts, Join.WIDEN) for key, layouts in groups.items()}
        if all(len(found) == 1 for found in types.values()) or name == OWNER_COLUMNS[-1]:
            break
    examples = {found[0]: key for key, found in reversed(types.items())}
    listed = ", ".join(f"{layout.label} for {name} {key!r}" for layout, key in list(examples.items())[::-1][:4])
    first = next(iter(types))
    raise BadQuery(
        f"{column} has types that no one column can hold: {listed}. Add a filter such as "
        f"{name}={codec.id_value(first) if name == 'agent' else first!r}, or leave {column} out of the columns"
    )


def conform(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """`rows` in `schema`, whose layouts hold its values."""
    arrays = []
    for field in schema:
        array, target = rows[field.name], layout_of(field)
        if target is not None and (layout := recorded_layout(rows.schema, field.name)) != target:
            array = to_arrow(combine(target, [(0, from_arrow(array, layout))], len(array)), field.type)
        arrays.append(array)
    return pa.Table.from_arrays(arrays, schema=schema)
