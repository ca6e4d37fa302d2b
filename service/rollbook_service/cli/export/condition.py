"""Which columns a `--where` speaks of, from DuckDB's own parse of it."""

import json
from typing import Any

import duckdb

from rollbook._book.sql_tree import nodes_of


def columns_in(condition: str) -> tuple[set[str], set[str]]:
    """All that it names, and those that its own windows use. Both are empty if it is no SQL."""
    with duckdb.connect() as connection:
        parsed = connection.execute("select json_serialize_sql(?::varchar)", [f"select ({condition}\n)"]).fetchall()
    tree = json.loads(parsed[0][0])
    of_subqueries = {id(node) for outer in nodes_of(tree) for node in nodes_of(outer.get("subquery"))}
    windows = [node for node in nodes_of(tree) if node.get("class") == "WINDOW" and id(node) not in of_subqueries]
    return _named(tree), _named(windows)


def _named(tree: Any) -> set[str]:
    return {node["column_names"][-1].lower() for node in nodes_of(tree) if node.get("class") == "COLUMN_REF"}
