"""One table as one CSV file."""

import csv

from rollbook_service.cli.cells import csv_cell, plain_rows
from rollbook_service.cli.export.job import Job, Plan, drafts
from rollbook_service.cli.export.selection import Advance
from rollbook_service.cli.output import counted


def plan(job: Job) -> Plan:
    def write(advance: Advance) -> str:
        pieces, count = job.selection.rows(job.table, advance), 0
        with drafts([job.out]) as (draft,), draft.open("w", -1, "utf-8", "backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(next(pieces).column_names)
            for piece in pieces:
                writer.writerows(map(csv_cell, row) for row in plain_rows(piece))
                count += piece.num_rows
        return f"{counted(count, 'row')} of {job.table}"

    return Plan([job.out], write)
