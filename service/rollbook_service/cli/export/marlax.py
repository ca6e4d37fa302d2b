"""The folder of a MARLAX experiment, for each run."""

from rollbook.compat.marlax._export import FolderExport
from rollbook_service.cli.export.job import Job, Plan
from rollbook_service.cli.export.selection import Advance
from rollbook_service.cli.output import counted


def plan(job: Job) -> Plan:
    folders = job.run_folders()
    exports = [FolderExport(run, folder if len(folders) > 1 else job.out) for run, folder in folders.items()]

    def write(advance: Advance) -> str:
        for export in exports:
            export.write(advance)
        return counted(sum(len(export.paths) for export in exports), "file")

    return Plan([path for export in exports for path in export.paths], write)
