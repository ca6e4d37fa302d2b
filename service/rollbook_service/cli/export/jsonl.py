"""One file of strict JSON, with a line for each rollout."""

from rollbook.analysis import to_jsonl
from rollbook_service.cli.export.job import Job, Plan, drafts
from rollbook_service.cli.export.selection import Advance


def plan(job: Job) -> Plan:
    def write(advance: Advance) -> str:
        count = 0
        with drafts([job.out]) as (draft,), draft.open("w", encoding="utf-8") as file:
            for _, rollout, _ in job.selection.rollouts(advance, whole=True):
                to_jsonl([rollout], file)
                count += 1
            if not count:
                raise job.selection.nothing_found()
        return job.selection.counted(count)

    return Plan([job.out], write)
