"""What Rollbook's readers show differently from the files: the run's clock and the store's time, resumed runs,
amendments, annotated results, partial Q-tables and files, and deleted steps.
"""

import copy
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import Damaged
from rollbook._protocol.tables import TIME_COLUMNS
from rollbook._reading import placing
from rollbook._reading.amendments import Amendments
from rollbook._reading.filters import Condition, RowTest
from rollbook._reading.lifetimes import Lifetime
from rollbook._reading.placing import Placements
from rollbook._reading.qtable_versions import partial_versions, shares_in
from rollbook._reading.superseded import ShownLives
from rollbook._reading.writers import StoredWriter
from rollbook._store.arrow import flat, to_numpy
from rollbook.v1 import runs_pb2

_EPISODE = ["stream", "episode"]
_NAMES_OF_VERSIONS = {"qtables": ["agent", "version"], "files": ["file", "size"]}
_OF_LIVES = ("steps", "finals")
_OF_EPISODES = (*_OF_LIVES, "annotations", "messages", "starts")  # with no `step`, they lie where their episode ends


class Overlay:
    """Turns the stored rows of one table of one writer into those that readers give."""

    def __init__(
        self,
        writer: StoredWriter,
        lifetime: Lifetime,
        placements: Placements,
        table: str,
        cutoff: int | None,
        columns: Sequence[str],
        logged_again: Collection[str],
    ) -> None:
        """`logged_again` names the metrics or the files that a later attempt has at the cutoff itself."""
        self._logged_again = logged_again
        self._writer = writer
        self._table = table
        self._cutoff = None if table in ("streams", "file_chunks") else cutoff
        needs_step = self._cutoff is not None or "step" in columns
        self._placement = placements.of(lifetime, table) if needs_step else None
        self._last_step = writer.record.status.clock
        if self._placement is not None and self._cutoff is not None:
            at = np.array([lifetime.last_recorded - lifetime.skew + 1])
            self._last_step = int(self._placement.steps(at, np.array([self._last_step]))[0])
        self._places = self._placement is not None and table in placing.NEEDS
        self._skew = lifetime.skew
        self._times = [name for name in columns if name in TIME_COLUMNS] if lifetime.skew else []
        self._sets_results = table == "episodes" and bool({"win", "rank"} & set(columns)) and bool(self._verdicts)
        self._lost_steps = table == "episodes" and "has_steps" in columns and "steps" in writer.record.deleted_tables
        self._amendments = Amendments(table, columns, partial(self._read, "amendments"))

    @property
    def needs(self) -> list[str]:
        """The columns that `apply` reads."""
        hiding = [] if self._cutoff is None or self._table in _OF_EPISODES else ["step"]
        results = [*_EPISODE, "team", "win", "rank"] if self._sets_results else []
        hiding = [*hiding, "name"] if self._logged_again else hiding
        placed = ["step", *placing.NEEDS[self._table]] if self._places else []
        return hiding + results + placed + self._amendments.needs + _NAMES_OF_VERSIONS.get(self._table, [])

    @property
    def changes(self) -> list[str]:
        changed = ["win", "rank"] * self._sets_results + ["has_steps"] * self._lost_steps + ["step"] * self._places
        return changed + self._times + self._amendments.changes

    @cached_property
    def tests(self) -> list[RowTest]:
        """What the stored rows must pass before `apply`."""
        if self._cutoff is None or self._table not in _OF_EPISODES:
            return []
        shows_open, by_life = self._last_step <= self._cutoff, self._table in _OF_LIVES
        return [ShownLives(self._read_lives, self._cutoff, shows_open=shows_open, by_life=by_life)]

    @cached_property
    def qtable_shares(self) -> list[runs_pb2.QTableShare]:
        shares: list[runs_pb2.QTableShare] = []
        for unit in self._writer.units("qtables"):
            try:
                shares += shares_in(unit)
            except Damaged as error:
                self._writer.tell(f"the Q-tables of one file are left out, because {error}")
        return shares

    def detached(self) -> "Overlay":
        """A copy that has read all that `apply` needs of the writer, and so can be pickled for another machine."""
        is_needed = {
            "tests": True,
            "_partial_versions": self._table == "qtables",
            "_stored_sizes": self._table == "files",
            "_teams": self._sets_results,
        }
        known = {name: getattr(self, name) for name in is_needed if is_needed[name]}
        other = copy.copy(self)
        vars(other).update(known, _writer=None, qtable_shares=[])
        return other

    def apply(self, rows: pa.Table) -> pa.Table:
        if self._places and self._placement is not None:
            rows = self._placement.apply(self._table, rows)
        for name in set(self._times) & set(rows.column_names):
            times = flat(to_numpy(rows[name].cast(pa.int64())) + self._skew).cast(rows[name].type)
            rows = rows.set_column(rows.column_names.index(name), name, times)
        rows = self._amendments.apply(rows)
        if self._cutoff is not None and self._table not in _OF_EPISODES:
            rows = rows.filter(pc.less_equal(rows["step"], self._cutoff))
        if self._logged_again:
            again = pc.is_in(rows["name"], pa.array(list(self._logged_again), pa.string()))
            rows = rows.filter(pc.invert(pc.and_(again, pc.equal(rows["step"], self._cutoff))))
        if self._table == "qtables":
            for agent, version in self._partial_versions:
                rows = rows.filter(pc.or_(pc.not_equal(rows["agent"], agent), pc.not_equal(rows["version"], version)))
        if self._table == "files" and (sizes := self._stored_sizes) is not None:
            versions = zip(rows["file"].to_pylist(), rows["size"].to_pylist(), strict=True)
            rows = rows.filter(flat(np.array([sizes[number] == size for number, size in versions], bool)))
        if self._lost_steps and "has_steps" in rows.column_names:
            rows = rows.set_column(rows.column_names.index("has_steps"), "has_steps", flat(np.zeros(len(rows), bool)))
        return self._with_results(rows) if self._sets_results else rows

    def _read(self, table: str, columns: Sequence[str], conditions: Sequence[Condition] = ()) -> Iterator[pa.Table]:
        for unit in self._writer.units(table):
            yield from unit.read(columns, conditions)

    def _read_lives(self, columns: list[str], episodes: list[int] | None) -> Iterator[pa.Table]:
        chosen = [] if episodes is None else [Condition("episode", pa.array(episodes, pa.int64()), None, None)]
        for rows in self._read("episodes", [*columns, "step", *placing.NEEDS["episodes"]], chosen):
            yield rows if self._placement is None else self._placement.apply("episodes", rows)

    @cached_property
    def _partial_versions(self) -> list[tuple[str, int]]:
        return partial_versions(self.qtable_shares)

    @cached_property
    def _stored_sizes(self) -> Counter[int] | None:
        """By file. None if no batch was lost, since a version's row follows all its chunks."""
        if not self._writer.record.losses:
            return None
        sizes = Counter[int]()
        for rows in self._read("file_chunks", ["file", "size"]):
            for chunk in rows.to_pylist():
                sizes[chunk["file"]] += chunk["size"]
        return sizes

    @cached_property
    def _verdicts(self) -> dict[tuple[str, int], list[dict[str, Any]]]:
        verdicts: dict[tuple[str, int], list[dict[str, Any]]] = {}
        for rows in self._read("annotations", [*_EPISODE, "win", "team_ranking"]):
            for row in rows.filter(pc.or_(rows["win"].is_valid(), rows["team_ranking"].is_valid())).to_pylist():
                verdicts.setdefault((row["stream"], row["episode"]), []).append(row)
        return verdicts

    @cached_property
    def _teams(self) -> dict[str, list[str]]:
        described = (row for rows in self._read("streams", ["stream", "teams"]) for row in rows.to_pylist())
        return {row["stream"]: row["teams"] or [] for row in described}

    def _with_results(self, rows: pa.Table) -> pa.Table:
        stream, episode, team, win, rank = (rows[name].to_pylist() for name in (*_EPISODE, "team", "win", "rank"))
        for row, key in enumerate(zip(stream, episode, strict=True)):
            for verdict in self._verdicts.get(key, ()):
                ranks = dict(zip(self._teams.get(key[0], ()), verdict["team_ranking"] or (), strict=False))
                if team[row] in ranks:
                    win[row], rank[row] = ranks[team[row]] == 0, ranks[team[row]]
                elif verdict["win"] is not None:
                    win[row] = verdict["win"]
        for name, values in (("win", win), ("rank", rank)):
            rows = rows.set_column(rows.schema.get_field_index(name), name, pa.array(values, rows[name].type))
        return rows
