"""`rollbook sql`."""

import csv
import json
import sys

import click
import pyarrow as pa

from rollbook._columns.strict_json import jsonable
from rollbook_service.cli import output
from rollbook_service.cli.cells import plain_rows, printed_csv_cell
from rollbook_service.cli.options import json_option, open_book, project_option, superseded_option, url_option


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
        writer.writerow(map(printed_csv_cell, table.column_names))
        writer.writerows(map(printed_csv_cell, row) for row in plain_rows(table))
    else:
        output.print_table(table.column_names, plain_rows(table))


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
    for number, row in enumerate(plain_rows(table)):
        text = json.dumps(jsonable(dict(zip(names, row, strict=True))), allow_nan=False)
        sys.stdout.write(f",\n {text}" if number else text)
    sys.stdout.write("]\n")
