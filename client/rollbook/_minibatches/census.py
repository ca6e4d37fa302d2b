"""Finds the lives of each stream that give transitions: the chosen ones that have ended, and those still open."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import NotFound, warn
from rollbook._columns.column import Array
from rollbook._log.replay import DAMAGED, MISSING
from rollbook._minibatches.lives import ANY_T, KEY, LIFE, LifeIndex, Lives, agents_in, in_order, life_table
from rollbook._reading.run_tables import scan_request
from rollbook._reading.source import Source, find_runs
from rollbook._reading.stored_run import StoredRun, tables_of
from rollbook._store.arrow import flat, text_array, to_numpy

_ONLY_AGENT = ["agent"]  # the agents of a stream whose recorder has a row for each action
_EXTENT = ("rows", "first_t", "last_t")


def census(source: Source, runs: Sequence[StoredRun], ended: pa.Table, with_open: bool) -> list[Lives]:
    """In order of run and stream. `ended` has every life of `runs` that has ended, and whether it is `chosen`.

    Raises:
        NotFound: There is none.
    """
    by_id, found = {run.id: run for run in runs}, []
    for run, writer, stream, own in _by_stream(source, runs, ended):
        if with_open or pc.any(own["chosen"]).as_py():
            nobody = Lives(by_id[run].project, run, writer, stream, text_array([]), np.zeros(0, LIFE))
            if len(lives := _of_stream(source, nobody, own, with_open)):
                found.append(lives)
    chosen = pc.sum(ended["chosen"]).as_py() or 0
    without_steps = pc.sum(pc.and_not(ended["chosen"], ended["has_steps"])).as_py() or 0
    if not found:
        cause = "these runs have no step" if with_open else "no episode with steps passes `where`"
        if without_steps:
            cause = f"the steps of {without_steps:,} chosen lives were not sampled, or were dropped or deleted"
        raise NotFound(f"there are no transitions, because {cause}")
    if without_steps:
        warn(
            f"{without_steps:,} of {chosen:,} chosen lives are left out, because their steps were not sampled, or were "
            "dropped or deleted; to choose among the others, use has_steps in `where`"
        )
    return found


def _by_stream(
    source: Source, runs: Sequence[StoredRun], ended: pa.Table
) -> Iterator[tuple[str, str | None, str, pa.Table]]:
    """Each stream's run, writer and id, and its rows of `ended`."""
    request = scan_request(map(tables_of, runs), "streams", ["run", "writer", "stream", "created_at"], {})
    described = pa.concat_tables(source.scan(request)).sort_by([("created_at", "ascending"), ("stream", "ascending")])
    writers = {(row["run"], row["stream"]): row["writer"] for row in described.drop("created_at").to_pylist()}
    numbered = ended.select(["run", "stream"]).append_column("row", flat(np.arange(ended.num_rows)))
    groups = numbered.group_by(["run", "stream"], use_threads=False).aggregate([("row", "list")])
    keys = zip(groups["run"].to_pylist(), groups["stream"].to_pylist(), strict=True)
    rows = dict(zip(keys, groups["row_list"], strict=True))
    places, ended = {run.id: at for at, run in enumerate(runs)}, ended.drop(["run", "stream"]).combine_chunks()
    for key in sorted([*writers, *sorted(rows.keys() - writers.keys())], key=lambda key: places[key[0]]):
        yield key[0], writers.get(key), key[1], ended.take(rows[key].values) if key in rows else ended[:0]


def _of_stream(source: Source, nobody: Lives, ended: pa.Table, with_open: bool) -> Lives:
    # With several agents a life may have many more rows than actions, and only its steps can tell.
    has_more_rows = ended["agent"].unique().to_pylist() != _ONLY_AGENT
    stepped = None
    if has_more_rows or with_open:
        stepped = _stepped(source, nobody, 0 if has_more_rows else _first_unsettled(ended))
    agents = agents_in([ended] if stepped is None else [ended, stepped])
    objectives, length = to_numpy(ended["objectives"]), to_numpy(ended["length"])
    lost_rewards = ~to_numpy(ended["has_total"]) & (objectives == 0)
    table = life_table(
        ended,
        agents,
        length=length * to_numpy(pc.and_(ended["chosen"], ended["has_steps"])),
        rows=length,
        last_t=ANY_T,
        objectives=np.where(lost_rewards, -1, objectives),
        is_cut=to_numpy(pc.equal(ended["outcome"], "truncated")),
        lost_rewards=lost_rewards,
    )
    lives = replace(nobody, agents=agents, table=in_order(table))
    if stepped is not None:
        places = np.full(stepped.num_rows, -1)
        if len(lives):
            places = np.where(_is_in(stepped["agent"], ended["agent"]), LifeIndex(lives).places(stepped), -1)
        for name in _EXTENT:
            lives.table[name][places[places >= 0]] = to_numpy(stepped[name])[places >= 0]
        if with_open and (places < 0).any():
            has_actions = bool(pc.sum(stepped["actions"]).as_py())
            unfinished = _open(source, lives, stepped.filter(flat(places < 0)), has_actions)
            lives = replace(lives, table=in_order(np.concatenate([lives.table, unfinished])))
    return lives[lives.table["length"] > 0]


def _is_in(agents: pa.ChunkedArray, others: pa.ChunkedArray) -> Array:
    return to_numpy(pc.is_in(agents, others.unique()))


def _first_unsettled(ended: pa.Table) -> int:
    """The first episode of a stream with one agent that may have an open life."""
    numbers = np.unique(to_numpy(ended["episode"]))
    gaps = np.flatnonzero(numbers != np.arange(len(numbers)))
    return int(gaps[0]) if len(gaps) else len(numbers) - 1  # in the last, the agent may have been born again


def _stepped(source: Source, lives: Lives, first: int) -> pa.Table | None:
    """The key of each life that has steps from that episode on, and its number of `actions` and its `_EXTENT`."""
    counted = []
    for piece in lives.scan(source, "steps", [*KEY, "t", "action"], episode=slice(first, None)):
        rows = piece.select([*KEY, "t"]).append_column("acted", piece["action"].is_valid()).drop_null()
        sums = [("t", "count"), ("acted", "sum"), ("t", "min"), ("t", "max")]
        counted.append(rows.group_by(KEY, use_threads=False).aggregate(sums))
    if not counted:
        return None
    totals = {"rows": ("t_count", "sum"), "actions": ("acted_sum", "sum")}
    totals |= {"first_t": ("t_min", "min"), "last_t": ("t_max", "max")}
    found = pa.concat_tables(counted).group_by(KEY, use_threads=False).aggregate(list(totals.values()))
    return found.select([*KEY, *map("_".join, totals.values())]).rename_columns([*KEY, *totals])


def _open(source: Source, lives: Lives, stepped: pa.Table, has_actions: bool) -> Array:
    # The count is asked for after the steps, since a writer counts a loss before it sends the row.
    runs = find_runs(source, lives.project, ids=[lives.run])
    dropped = {reason for run in runs for reason, count in run.dropped.items() if count}
    if dropped & {DAMAGED, MISSING}:  # only a life that has ended can be checked for gaps, by its length
        warn(f"run {lives.run!r} has lost batches, so its lives that have not ended are left out")
        return np.zeros(0, LIFE)
    return life_table(
        stepped,
        lives.agents,
        length=to_numpy(stepped["actions" if has_actions else "rows"]),
        **{name: to_numpy(stepped[name]) for name in _EXTENT},
        objectives=-1,
        is_open=True,
        lost_rewards="rewards" in dropped,
    )
