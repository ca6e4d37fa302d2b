"""How the configs of a run's attempts differ, as the page shows it."""

from itertools import islice
from typing import Any

from rollbook import StoredRun
from rollbook_service.dashboard.queries.values import text_of

_MOST_LISTED = 200


def listing(run: StoredRun) -> dict[str, Any]:
    """A row for each key that an attempt changed. A value is text, or None where the key is not set."""
    changed = [(change, key) for change in run.config_changes for key in change["before"] | change["after"]]
    rows = [
        {"started_at": change["started_at"].timestamp(), "resume_step": change["resume_step"], "key": key}
        | {side: text_of(change[side][key]) if key in change[side] else None for side in ("before", "after")}
        for change, key in islice(changed, _MOST_LISTED)
    ]
    return {"rows": rows, "count": len(changed)}
