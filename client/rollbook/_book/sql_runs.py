"""Which runs a query's conditions can match. DuckDB answers that, from those conditions alone and the table `runs`."""

import json
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import duckdb

from rollbook._book.sql_tree import Node, alias, conjuncts, joined, nodes_of, outside_subqueries, required

# These may give another value the second time.
_UNSTEADY = re.compile(r"random|uuid|nextval|currval|setseed|now|today|current_|timestamp$|error|^age$")


class TableUse(NamedTuple):
    """One mention of a table, and the SELECT in whose FROM clause it stands."""

    table: Node
    select: Node


def joined_runs(use: TableUse) -> list[Node]:
    """The mentions of `runs` that are joined to it by `run`, so that only rows with a match are left."""
    inner = list(joined(use.select["from_table"], True))
    if not any(table is use.table for table in inner) or any(table.get("column_name_alias") for table in inner):
        return []
    joins = list(_inner_joins(use.select["from_table"]))
    tests = [
        test
        for holder in (*joins, use.select)
        for test in conjuncts(holder.get("condition") or holder.get("where_clause"))
    ]
    compared = [
        {tuple(name.lower() for name in test[side].get("column_names", ())) for side in ("left", "right")}
        for test in tests
        if test.get("type") == "COMPARE_EQUAL"
    ]
    merged = [
        set(map(id, joined(join, True))) for join in joins if "run" in map(str.lower, join.get("using_columns", ()))
    ]
    return [
        table
        for table in inner
        if table is not use.table
        and table["table_name"].lower() == "runs"
        and (
            {(alias(table), "run"), (alias(use.table), "run")} in compared
            or any({id(table), id(use.table)} <= tables for tables in merged)
        )
    ]


def matching_ids(connection: duckdb.DuckDBPyConnection, uses: Sequence[TableUse]) -> set[str] | None:
    """The ids of the runs whose rows any of `uses` can let through. None for all."""
    columns, ids = [column[0] for column in connection.execute("from runs limit 0").description], set[str]()
    for use in uses:
        probes = [(use.table, ["run"]), *((table, columns) for table in joined_runs(use))]
        found = [
            own
            for table, known in probes
            for test in required(use.select, table)
            if _is_about(test, alias(table), known, columns) and (own := _passing(connection, test, table)) is not None
        ]
        if not found:
            return None
        ids |= set.intersection(*found)
    return ids if uses else None


def _inner_joins(source: Node) -> list[Node]:
    if source.get("type") != "JOIN" or source["join_type"] != "INNER" or source["ref_type"] not in ("REGULAR", "CROSS"):
        return []
    return [source, *_inner_joins(source["left"]), *_inner_joins(source["right"])]


def _is_about(test: Node, table: str, known: Collection[str], of_runs: Collection[str]) -> bool:
    """Whether it has only the `known` columns of that table, and subqueries of `runs` alone."""
    outside = set(map(id, outside_subqueries(test)))
    for node in nodes_of(test):
        source = node.get("from_table") or {"type": "EMPTY"}
        if source["type"] != "EMPTY" and (source.get("table_name", "").lower(), source["type"]) != (
            "runs",
            "BASE_TABLE",
        ):
            return False
        if _UNSTEADY.search(node.get("function_name", "").lower()):
            return False
        if node.get("class") in ("STAR", "POSITIONAL_REFERENCE") and id(node) in outside:
            return False
        if node.get("class") == "COLUMN_REF":
            *qualifier, name = (part.lower() for part in node["column_names"])
            if id(node) in outside and (name not in known or qualifier not in ([], [table])):
                return False
            if id(node) not in outside and (name not in of_runs or (qualifier == [table] and name not in known)):
                return False
    return True


def _passing(connection: duckdb.DuckDBPyConnection, test: Node, table: Node) -> set[str] | None:
    """None if the condition fails by itself, as when another guards it."""
    template = connection.execute("select json_serialize_sql('select run from runs as t where true')").fetchall()[0][0]
    probe = json.loads(template)
    select = probe["statements"][0]["node"]
    select["where_clause"], select["from_table"]["alias"] = test, alias(table)
    try:
        query = connection.execute("select json_deserialize_sql(?::json)", [json.dumps(probe)]).fetchall()[0][0]
        return {run for (run,) in connection.execute(query).fetchall()}
    except duckdb.Error:
        return None
