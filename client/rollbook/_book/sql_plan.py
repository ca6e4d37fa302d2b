"""Which tables, columns and rows a query can need, from DuckDB's own parse of it.

This only spares reading: whatever is not understood here is read whole, and DuckDB applies every condition again.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import duckdb
import pyarrow as pa

from rollbook._book.sql_runs import TableUse, joined_runs
from rollbook._book.sql_tree import Node, alias, joined, nodes_of, outside_subqueries, required
from rollbook._protocol.tables import TABLES
from rollbook._store.schemas import table_schema

_BY_ID = pa.schema({"run": pa.string()})
_BY_ID_OR_NAME = _BY_ID.append(pa.field("name", pa.string()))
_CATALOG = {"information_schema", "duckdb_columns", "duckdb_views"}

# Any other table function may take a table's name, or SQL as text, and the parse would not show that as a use.
_READS_NO_TABLE = re.compile(r"range|generate_series|unnest|json_each|json_tree|read_(csv|json|parquet)(_auto)?")


@dataclass
class TableNeeds:
    columns: list[str]  # empty for all
    values: dict[str, list[Any]]  # rows are needed only if each of these columns has one of these values
    scanned_once: bool = False  # for certain
    uses: list[TableUse] = field(default_factory=list)  # empty if they are not understood


@dataclass
class Plan:
    tables: dict[str, TableNeeds]
    # If the query sees only the runs with certain ids or names: those, under "run" and "name".
    runs: dict[str, list[str]] | None = None


def plan_of(connection: duckdb.DuckDBPyConnection, query: str) -> Plan:
    words = set(re.findall(r"\w+", query.lower()))
    if words & _CATALOG or re.match(r"\W*(show\s+(all\s+)?tables|show|describe)\W*$", query, re.IGNORECASE):
        return Plan({table: TableNeeds([], {}) for table in TABLES})
    copied = re.fullmatch(r"\s*copy\s*\(([^;]*)\)\s*to\s+'[^;']*'[^;]*;?\s*", query, re.IGNORECASE)
    serialized = connection.execute("select json_serialize_sql(?::varchar)", [copied[1] if copied else query])
    tree = json.loads(serialized.fetchall()[0][0])
    nodes = list(nodes_of(tree))
    if tree["error"] or any(node.get("type") == "SHOW_REF" and not node.get("query") for node in nodes):
        return Plan({table: TableNeeds([], {}) for table in TABLES if table in words})  # no SELECT
    functions = (node["function"] for node in nodes if node.get("type") == "TABLE_FUNCTION")
    if not all(_READS_NO_TABLE.fullmatch(function.get("function_name", "").lower()) for function in functions):
        return Plan({table: TableNeeds([], {}) for table in TABLES if table in words})
    selects = {id(table): node for node in nodes if "from_table" in node for table in joined(node["from_table"], False)}
    # DuckDB may turn any of these into a second scan of a table that the query names once.
    may_repeat = any(
        node.get("class") in ("WINDOW", "SUBQUERY") or node.get("type") == "PIVOT" or node.get("cte_map", {}).get("map")
        for node in nodes
    )
    by_table: dict[str, list[Node]] = {}
    for node in nodes:
        if node.get("type") == "BASE_TABLE":
            by_table.setdefault(node["table_name"].lower(), []).append(node)
    defined = {entry["key"].lower() for node in nodes for entry in node.get("cte_map", {}).get("map", ())}
    found = {}
    for table in TABLES:
        if uses := by_table.get(table):
            whole = any(id(use) not in selects or _takes_all(use, selects[id(use)], query) for use in uses)
            named = [name for name in table_schema(table).names if name in words] or ["run"]
            limits = [_limits(use, selects.get(id(use)), table_schema(table)) for use in uses]
            shared = [column for column in limits[0] if all(column in other for other in limits)]
            values = {column: [value for other in limits for value in other[column]] for column in shared}
            found[table] = TableNeeds([] if whole else named, values, scanned_once=len(uses) == 1 and not may_repeat)
            if "runs" not in defined and all(id(use) in selects for use in uses):
                found[table].uses = [TableUse(use, selects[id(use)]) for use in uses]
    every = [use for table in ("runs", *TABLES) for use in by_table.get(table, ())]
    if "runs" in defined or any(id(use) not in selects for use in every):
        return Plan(found)
    return Plan(found, _only_runs([TableUse(use, selects[id(use)]) for use in every]))


def _only_runs(uses: list[TableUse]) -> dict[str, list[str]] | None:
    wanted: dict[str, list[str]] = {"run": [], "name": []}
    for use in uses:
        is_runs = use.table["table_name"].lower() == "runs"
        tied = [other.table for other in uses if any(one is use.table for one in joined_runs(other))] if is_runs else []
        limits = [_limits(table, use.select, _BY_ID) for table in (use.table, *tied)]
        limits += [
            _limits(table, use.select, _BY_ID_OR_NAME) for table in ([use.table] if is_runs else joined_runs(use))
        ]
        if (limit := next((item for own in limits for item in own.items()), None)) is None:
            return None
        wanted[limit[0]] += limit[1]
    return wanted


def _takes_all(table: Node, select: Node, query: str) -> bool:
    """Whether `select` may use columns of `table` that it does not name."""
    own = [part for name, part in select.items() if name not in ("from_table", "cte_map")]
    near = [*nodes_of(own), *outside_subqueries(select["from_table"])]
    return (
        bool(table.get("column_name_alias"))
        or any(node.get("class") in ("STAR", "POSITIONAL_REFERENCE") for node in near)
        # `steps.*` in a lateral subquery, or a function of the whole row, as `steps.to_json()`
        or re.search(rf'{re.escape(alias(table))}"?\s*\.\s*(\*|[\w"]+\s*\()', query, re.IGNORECASE) is not None
        or any(node.get("ref_type") == "NATURAL" for node in nodes_of(select["from_table"]))
        or any(
            [name.lower() for name in node.get("column_names", ())][-1:] == [alias(table)] for node in nodes_of(select)
        )
    )


def _limits(table: Node, select: Node | None, schema: pa.Schema) -> dict[str, list[Any]]:
    """The `column = constant` and `column IN (constants)` that every row of `table` must pass."""
    limits = {}
    for test in required(select, table) if select else ():
        sides = [test["left"], test["right"]] if test.get("type") == "COMPARE_EQUAL" else []
        column, *constants = (test["children"] if test.get("type") == "COMPARE_IN" else sides) or [{}]
        *qualifier, name = [name.lower() for name in column.get("column_names", [""])]
        if name in schema.names and qualifier in ([], [alias(table)]):
            values = [_constant(constant, schema.field(name).type) for constant in constants]
            if None not in values:
                limits[name] = values
    return limits


def _constant(node: Node, type: pa.DataType) -> str | int | None:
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
