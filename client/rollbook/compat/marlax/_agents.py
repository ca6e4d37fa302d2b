"""A set of agents' Q-tables: into a run, out of it, and into new agents."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

from rollbook._base.errors import RollbookError
from rollbook._run import Run
from rollbook.compat.marlax._frame_recorder import agent_id

if TYPE_CHECKING:
    from rollbook._reading.qtable import QTable
    from rollbook._reading.stored_run import StoredRun

# Logged after the last table of a set. So a set that a crash cut short does not count, and a smaller set does not
# inherit the last agents of a larger one.
_COUNT_METRIC = "marlax/agents"


def save_agents(run: Run, tables: Sequence[Any]) -> None:
    """Raises `RollbookError` if a table cannot be saved. The latest set is then still the one before."""
    run.drain()  # brings the clock up to the latest frame
    lost = run.dropped.get("Q-tables")
    for index, table in enumerate(tables):
        run.save_qtable(table, agent=agent_id(index))
        run.drain()
        if run.dropped.get("Q-tables") != lost:
            raise RollbookError(
                f"the agents were not exported, because agent {index}'s q_table could not be saved; "
                "it must map each state to a number, or to a dict of numbers"
            )
    run.log({_COUNT_METRIC: len(tables)})


def latest_agents(run: "StoredRun") -> "list[QTable] | None":
    """The latest whole set, in agent order, or None if there is none."""
    counts = run.metrics(name=_COUNT_METRIC, columns=["writer", "value", "time"]).to_pylist()
    if not counts:
        return None
    latest = max(counts, key=lambda row: row["time"])
    by_agent = {saved.agent: saved for saved in run.qtables() if saved.saved_at <= latest["time"]}
    wanted = list(map(agent_id, range(int(latest["value"]))))
    for agent in wanted:
        if agent not in by_agent:
            raise RollbookError(f"run {run.name!r} has lost the Q-table of {agent}; restore its store from a copy")
    return [by_agent[agent] for agent in wanted]


def plain_table(table: Any) -> Any:
    """A copy with no default in it, which may be a lambda."""
    if not isinstance(table, Mapping):
        return table.copy()
    return {
        state: dict(row) if isinstance(row, Mapping) else row.copy() if hasattr(row, "copy") else row
        for state, row in table.items()
    }


def fill(agent: Any, saved: Any) -> None:
    """Make `agent.q_table` hold `saved` alone. It stays the same object, so its defaults go on working."""
    table = getattr(agent, "q_table", None)
    if not isinstance(table, MutableMapping) or not isinstance(saved, Mapping):
        agent.q_table = saved
        return
    table.clear()
    table.update(saved)
    new_row = getattr(table, "default_factory", None)
    if new_row is not None and isinstance(sample := new_row(), dict) and type(sample) is not dict:
        for state, row in saved.items():  # rows that have a default of their own
            if isinstance(row, dict):
                table[state] = own = new_row()
                own.clear()
                own.update(row)
