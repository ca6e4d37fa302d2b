"""One type for each value of the chosen lives, so that all batches are alike."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import BadQuery
from rollbook._columns import codec
from rollbook._columns.column import Array, Column
from rollbook._columns.layout import NULL, NUMERIC, Join, Kind, Layout, join_all
from rollbook._minibatches.lives import Lives
from rollbook._reading.run_tables import RunTables, scan_request
from rollbook._reading.source import Source
from rollbook._reading.transitions import regular
from rollbook._reading.unify import recorded_layout
from rollbook._store.arrow import from_arrow, to_numpy

_VALUES = {"steps": ("obs", "action", "extras"), "finals": ("obs",)}
_MOST_FILTER_VALUES = 10_000
_Owner = tuple[str, str, str]  # a run, a stream and an agent


@dataclass(frozen=True)
class ValueTypes:
    layouts: dict[str, Layout]  # of `obs`, `action` and `extras`, without those that no chosen life has
    sizes: dict[str, int]  # about the bytes of one value of each
    objectives: int  # of a reward, or 0 if that is a number


def value_types(source: Source, streams: Sequence[Lives]) -> ValueTypes:
    """Raises `BadQuery` if streams or agents differ in their spaces or in the objectives of their rewards."""
    layouts = _stored_layouts(source, streams)
    if layouts is None or any(map(_has_varying_shape, layouts.values())):
        layouts, sizes = _surveyed(source, streams)
    else:
        found = {name: _as_used(source, streams, name, layout) for name, layout in layouts.items()}
        layouts = {name: layout for name, (layout, _) in found.items()}
        sizes = {name: size for name, (_, size) in found.items()}
    return ValueTypes(
        {name: layout for name, layout in layouts.items() if layout != NULL}, sizes, _objectives(source, streams)
    )


def column_in(piece: pa.Table, name: str) -> Column:
    return from_arrow(piece[name], recorded_layout(piece.schema, name))


def _stored_layouts(source: Source, streams: Sequence[Lives]) -> dict[str, Layout] | None:
    """From the schemas of the parts. None if those disagree, which the chosen rows need not."""
    runs = dict.fromkeys(RunTables(source, lives.project, lives.run) for lives in streams)
    agents = {name for lives in streams for name in lives.agents.take(np.unique(lives.table["agent"])).to_pylist()}
    wanted = {"stream": [lives.stream for lives in streams], "agent": sorted(agents)}
    filters = {name: values for name, values in wanted.items() if len(values) <= _MOST_FILTER_VALUES}
    found: dict[str, list[Layout]] = {name: [] for name in _VALUES["steps"]}
    for table, names in _VALUES.items():
        try:
            schema = next(source.scan(scan_request(runs, table, names, filters))).schema
        except BadQuery:
            return None
        for name in names:
            found[name] = join_all([*found[name], recorded_layout(schema, name)], Join.WIDEN)
    if any(len(layouts) > 1 or (layouts and layouts[0].kind is Kind.CODED) for layouts in found.values()):
        return None
    return {name: layouts[0] if layouts else NULL for name, layouts in found.items()}


def _as_used(source: Source, streams: Sequence[Lives], name: str, layout: Layout) -> tuple[Layout, int]:
    """The layout without what only other lives in the same parts have, and the bytes of a value.

    It mostly takes one row group to see it all.
    """
    keys, size = set[str](), None
    pieces = (piece for lives in streams for piece, _ in lives.read(source, "steps", [name]))
    for piece in pieces if layout != NULL else ():
        if (column := column_in(piece, name).trimmed()).count:
            keys, size = keys | set(column.layout.keys), max(size or 0, _mean_bytes(column))
            if layout.kind is not Kind.INFO or keys >= set(layout.keys):
                break
    if size is None:
        return NULL, 0
    if layout.kind is Kind.INFO:
        used = [(key, field) for key, field in zip(layout.keys, layout.fields, strict=True) if key in keys]
        layout = Layout(Kind.INFO, keys=tuple(key for key, _ in used), fields=tuple(field for _, field in used))
    return layout, max(_fixed_bytes(layout), size * any(leaf.varies for leaf in _leaves(layout)))


def _surveyed(source: Source, streams: Sequence[Lives]) -> tuple[dict[str, Layout], dict[str, int]]:
    """From the values themselves, since agents whose shapes differ share a column in which the shape varies."""
    seen: dict[str, dict[_Owner, dict[Layout, None]]] = {name: {} for name in _VALUES["steps"]}
    sizes = dict.fromkeys(seen, 0)
    for lives in streams:
        for table, names in _VALUES.items():
            for piece, places in lives.read(source, table, names):
                agents = lives.table["agent"][places]
                for name in names:
                    column = column_in(piece, name)
                    sizes[name] = max(sizes[name], _mean_bytes(column))
                    for agent, layout in _layouts_by_agent(column, agents):
                        seen[name].setdefault(_owner(lives, agent), {})[layout] = None
    layouts = {name: _common(name, by_owner) for name, by_owner in seen.items()}
    return layouts, {name: max(size, _fixed_bytes(layouts[name])) for name, size in sizes.items()}


def _layouts_by_agent(column: Column, agents: Array) -> Iterable[tuple[int, Layout]]:
    whole = regular(column.trimmed())
    present = np.unique(agents[whole.rows]).tolist()
    if not _has_varying_shape(whole.layout):
        return ((agent, whole.layout) for agent in present)
    order = np.argsort(agents, kind="stable")
    edges = zip(*(np.searchsorted(agents[order], present, side) for side in ("left", "right")), strict=True)
    own = (regular(whole.take(order[start:stop]).trimmed()).layout for start, stop in edges)
    return zip(present, own, strict=True)


def _common(name: str, by_owner: dict[_Owner, dict[Layout, None]]) -> Layout:
    """Values may differ in shape or type only if one agent's own do, as with a Sequence or a OneOf space."""
    owned = {owner: join_all(layouts, Join.FORCE)[0] for owner, layouts in by_owner.items()}
    common = (join_all(owned.values(), Join.FORCE) or [NULL])[0]
    if name == "extras" or _loose_parts(common) <= max(map(_loose_parts, owned.values()), default=0):
        return common
    first, layout = next(iter(owned.items()))
    differing = (
        owner
        for owner, own in owned.items()
        if _loose_parts(join_all([layout, own], Join.FORCE)[0]) > max(_loose_parts(layout), _loose_parts(own))
    )
    other = next(differing, None)
    if other is None:
        return common
    raise _mismatch(name, {owner: _label(owned[owner]) for owner in (first, other)})


def _objectives(source: Source, streams: Sequence[Lives]) -> int:
    found: dict[int, _Owner] = {}
    for lives in streams:
        most = np.full(len(lives.agents), -1)
        np.maximum.at(most, lives.table["agent"], lives.table["objectives"])
        if len(unknown := lives[lives.table["objectives"] < 0]):
            for piece, places in unknown.read(source, "steps", ["reward", "reward_vector"]):
                lengths = to_numpy(pc.list_value_length(piece["reward_vector"]).fill_null(0))
                tells = (lengths > 0) | (to_numpy(piece["reward"].fill_null(0.0)) != 0)
                np.maximum.at(most, unknown.table["agent"][places[tells]], lengths[tells])
        for count in np.unique(most[most >= 0]).tolist():
            found.setdefault(count, _owner(lives, int(np.argmax(most == count))))
    if len(found) > 1:
        raise _mismatch("reward", {owner: f"{n} objectives" if n else "a number" for n, owner in found.items()})
    return next(iter(found), 0)


def _owner(lives: Lives, agent: int) -> _Owner:
    return lives.run, lives.stream, lives.agents[agent].as_py()


def _mismatch(name: str, labels: dict[_Owner, str]) -> BadQuery:
    (first, one), (second, other) = list(labels.items())[:2]
    depth = next(at for at in (2, 0, 1) if first[at] != second[at])
    column = ("run", "stream", "agent")[depth]
    shown = [codec.id_value(owner[2]) if column == "agent" else owner[depth] for owner in (first, second)]
    condition = "{} = '{}'".format(column, first[depth].replace("'", "''"))
    return BadQuery(
        f"{name} is {one} for {column} {shown[0]!r} and {other} for {column} {shown[1]!r}, and one batch cannot hold "
        f"both; choose one kind, as with where={condition!r}"
    )


def _label(layout: Layout) -> str:
    fields = ", ".join(f"{key}: {_label(field)}" for key, field in zip(layout.keys, layout.fields, strict=True))
    return f"{layout.label}({fields})" if fields else layout.label


def _leaves(layout: Layout) -> list[Layout]:
    return [leaf for field in layout.fields for leaf in _leaves(field)] if layout.fields else [layout]


def _has_varying_shape(layout: Layout) -> bool:
    return any(-1 in leaf.shape for leaf in _leaves(layout))


def _loose_parts(layout: Layout) -> float:
    """How much of a value is not of one type and shape. It rises with each join that loses either."""
    if layout.kind is Kind.CODED:
        return math.inf
    return sum(leaf.kind is Kind.CODED or -1 in leaf.shape for leaf in _leaves(layout))


def _fixed_bytes(layout: Layout) -> int:
    numeric = (leaf for leaf in _leaves(layout) if leaf.kind in NUMERIC and not leaf.varies)
    return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in numeric)


def _mean_bytes(column: Column) -> int:
    return column.nbytes // max(column.size, 1)
