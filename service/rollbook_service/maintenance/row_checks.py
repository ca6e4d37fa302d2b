"""Whether the tables of one writer agree with each other, and with what it says that it sent."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.times import now_micros
from rollbook._reading.states import is_live
from rollbook._reading.stored_run import listed
from rollbook._reading.writers import StoredWriter
from rollbook._store.schemas import table_schema
from rollbook.v1 import runs_pb2

_EPISODE = ["stream", "episode"]
_LIFE = [*_EPISODE, "agent", "life"]
_OF_STREAMS = ("steps", "episodes", "finals", "annotations", "messages", "starts")
_EXAMPLES = 3
# What is gathered of each life's steps, and how. Gathering what was gathered of its parts gives the same.
_GATHERED = {"rows": "sum", "actions": "sum", "rewards": "sum", "reward": "sum", "size": "sum"}
_GATHERED |= {"lane": "max", "last": "max", "last_end": "max"}


def stored_rows(writer: StoredWriter, table: str, columns: list[str]) -> Iterator[pa.Table]:
    return (rows for unit in writer.units(table) for rows in unit.read(columns, ()))


def mismatches(writer: StoredWriter, has_all_batches: bool) -> Iterator[str]:
    """Rows that a lost batch or a deleted table explains are not reported as missing."""
    deleted = set(writer.record.deleted_tables)
    if has_all_batches:
        yield from _wrong_counts(writer)
        if "streams" not in deleted:
            yield from _undeclared_streams(writer)
    if deleted & {"steps", "episodes"}:
        return
    columns = [*_LIFE, "length", "total_reward", "has_steps"]
    none = table_schema("episodes").empty_table().select(columns)
    lives, stepped = pa.concat_tables([none, *stored_rows(writer, "episodes", columns)]), _stepped_lives(writer)
    yield from _wrong_lives(writer, lives.filter(lives["has_steps"]), stepped)
    # A life's row follows its steps, so it may yet be on its way, or in a journal that is out of reach.
    if has_all_batches and writer.is_whole and not is_live(writer, now_micros()) and stepped is not None:
        undescribed = _ended(stepped, _has_said_end(writer)).join(lives, _LIFE, join_type="left anti")
        yield from _named(undescribed, "have ended and have no row of episodes, so that no curve shows them")


def _has_said_end(writer: StoredWriter) -> bool:
    return writer.record.status.end in (runs_pb2.END_FINISHED, runs_pb2.END_FAILED, runs_pb2.END_EXITED)


def _wrong_counts(writer: StoredWriter) -> Iterator[str]:
    """A writer counts the rows that it sends. While it lives, its count may include some that are on their way."""
    record = writer.record
    for table in ("steps", "episodes"):
        sent = getattr(record.status, table)
        if sent and _has_said_end(writer) and table not in record.deleted_tables:
            stored = sum(rows.num_rows for rows in stored_rows(writer, table, ["episode"]))
            if stored != sent:
                yield f"the writer sent {sent:,} rows of {table}, and the store has {stored:,}"


def _undeclared_streams(writer: StoredWriter) -> Iterator[str]:
    def streams_in(table: str) -> set[str]:
        return {name for rows in stored_rows(writer, table, ["stream"]) for name in rows["stream"].unique().to_pylist()}

    declared = streams_in("streams")
    missing = {table: own for table in _OF_STREAMS if (own := streams_in(table) - declared)}
    if missing:
        names = listed(sorted(set().union(*missing.values())), _EXAMPLES)
        yield f"there is no row of streams for {names}, which rows of {', '.join(missing)} name; no Stream was sent"


def _stepped_lives(writer: StoredWriter) -> pa.Table | None:
    """`_GATHERED` for each life that has steps."""

    def gathered(rows: pa.Table) -> pa.Table:
        groups = rows.group_by(_LIFE).aggregate(list(_GATHERED.items()))
        columns = {name: groups[f"{name}_{how}"] for name, how in _GATHERED.items()}
        return pa.table({name: groups[name] for name in _LIFE} | columns)

    def of_each_row(steps: pa.Table) -> pa.Table:
        reward = steps["reward"].fill_null(0.0)
        counts = {"rows": "t", "actions": "action", "rewards": "reward"}
        return pa.table(
            {name: steps[name] for name in (*_LIFE, "lane")}
            | {count: steps[name].is_valid().cast(pa.int64()) for count, name in counts.items()}
            | {"reward": reward, "size": pc.abs(reward), "last": steps["t"]}
            | {"last_end": pc.if_else(pc.or_(steps["terminated"], steps["truncated"]), steps["t"], -1)}
        )

    pieces = stored_rows(writer, "steps", [*_LIFE, "lane", "t", "action", "reward", "terminated", "truncated"])
    parts = [gathered(of_each_row(steps)) for steps in pieces]
    return gathered(pa.concat_tables(parts)).drop_null() if parts else None


def _ended(stepped: pa.Table, has_writer_ended: bool) -> pa.Table:
    """The lives whose last step has an end flag, or whose lane has gone on to another episode."""
    lives = stepped.append_column("flagged", pc.equal(stepped["last_end"], stepped["last"]))
    lives = lives.join(lives.group_by(["stream", "lane"]).aggregate([("episode", "max")]), ["stream", "lane"])
    # In a lane of several agents, one that has its flag stays until all have. Only the writer's end would close it.
    lives = lives.join(lives.group_by(_EPISODE).aggregate([("flagged", "all")]), _EPISODE)
    is_flagged = lives["flagged" if has_writer_ended else "flagged_all"]
    return lives.filter(pc.or_(is_flagged, pc.less(lives["episode"], lives["episode_max"]))).select(_LIFE)


def _wrong_lives(writer: StoredWriter, lives: pa.Table, stepped: pa.Table | None) -> Iterator[str]:
    """`lives` are the rows of `episodes` that claim to have all their steps."""
    counts = lives.group_by(_LIFE).aggregate([([], "count_all")])
    yield from _named(counts.filter(pc.greater(counts["count_all"], 1)), "have more than one row of episodes")
    if stepped is None or not lives.num_rows:
        yield from _named(lives, "have has_steps and no steps")
        return
    joined = lives.join(stepped, _LIFE, join_type="left outer")
    names = ("rows", "actions", "rewards", "reward", "size", "length", "total_reward")
    rows, actions, rewards, reward, size, length, total = (joined[name].fill_null(0).to_numpy() for name in names)
    has_total = joined["total_reward"].is_valid().to_numpy()
    wrong_length = (rows == 0) | ((actions != length) & ((actions > 0) | (rows != length)))
    with np.errstate(invalid="ignore", over="ignore"):  # the two sums add in different orders, so they may round apart
        wrong_reward = has_total & np.isfinite(size) & ~(np.abs(reward - total) <= 1e-9 * size)
    yield from _named(joined.filter(wrong_length), "have a length that their steps do not")
    yield from _named(joined.filter(wrong_reward & ~wrong_length), "have a total_reward that their steps do not")
    if "rewards" not in writer.record.status.dropped:
        lacks_total = ~has_total & (rewards == rows) & ~wrong_length
        yield from _named(joined.filter(lacks_total), "have no total_reward, though each of their steps has a reward")


def _named(lives: pa.Table, what: str) -> Iterator[str]:
    if lives.num_rows:
        first = lives.select(_LIFE).sort_by([(name, "ascending") for name in _LIFE])[:_EXAMPLES].to_pylist()
        examples = "; ".join(f"{life['agent']} in episode {life['episode']} of {life['stream']}" for life in first)
        yield f"lives that {what}: {lives.num_rows:,}, such as {examples}"
