"""Which of the lives that have ended `Book.transitions` takes."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import BadQuery
from rollbook._book.condition import LifeCondition, SomeRuns
from rollbook._reading.source import Source
from rollbook._reading.stored_run import StoredRun

_MORE = (
    "total_reward is not null as has_total",
    "coalesce(len(total_reward_vector), 0) as objectives",
)


def chosen_lives(source: Source, runs: Sequence[StoredRun], where: str | None) -> pa.Table:
    """As `LifeCondition.judge` gives them, with `has_total` and the `objectives` of a total that has any."""
    if where is not None and not isinstance(where, str):
        raise TypeError(f'where must be SQL text, such as "total_reward > 100", not {type(where).__name__}')
    if len({run.id for run in runs}) < len(runs):
        raise BadQuery("runs of different projects have the same id; open one project at a time")
    condition = LifeCondition(where, "where")
    lives = condition.judge(SomeRuns(source, runs), _MORE)
    if condition.needs_whole_episodes:
        chosen = pc.and_(lives["chosen"], pc.not_equal(lives["outcome"], "interrupted"))
        lives = lives.set_column(lives.num_columns - 1, "chosen", chosen)
    return lives
