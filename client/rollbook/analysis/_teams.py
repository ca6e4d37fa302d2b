"""Each team's reward and win rate, window by window."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.arguments import check_count, check_text
from rollbook._base.errors import warn
from rollbook._columns.column import Array
from rollbook._measures.numbering import Numbering
from rollbook._measures.wins import episode_ends, read_lives, still_open
from rollbook._reading.stored_run import StoredRun
from rollbook.analysis._arguments import check_run
from rollbook.analysis._captions import Caption, with_captions, with_value_names

_FIGURES = ("reward", "top_reward", "win_rate", "mean_win_rate")
_SCHEMA = pa.schema(
    {"team": pa.string(), "episodes": pa.int64(), "step": pa.int64()} | dict.fromkeys(_FIGURES, pa.float64())
)
_NO_TEAM = 0


def team_report(run: StoredRun, *, every: int | None, phase: str = "train") -> pa.Table:
    """A row for each window of episodes and each team that played in it.

    Episodes are in order of their end, ties by lane, and one that is still open, or in which any life was interrupted,
    is left out. Without teams, all agents are one team whose name is null. The columns are:

        team, episodes, step: The team; the episodes completed so far; the clock at the window's end.
        reward: The mean `total_reward` of the team's lives in the window, without those of which a reward was lost.
        top_reward: The best `reward` so far that is not NaN, or null.
        win_rate: The share of the window's episodes in which the team was ranked first, or one of its agents won.
        mean_win_rate: The mean of the team's win rates so far.
        metric: Only if some rewards were changed beneath the recorder: `transformed reward` in those rows.

    Outside training, episodes that end within one `extend` have the same time, and so go by lane.

    Args:
        every: The episodes in a window; the last may have fewer. With None each stream is a window, as suits test runs.
    """
    check_run(run)
    every = None if every is None else check_count(every, "every", least=1)
    phase = check_text(phase, "phase")
    described = run.scan("streams", columns=["stream", "created_at", "teams", "transformed"], phase=phase).read_all()
    declared = pc.list_flatten(described.sort_by("created_at")["teams"]).to_pylist()
    teams = Numbering([None, *declared])
    known = len(teams)
    streams = Numbering()
    lives = read_lives(run, phase, teams, streams)
    if not lives:
        return _SCHEMA.empty_table()
    changed = set(described["stream"].filter(described["transformed"]).to_pylist())
    is_transformed = np.array([stream in changed for stream in streams.values])[lives["stream"]]
    episode, ends = episode_ends(lives)
    interrupted = int(ends["interrupted"].sum())
    ends["interrupted"][still_open(run, streams, ends)] = True
    window, sizes, steps = _windows(ends, every)
    if not len(sizes):
        return _SCHEMA.empty_table()

    # Teams that a function named were met in no set order, so they go by name.
    names = [*teams.values[:known], *sorted(teams.values[known:], key=str)]
    team = np.argsort(teams.of_values(names))[lives.pop("team")]
    cell = window[episode] * len(names) + team  # negative for the episodes that are left out
    winners = np.flatnonzero(lives.pop("win") & (cell >= 0))
    winners = winners[np.unique(episode[winners] * len(names) + team[winners], return_index=True)[1]]
    del episode, team
    cells = np.unique(cell[cell >= 0])
    row = np.where(cell < 0, len(cells), np.searchsorted(cells, cell))
    lost = int((lives.pop("is_lost") & (cell >= 0)).sum())
    row_of_reward = np.where(lives.pop("has_reward"), row, len(cells))
    counts, totals = (
        np.bincount(row_of_reward, weights, len(cells))[: len(cells)] for weights in (None, lives.pop("total_reward"))
    )
    reward = np.divide(totals, counts, out=np.full(len(cells), np.nan), where=counts > 0)
    # For each row, whether it has a life whose rewards are as the env gave them, and one whose are not.
    kinds = np.zeros((len(cells) + 1, 2), bool)
    kinds[row, is_transformed.astype(np.int8)] = True
    wins = np.bincount(row[winners], minlength=len(cells))

    window, team = np.divmod(cells, len(names))
    shown = (team != _NO_TEAM) | (np.bincount(window)[window] == 1)  # beside teams, agents without one are no team
    window, team, reward, win_rate = window[shown], team[shown], reward[shown], (wins / sizes[window])[shown]
    top, mean_win_rate = np.empty(len(team)), np.empty(len(team))
    by_team = np.argsort(team, kind="stable")
    for own in np.split(by_team, np.flatnonzero(np.diff(team[by_team])) + 1):
        top[own] = np.fmax.accumulate(reward[own])
        mean_win_rate[own] = np.cumsum(win_rate[own]) / np.arange(1, len(own) + 1)
    columns = [pa.array(names, pa.string()).take(team), np.cumsum(sizes)[window], steps[window]]
    rewards = [pa.array(reward, mask=counts[shown] == 0), pa.array(top, mask=np.isnan(top))]
    table = pa.table([*columns, *rewards, win_rate, mean_win_rate], schema=_SCHEMA)
    if lost:
        warn(f"lives of which a reward was lost are left out of the teams' rewards: {lost:,} in {run.name!r}")
    table = with_value_names(table, "reward", *kinds[:-1][shown].T)
    return with_captions(table, [Caption(interrupted=interrupted, lost=lost)], phase=phase)


def _windows(ends: dict[str, Array], every: int | None) -> tuple[Array, Array, Array]:
    """Each episode's window, or -1; and each window's number of episodes, and the clock at its end."""
    # Outside training the clock stands still, and the time of day gives the order.
    order = np.lexsort((ends.pop("lane"), ends.pop("ended_at"), ends["step"]))
    order = order[~ends["interrupted"][order]]
    window = np.full(len(ends["step"]), -1)
    if every is None:
        stream = ends["stream"][order]
        streams, from_end = np.unique(stream[::-1], return_index=True)
        window[order] = np.argsort(np.argsort(-from_end))[np.searchsorted(streams, stream)]
    else:
        window[order] = np.arange(len(order)) // every
    sizes = np.bincount(window[order])
    steps = np.full(len(sizes), np.iinfo(np.int64).min)
    np.maximum.at(steps, window[order], ends["step"][order])
    return window, sizes, steps
