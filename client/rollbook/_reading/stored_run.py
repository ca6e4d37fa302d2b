"""A run as it is read back."""

import datetime
import hashlib
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from rollbook._base.arguments import check_text
from rollbook._base.errors import Damaged, NotFound, warn
from rollbook._columns import codec
from rollbook._reading.cards import run_card
from rollbook._reading.configs import config_changes
from rollbook._reading.editing import UNCHANGED, Unchanged, edit_run
from rollbook._reading.episode_rows import fetch_only
from rollbook._reading.episode_steps import EpisodeSteps
from rollbook._reading.files import StoredFile, StoredMedia, list_files, list_media
from rollbook._reading.games import GAME_COLUMNS, RAW_COLUMNS, is_among, with_whole_games
from rollbook._reading.qtable import QTable, list_qtables
from rollbook._reading.rollout import Rollout
from rollbook._reading.rollouts import Rollouts
from rollbook._reading.run_tables import RunTables
from rollbook._reading.source import Source, find_runs
from rollbook._store.arrow import flat
from rollbook.v1 import runs_pb2

STATES = ("running", "finished", "exited", "failed", "lost", "damaged")
_LIFE = ["stream", "episode", "agent", "life"]
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.timezone.utc)


def state_name(run: runs_pb2.Run) -> str:
    return str(runs_pb2.RunState.Name(run.state)).removeprefix("RUN_STATE_").lower()


def utc(micros: int) -> datetime.datetime:
    return _EPOCH + datetime.timedelta(microseconds=micros)


class StoredRun:
    """Each call reads the store anew, so a live run's tables grow and its `state` changes.

    Table methods take `columns=`, `superseded=True` to include what a resumed run has replaced, and filters by
    column. A filter is a value, a list of values or a slice; `stream=` takes an id or a name.
    """

    def __init__(self, source: Source, summary: runs_pb2.Run) -> None:
        self.id: str = summary.id
        self.project: str = summary.project
        self.user: str = summary.user
        self._summary = summary
        self._source = source

    def __repr__(self) -> str:
        return f"<rollbook.StoredRun {self.name!r} of {self.project!r}, id {self.id!r}>"

    def _repr_html_(self) -> str:
        self._current()
        return run_card(overview(self), self.notes, self.config)

    @cached_property
    def started_at(self) -> datetime.datetime:
        return utc(self._summary.started_at_micros)

    @cached_property
    def _tables(self) -> RunTables:
        return RunTables(self._source, self.project, self.id)

    @property
    def name(self) -> str:
        return self._summary.name

    @property
    def group(self) -> str | None:
        return self._summary.group if self._summary.HasField("group") else None

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(self._summary.tags)

    @property
    def notes(self) -> str:
        return self._summary.notes

    @property
    def config(self) -> dict[Any, Any]:
        """That of the first writer that gave one, with what `run.config.update` has changed."""
        return dict(codec.loads(self._summary.config))

    @property
    def config_changes(self) -> list[dict[str, Any]]:
        """Each `init` whose config differs from the one before it, as that of a resumed attempt may.

        It has its `writer`, `started_at` and `resume_step`, and the entries that differ as `before` and `after`, with
        nested keys as `a/b`.
        """
        return [
            {"writer": writer.id, "started_at": utc(writer.started_at_micros)}
            | {"resume_step": writer.resume_step if writer.HasField("resume_step") else None}
            | {"before": before, "after": after}
            for run in find_runs(self._source, self.project, run=self.id)
            for writer, before, after in config_changes(run.writers)
        ]

    def update(
        self,
        *,
        name: str | Unchanged = UNCHANGED,
        group: str | Unchanged | None = UNCHANGED,
        tags: Iterable[str] | Unchanged = UNCHANGED,
        notes: str | Unchanged = UNCHANGED,
    ) -> None:
        """Replace those that are given, in the store. `group=None` takes the run out of its group.

        Raises:
            TypeError, ValueError: An argument is wrong, and nothing was changed.
            RollbookError: The run is gone, the store cannot be written, or the token may not edit this run.
        """
        edit_run(self._source, self._summary, name, group, tags, notes)
        self._current()

    @property
    def state(self) -> str:
        """`running`, `finished`, `exited`, `failed`, `lost` or `damaged`."""
        return state_name(self._current())

    @property
    def dropped(self) -> dict[str, int]:
        """What could not be recorded: a reason to a count."""
        return dict(sorted(self._current().dropped.items()))

    @property
    def writers(self) -> list[dict[str, Any]]:
        """Each writer's `id`, `started_at`, `user`, `host`, `git_commit`, `versions`, `config` and `resume_step`."""
        return [
            {name: getattr(writer, name) for name in ("id", "user", "host", "git_commit")}
            | {"started_at": utc(writer.started_at_micros), "versions": dict(sorted(writer.versions.items()))}
            | {"config": codec.loads(writer.config or "{}")}
            | {"resume_step": writer.resume_step if writer.HasField("resume_step") else None}
            for run in find_runs(self._source, self.project, run=self.id)
            for writer in run.writers
        ]

    def steps(self, *, columns: Sequence[str] | None = None, superseded: bool = False, **filters: Any) -> pa.Table:
        """In order of stream creation, episode, `t` and agent."""
        return self._view(superseded).read("steps", columns, filters)

    def episodes(self, *, columns: Sequence[str] | None = None, superseded: bool = False, **filters: Any) -> pa.Table:
        """A row for each life that has ended, in order of stream creation, episode and agent."""
        return self._view(superseded).read("episodes", columns, filters)

    def metrics(self, *, columns: Sequence[str] | None = None, superseded: bool = False, **filters: Any) -> pa.Table:
        """In order of name and step."""
        return self._view(superseded).read("metrics", columns, filters)

    def scan(
        self, table: str, *, columns: Sequence[str] | None = None, superseded: bool = False, **filters: Any
    ) -> pa.RecordBatchReader:
        """The record batches of any table, in bounded memory and in no set order."""
        pieces = self._view(superseded).scan(table, columns, filters)
        schema = next(pieces).schema
        return pa.RecordBatchReader.from_batches(schema, (batch for piece in pieces for batch in piece.to_batches()))

    def rollouts(self, *, superseded: bool = False, **filters: Any) -> Sequence[Rollout]:
        """The episodes that have a row of `episodes` that passes `filters`, in that table's order.

        A filter on `raw_reward` or `raw_length` chooses whole games: where lives are episodes, it gives them all.
        Steps are read as the sequence is used, a group at a time.
        """
        tables = self._view(superseded)
        rows = tables.read("episodes", _LIFE, filters)
        if rows.num_rows and RAW_COLUMNS & filters.keys():
            lives = tables.read("episodes", GAME_COLUMNS, {"stream": rows["stream"].unique().to_pylist()})
            rows = lives.filter(flat(with_whole_games(lives, is_among(lives, rows, _LIFE))))
        keys = dict.fromkeys(zip(rows["stream"].to_pylist(), rows["episode"].to_pylist(), strict=True))
        return Rollouts([(tables, key) for key in keys])

    def rollout(self, episode: int, stream: str | None = None, *, superseded: bool = False) -> Rollout:
        """One episode, which may still be open. `stream`, an id or a name, is needed if several have that number."""
        tables, episode = self._view(superseded), operator.index(episode)
        filters = {"episode": episode} | ({} if stream is None else {"stream": stream})
        if (found := fetch_only(tables, filters)) is not None:
            rows, has_steps = found
            return Rollout(self.id, EpisodeSteps(rows, None if has_steps else tables), tables=tables)
        pieces = (piece for table in ("episodes", "steps") for piece in tables.scan(table, ["stream"], filters))
        streams = list(dict.fromkeys(name for piece in pieces for name in piece["stream"].unique().to_pylist()))
        if len(streams) > 1:
            raise NotFound(f"several streams have an episode {episode}; pass one as stream=: {listed(streams)}")
        where = "" if stream is None else f" in stream {stream!r}"
        raise NotFound(f"run {self.name!r} has no episode {episode}{where}; episodes() lists those that it has")

    def qtables(self, *, superseded: bool = False) -> list[QTable]:
        """Every whole version of every agent's Q-table, in order of saving."""
        return list_qtables(self._view(superseded))

    def qtable(self, agent: Hashable = None, version: int = -1, *, superseded: bool = False) -> QTable:
        """One of an agent's versions, indexed in order of saving. `agent` may be left out if there is only one."""
        by_agent: dict[str, list[QTable]] = {}
        for saved in self.qtables(superseded=superseded):
            by_agent.setdefault(codec.id_text(saved.agent), []).append(saved)
        if not by_agent:
            raise NotFound(f"run {self.name!r} has no Q-table; save one with run.save_qtable")
        name = next(iter(by_agent)) if agent is None and len(by_agent) == 1 else codec.id_text(agent)
        if name not in by_agent:
            agents = listed([versions[0].agent for versions in by_agent.values()])
            raise NotFound(f"run {self.name!r} has Q-tables of these agents; pass one as agent=: {agents}")
        if not -len(by_agent[name]) <= operator.index(version) < len(by_agent[name]):
            raise NotFound(f"there is no version {version}; that agent has versions 0 to {len(by_agent[name]) - 1}")
        return by_agent[name][version]

    def files(self, name: str | None = None, *, superseded: bool = False) -> list[StoredFile]:
        """Every version of every file that `Run.save` was given, or of one, in order of name and step."""
        return list_files(self._view(superseded), {"kind": "file"} | ({} if name is None else {"name": name}))

    def file(self, name: str, step: int | None = None, *, superseded: bool = False) -> StoredFile:
        """The latest version at or before `step`, by default of all."""
        versions = self.files(check_text(name, "name"), superseded=superseded)
        if not versions:
            names = list(dict.fromkeys(saved.name for saved in self.files(superseded=superseded)))
            remedy = f"it has {listed(names)}" if names else "save one with run.save"
            raise NotFound(f"run {self.name!r} has no file {name!r}; {remedy}")
        if step is not None and step < versions[0].step:
            raise NotFound(f"{name!r} has no version up to step {step:,}; its first is at step {versions[0].step:,}")
        return next(saved for saved in reversed(versions) if step is None or saved.step <= step)

    def media(self, name: str | None = None, *, superseded: bool = False, **filters: Any) -> list[StoredMedia]:
        """The histograms, images, videos and texts, of one name or of all, in order of name and step."""
        return list_media(self._view(superseded), filters | ({} if name is None else {"name": name}))

    def _view(self, superseded: bool) -> RunTables:
        return replace(check_sound(self)._tables, superseded=bool(superseded))

    def _current(self) -> runs_pb2.Run:
        self._summary = next(iter(find_runs(self._source, self.project, ids=[self.id])), self._summary)
        return self._summary


def summary_of(run: StoredRun) -> runs_pb2.Run:
    """Return the run as the store last described it, without asking again."""
    return run._summary


def version_of(run: runs_pb2.Run) -> str:
    """Return a text that changes with a batch, a late sync, a deleted table and a new run of the same id."""
    facts = run.started_at_micros, run.heard_at_micros, run.size_bytes, run.writer_count, run.config
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def tables_of(run: StoredRun) -> RunTables:
    """Return the run's tables, without the rows that are superseded."""
    return run._view(superseded=False)


def overview(run: StoredRun) -> dict[str, Any]:
    """Return the facts that a list of runs shows. The run's own properties would ask the store once for each."""
    summary = summary_of(run)
    return {
        "project": run.project,
        "name": run.name,
        "id": run.id,
        "group": run.group,
        "tags": list(run.tags),
        "state": state_name(summary),
        "steps": summary.steps,
        "episodes": summary.episodes,
        "user": run.user,
        "size_bytes": summary.size_bytes,
        "started_at": run.started_at,
        "ended_at": utc(summary.ended_at_micros) if summary.HasField("ended_at_micros") else None,
        "heard_at": utc(summary.heard_at_micros),
        "edited_at": utc(summary.edited_at_micros) if summary.edited_at_micros else None,
        "dropped": dict(sorted(summary.dropped.items())),
        "damage": summary.damage or None,
    }


def check_sound(run: StoredRun) -> StoredRun:
    if run._summary.damage and run._current().damage:
        raise Damaged(f"run {run.name!r} is damaged: {run._summary.damage}")
    return run


def without_damaged(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """For a read of many runs. It warns of those that it leaves out."""
    warn_of_damaged([run for run in runs if summary_of(run).damage])
    return [run for run in runs if not summary_of(run).damage]


def warn_of_damaged(runs: Sequence[StoredRun]) -> None:
    if runs:
        warn(f"damaged runs are left out: {listed([run.name for run in runs])}; `rollbook verify` says why")


def listed(choices: Sequence[Any], most: int = 10) -> str:
    more = f" and {len(choices) - most:,} more" if len(choices) > most else ""
    return ", ".join(map(repr, choices[:most])) + more
