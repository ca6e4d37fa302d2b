"""Which tables, columns and rows a query can need, from DuckDB's own parse of it.

This only spares reading: whatever is not understood here is read whole, and DuckDB applies every condition again.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from rollbook._protocol.tables import TABLES
from rollbook._store.schemas import table_schema

_Node = dict[str, Any]
_CATALOG = {"information_schema", "duckdb_columns", "duckdb_views"}


@dataclass
class TableNeeds:
    columns: list[str]  # empty for all
    values: dict[str, list[Any]]  # rows are needed only if each of these columns has one of these values
    scanned_once: bool = False  # for certain


def needs(connection: duckdb.DuckDBPyConnection, query: str) -> dict[str, TableNeeds]:
    words = set(re.findall(r"\w+", query.lower()))
    if words & _CATALOG or re.match(r"\W*(show\s+(all\s+)?tables|show|describe)\W*$", query, re.IGNORECASE):
        return {table: TableNeeds([], {}) for table in TABLES}
    copied = re.fullmatch(r"\s*copy\s*\(([^;]*)\)\s*to\s+'[^;']*'[^;]*;?\s*", query, re.IGNORECASE)
    serialized = connection.execute("select json_serialize_sql(?::varchar)", [copied[1] if copied else query])
    tree = json.loads(serialized.fetchall()[0][0])
    nodes = list(nodes_of(tree))
    if tree["error"] or any(node.get("type") == "SHOW_REF" and not node.get("query") for node in nodes):
        return {table: TableNeeds([], {}) for table in TABLES if table in words}  # no SELECT
    if re.search(
        r"\bquery(_table)?\W*\(", query, re.IGNORECASE
    ):  # these take SQL as text, which the parse leaves alone
        return {table: TableNeeds([], {}) for table in TABLES if table in words}
    selects = {
        id(table): node for node in nodes if "from_table" in node for table in _joined(node["from_table"], False)
    }
    # DuckDB may turn any of these into a second scan of a table that the query names once.
    may_repeat = any(
        node.get("class") in ("WINDOW", "SUBQUERY") or node.get("type") == "PIVOT" or node.get("cte_map", {}).get("map")
        for node in nodes
    )
    found = {}
    for table in TABLES:
        uses = [node for node in nodes if node.get("type") == "BASE_TABLE" and node["table_name"].lower() == table]
        if uses:
            whole = any(id(use) not in selects or _takes_all(use, selects[id(use)], query) for use in uses)
            named = [name for name in table_schema(table).names if name in words] or ["run"]
            limits = [_limits(use, selects.get(id(use)), table_schema(table)) for use in uses]
            shared = [column for column in limits[0] if all(column in other for other in limits)]
            values = {column: [value for other in limits for value in other[column]] for column in shared}
            found[table] = TableNeeds([] if whole else named, values, scanned_once=len(uses) == 1 and not may_repeat)
    return found


def nodes_of(tree: Any) -> Iterator[_Node]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from nodes_of(child)


def _joined(source: _Node | None, inner_only: bool) -> Iterator[_Node]:
    """The tables of a FROM clause."""
    if source and source.get("type") == "BASE_TABLE":
        yield source
    elif source and source.get("type") == "JOIN":
        is_inner = source["join_type"] == "INNER" and source["ref_type"] in ("REGULAR", "CROSS")
        if is_inner or not inner_only:
            yield from _joined(source["left"], inner_only)
            yield from _joined(source["right"], inner_only)


def _alias(table: _Node) -> str:
    return str(table.get("alias") or table["table_name"]).lower()


def _outside_subqueries(tree: Any) -> Iterator[_Node]:
    """The nodes that see the same tables as `tree`. A subquery with a FROM clause sees its own."""
    if isinstance(tree, dict):
        if (tree.get("from_table") or {}).get("type", "EMPTY") != "EMPTY":
            return
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _outside_subqueries(child)


def _takes_all(table: _Node, select: _Node, query: str) -> bool:
    """Whether `select` may use columns of `table` that it does not name."""
    own = [part for name, part in select.items() if name not in ("from_table", "cte_map")]
    near = [*nodes_of(own), *_outside_subqueries(select["from_table"])]
    return (
        bool(table.get("column_name_alias"))
        or any(node.get("class") in ("STAR", "POSITIONAL_REFERENCE") for node in near)
        # `steps.*` in a lateral subquery, or a function of the whole row, as `steps.to_json()`
        or re.search(rf'{re.escape(_alias(table))}"?\s*\.\s*(\*|[\w"]+\s*\()', query, re.IGNORECASE) is not None
        or any(node.get("ref_type") == "NATURAL" for node in nodes_of(select["from_table"]))
        or any(
            [name.lower() for name in node.get("column_names", ())][-1:] == [_alias(table)] for node in nodes_of(select)
        )
    )


def _limits(table: _Node, select: _Node | None, schema: pa.Schema) -> dict[str, list[Any]]:
    """The `column = constant` and `column IN (constants)` that every row of `table` must pass."""
    if select is None or table.get("column_name_alias") or any(node.get("sample") for node in nodes_of(select)):
        return {}
    if not any(other is table for other in _joined(select["from_table"], True)):
        return {}
    where = select.get("where_clause") or {}
    limits = {}
    for test in where["children"] if where.get("type") == "CONJUNCTION_AND" else [where]:
        sides = [test["left"], test["right"]] if test.get("type") == "COMPARE_EQUAL" else []
        column, *constants = (test["children"] if test.get("type") == "COMPARE_IN" else sides) or [{}]
        *qualifier, name = [name.lower() for name in column.get("column_names", [""])]
        if name in schema.names and qualifier in ([], [_alias(table)]):
            values = [_constant(constant, schema.field(name).type) for constant in constants]
            if None not in values:
                limits[name] = values
    return limits


def _constant(node: _Node, type: pa.DataType) -> str | int | None:
    """The value of a literal that has the column's own type."""
    if "literal" in node:
        kind, value = node["literal"].get("kind"), node["literal"].get("text")
    elif node.get("class") == "CONSTANT":  # before DuckDB 2
        kind, value = node["value"]["type"]["id"], node["value"].get("value")
    else:
        return None
    if type == pa.string() and kind in ("STRING", "VARCHAR") and isinstance(value, str):
        return value
    is_small = pa.types.is_integer(type) and kind == "INTEGER" and re.fullmatch(r"\d{1,9}", str(value))
    return int(value) if is_small else None
