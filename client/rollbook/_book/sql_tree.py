"""Finds its way in DuckDB's parse of a query."""

from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]


def nodes_of(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from nodes_of(child)


def joined(source: Node | None, inner_only: bool) -> Iterator[Node]:
    """The tables of a FROM clause."""
    if source and source.get("type") == "BASE_TABLE":
        yield source
    elif source and source.get("type") == "JOIN":
        is_inner = source["join_type"] == "INNER" and source["ref_type"] in ("REGULAR", "CROSS")
        if is_inner or not inner_only:
            yield from joined(source["left"], inner_only)
            yield from joined(source["right"], inner_only)


def alias(table: Node) -> str:
    return str(table.get("alias") or table["table_name"]).lower()


def outside_subqueries(tree: Any) -> Iterator[Node]:
    """The nodes that see the same tables as `tree`. A subquery with a FROM clause sees its own."""
    if isinstance(tree, dict):
        if (tree.get("from_table") or {}).get("type", "EMPTY") != "EMPTY":
            return
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from outside_subqueries(child)


def required(select: Node, table: Node) -> list[Node]:
    """The conditions in the WHERE clause that every row must pass to which `table` contributes."""
    if table.get("column_name_alias") or any(node.get("sample") for node in nodes_of(select)):
        return []
    if not any(other is table for other in joined(select["from_table"], True)):
        return []
    return conjuncts(select.get("where_clause"))


def conjuncts(test: Node | None) -> list[Node]:
    return [] if not test else test["children"] if test.get("type") == "CONJUNCTION_AND" else [test]
