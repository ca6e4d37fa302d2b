"""`rollbook sql`."""

import csv
import decimal
import json
import sys
from collections.abc import Iterator
from typing import Any

import click
import pyarrow as pa

from rollbook import RollbookError
from rollbook._formats.strict_json import jsonable
from rollbook_service.cli import output
from rollbook_service.cli.options import json_option, open_book, project_option, superseded_option, url_option

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_ROWS_AT_ONCE = 4096


@click.command()
@click.argument("query")
@url_option
@project_option
@superseded_option
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(query: str, url: str | None, project: str | None, superseded: bool, as_json: bool, as_csv: bool) -> None:
    """Run a DuckDB query, here and never on a server.

    The tables are runs, steps, finals, episodes, streams, annotations, messages, metrics and qtables. A QUERY of -
    is read from standard input.
    """
    if as_json and as_csv:
        raise click.UsageError("--json and --csv cannot go together; choose one")
    query = sys.stdin.read() if query == "-" else query
    if not query.strip():
        raise click.UsageError("the query is empty; try 'select * from runs'")
    book = open_book(url, project)
    with output.progress("querying"):
        table = book.sql(query, superseded=superseded)
    if as_json:
        _print_json(table)
    elif as_csv:
        writer = csv.writer(sys.stdout)
        writer.writerow(map(_csv_cell, table.column_names))
        writer.writerows(map(_csv_cell, row) for row in _rows(table))
    else:
        output.print_table(table.column_names, _rows(table))


def _rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(_ROWS_AT_ONCE):
        yield from zip(*map(_values, batch.schema.names, batch.columns), strict=True)


def _values(name: str, column: pa.Array) -> list[Any]:
    try:
        values = column.to_pylist()
    except (OverflowError, ValueError) as error:  # such as a date beyond the year 9999
        raise RollbookError(f"cannot print the column {name!r} ({error}); cast it to text in the query") from None
    return [_shaped(value, column.type) for value in values]


def _shaped(value: Any, type: pa.DataType) -> Any:
    """Arrow gives a map as a list of pairs, and DuckDB a sum of integers as a decimal."""
    if isinstance(value, decimal.Decimal):
        return jsonable(value)
    if isinstance(value, dict) and pa.types.is_struct(type):
        return {field.name: _shaped(value[field.name], field.type) for field in type}
    if not isinstance(value, list) or pa.types.is_union(type):
        return value
    if pa.types.is_map(type):
        return {_frozen(key): _shaped(item, type.item_type) for key, item in value}
    return [_shaped(item, type.value_type) for item in value] if pa.types.is_nested(type.value_type) else value


def _frozen(key: Any) -> Any:
    return output.value_text(key) if isinstance(key, (list, dict)) else key


def _print_json(table: pa.Table) -> None:
    """A row a line, so that a large result is never held as text."""
    names: list[str] = []
    for name in table.column_names:  # a join may give two columns one name, and an object would keep only the last
        unique, count = name, 0
        while unique in names or (count and unique in table.column_names):
            count += 1
            unique = f"{name}_{count}"
        names.append(unique)
    sys.stdout.write("[")
    for number, row in enumerate(_rows(table)):
        text = json.dumps(jsonable(dict(zip(names, row, strict=True))), allow_nan=False)
        sys.stdout.write(f",\n {text}" if number else text)
    sys.stdout.write("]\n")


def _csv_cell(value: Any) -> str:
    text = output.value_text(value)
    if isinstance(value, (str, bytes)) and text.lstrip(" ").startswith(_FORMULA_STARTS):
        text = "'" + text  # or a spreadsheet would evaluate it
    return output.printable(text) if sys.stdout.isatty() else text
