"""Which episodes an export holds: those that pass `--where`, less the incomplete ones, which are counted."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, Rollout, StoredRun
from rollbook._base.errors import BadQuery, NotFound, RollbookError
from rollbook._book.book import source_of
from rollbook._book.condition import LifeCondition, SomeRuns
from rollbook._reading.ordering import in_order
from rollbook._reading.rollouts import Rollouts
from rollbook._reading.run_tables import scan_request
from rollbook._reading.stored_run import tables_of
from rollbook._store.arrow import flat, to_numpy
from rollbook_service.cli.output import counted

Advance = Callable[[int, int, str], None]  # what is done, of how much, and of what
Life = tuple[str, int]  # id text of the agent, and `life`

_EPISODE = ["stream", "episode"]
_LIFE = [*_EPISODE, "agent", "life"]
# The tables whose rows belong to a life or to an episode, and the columns that say to which.
_OWNERS = {
    "steps": _LIFE,
    "finals": _LIFE,
    "episodes": _LIFE,
    "annotations": _EPISODE,
    "messages": _EPISODE,
    "starts": _EPISODE,
}
WITHOUT_STEPS, WITHOUT_FINAL = "without all steps", "without a final observation"
WITHOUT_REWARDS = "with a reward that could not be kept"
_FLAWS = (None, WITHOUT_STEPS, "interrupted", "not ended")  # by the number in the column `flaw`
_MOST_FILTER_VALUES = 10_000
_ROLLOUTS_AT_ONCE = 65_536


class Selection:
    """Nothing is read until rows or rollouts are asked for. Only the keys of lives are ever held whole."""

    def __init__(self, book: Book, runs: Sequence[StoredRun], where: str | None, keep_incomplete: bool) -> None:
        self._condition = LifeCondition(where, "--where")
        if len({run.id for run in runs}) < len(runs):
            raise RollbookError("runs of different projects have the same id; export one --project at a time")
        self.runs = runs
        self.keep_incomplete = keep_incomplete
        self.left_out: Counter[str] = Counter()  # by reason
        self._source = SomeRuns(source_of(book), runs)
        self._where = where
        self._nouns = ("episode", "episodes")
        self._chosen_streams: set[str] = set()

    @cached_property
    def streams(self) -> dict[str, dict[str, Any]]:
        """Each stream's row, by its id."""
        pieces = self._scan(self.runs, "streams", None, {})
        return {row["stream"]: row for piece in pieces for row in piece.to_pylist()}

    def is_transformed(self, stream: str) -> bool:
        return bool(self.streams.get(stream, {}).get("transformed"))

    def transformed_streams(self) -> list[str]:
        """Those of the lives that have been chosen whose rewards are not the env's own."""
        return sorted(filter(self.is_transformed, self._chosen_streams))

    def counted(self, count: int) -> str:
        """As in "3 episodes", or "3 lives" where an episode may have several."""
        return counted(count, *self._nouns)

    def left_out_text(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.left_out.most_common())
        return f"{counted(self.left_out.total(), *(f'incomplete {noun}' for noun in self._nouns))}: {reasons}"

    def nothing_found(self) -> NotFound:
        if not self.left_out:
            cause = "these runs have no episode" if self._where is None else "no episode passes --where"
            return NotFound(f"{cause}, so nothing was written; see them with: rollbook sql 'from episodes'")
        has_some = not self.keep_incomplete and self.left_out.keys() & {"interrupted", "not ended", WITHOUT_FINAL}
        remedy = "--keep-incomplete writes what there is of them" if has_some else "try --format csv --table episodes"
        return NotFound(f"nothing was written, since there is nothing but {self.left_out_text()}; {remedy}")

    def rows(self, table: str, advance: Advance) -> Iterator[pa.Table]:
        """Pieces of one table over all the runs, in no set order. The first has no rows, and gives the schema."""
        if table not in _OWNERS:
            if self._where is not None:
                raise BadQuery(f"--where chooses episodes, and the rows of {table} belong to none; use `rollbook sql`")
            yield from self._scan(self.runs, table, None, {})
            return
        lives = self.lives(need_steps=table != "episodes")
        if not lives.num_rows:
            raise self.nothing_found()
        total, done = pc.sum(lives["length"]).as_py() if table == "steps" else lives.num_rows, 0
        pieces = self.rows_of(lives, self.runs, table)
        for piece in self._with_time_limits(pieces, lives) if table == "steps" else pieces:
            done += piece.num_rows
            advance(min(done, total), total, table)
            yield piece

    def rows_of(
        self, lives: pa.Table, runs: Sequence[StoredRun], table: str, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """As `rows`, for some `lives`. A step that has no agent goes with its episode."""
        owner, index = _OWNERS[table], _Index(lives)
        # These spare reading, and let the chosen agents alone decide the types of the columns.
        distinct = {name: lives[name].unique() for name in owner if name != "life"}
        filters = {name: values.to_pylist() for name, values in distinct.items() if len(values) <= _MOST_FILTER_VALUES}
        if "agent" in filters:
            filters["agent"].append(None)
        pieces = self._scan(runs, table, columns and list(dict.fromkeys([*owner, *columns])), filters)
        try:
            yield next(pieces)
        except BadQuery as error:
            raise BadQuery(f"{str(error).partition('. Add a filter')[0]}; choose one of them with --where") from None
        for piece in pieces:
            is_chosen = index.holds(piece, owner)
            if table == "steps" and piece["agent"].null_count:
                is_chosen |= index.holds(piece, _EPISODE) & to_numpy(piece["agent"].is_null())
            yield piece if is_chosen.all() else piece.filter(flat(is_chosen))

    def rollouts(self, advance: Advance, *, whole: bool) -> Iterator[tuple[StoredRun, Rollout, list[Life]]]:
        """Run after run, in the order of `episodes`, each with its chosen lives. See `lives` for `whole`."""
        lives, done = self.lives(need_steps=True, whole=whole), 0
        for run in self.runs:
            streams = tables_of(run).read("streams", ["stream"], {})["stream"].to_pylist()
            own = in_order(lives.filter(pc.equal(lives["run"], run.id)), "episodes", streams)
            for group in _by_episode(own):
                rollouts = Rollouts([(tables_of(run), key) for key in group])
                for rollout, chosen in zip(rollouts, group.values(), strict=True):
                    yield run, rollout, chosen
                    done += len(chosen)
                    advance(done, lives.num_rows, run.name)

    def lives(self, *, need_steps: bool, whole: bool = False) -> pa.Table:
        """Each chosen life's `run`, `stream`, `episode`, `agent`, `life`, `length` and more. Counts what is left out.

        Args:
            need_steps: A life is also incomplete if its steps were not all kept.
            whole: Episodes go whole: one is chosen if any of its lives is, and complete if all are.
        """
        lives = self._ended(need_steps)
        if need_steps:
            lives = pa.concat_tables([lives, *self._open(lives)])
        episodes = lives.group_by(_EPISODE).aggregate([("flaw", "max"), ("chosen", "any")])
        if not whole and episodes.num_rows < lives.num_rows:
            self._nouns = ("life", "lives")
        flaws, chosen = (episodes["flaw_max"], episodes["chosen_any"]) if whole else (lives["flaw"], lives["chosen"])
        if not self.keep_incomplete:
            counts = np.bincount(to_numpy(flaws.filter(chosen)), minlength=len(_FLAWS)).tolist()
            self.left_out.update({flaw: count for flaw, count in zip(_FLAWS, counts, strict=True) if flaw and count})
            chosen = pc.and_(chosen, pc.equal(flaws, 0))
        lives = lives.filter(flat(_Index(episodes.filter(chosen)).holds(lives, _EPISODE)) if whole else chosen)
        self._chosen_streams = set(lives["stream"].unique().to_pylist())
        return lives

    def _ended(self, need_steps: bool) -> pa.Table:
        is_cut = "outcome = 'truncated' and has_steps as is_cut"
        flaw = f"if(outcome = 'interrupted', 2, if({need_steps} and not has_steps, 1, 0))::tinyint as flaw"
        lives = self._condition.judge(self._source, [is_cut, flaw], ranks_interrupted=self.keep_incomplete)
        return lives.select(["run", *_LIFE, "length", "is_cut", "flaw", "chosen"])

    def _open(self, ended: pa.Table) -> Iterator[pa.Table]:
        """The lives that have steps and no row of `episodes`. No condition holds for them."""
        keys, index = ["run", *_LIFE], _Index(ended)
        found = []
        for piece in self._scan(self.runs, "steps", keys, {}):
            stepped = piece.group_by(keys).aggregate([]).select(keys).drop_null()
            found.append(stepped.filter(flat(~index.holds(stepped, _LIFE))))
        lives = pa.concat_tables(found).group_by(keys).aggregate([]).select(keys)
        rest = {"length": 0, "is_cut": False, "flaw": _FLAWS.index("not ended"), "chosen": self._where is None}
        for name, value in rest.items():
            lives = lives.append_column(name, flat(np.full(lives.num_rows, value)))
        yield lives.cast(ended.schema)

    def _with_time_limits(self, steps: Iterator[pa.Table], lives: pa.Table) -> Iterator[pa.Table]:
        """`steps`, in which the last of a truncated life says so even if the time limit was the loop's own."""
        cut = lives.filter(lives["is_cut"])
        if not cut.num_rows:
            yield from steps
            return
        pieces = self.rows_of(cut, self.runs, "steps", ["t"])
        ends = pa.concat_tables(piece.group_by(_LIFE).aggregate([("t", "max")]) for piece in pieces)
        ends = ends.group_by(_LIFE).aggregate([("t_max", "max")]).drop_null()
        index = _Index(ends.select(_LIFE).append_column("t", ends["t_max_max"]))
        for piece in steps:
            flags = flat(to_numpy(piece["truncated"]) | index.holds(piece, [*_LIFE, "t"]))
            yield piece.set_column(piece.schema.get_field_index("truncated"), piece.field("truncated"), flags)

    def _scan(
        self, runs: Sequence[StoredRun], table: str, columns: Sequence[str] | None, filters: dict[str, Any]
    ) -> Iterator[pa.Table]:
        return self._source.scan(scan_request([tables_of(run) for run in runs], table, columns, filters))


class _Index:
    """Keys in order of episode, so that a piece is compared only with those in its own range."""

    def __init__(self, keys: pa.Table) -> None:
        self._keys = keys.select([name for name in (*_LIFE, "t") if name in keys.column_names]).sort_by("episode")
        self._episodes = to_numpy(self._keys["episode"])

    def holds(self, rows: pa.Table, columns: list[str]) -> Any:
        """For each row, whether some key equals it in `columns`."""
        found = np.zeros(rows.num_rows, bool)
        if rows.num_rows:
            episodes = to_numpy(rows["episode"])
            start, stop = np.searchsorted(self._episodes, [episodes.min(), episodes.max() + 1])
            numbered = rows.select(columns).append_column("row", flat(np.arange(rows.num_rows)))
            near = self._keys.select(columns).slice(start, stop - start)
            found[to_numpy(numbered.join(near, columns, join_type="left semi")["row"])] = True
        return found


def _by_episode(lives: pa.Table) -> Iterator[dict[tuple[str, int], list[Life]]]:
    """Sorted lives under their episodes, some thousands of those at a time."""
    group: dict[tuple[str, int], list[Life]] = {}
    for batch in lives.select(_LIFE).to_batches(_ROLLOUTS_AT_ONCE):
        for stream, episode, agent, life in zip(*batch.to_pydict().values(), strict=True):
            if len(group) == _ROLLOUTS_AT_ONCE and (stream, episode) not in group:
                yield group
                group = {}
            group.setdefault((stream, episode), []).append((agent, life))
    yield group
