"""`open`, and the `Book` that it returns."""

import difflib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from rollbook._base.arguments import check_choice, check_text
from rollbook._base.errors import BadQuery, NotFound, RollbookError
from rollbook._base.labels import check_tag
from rollbook._book.table import run_table
from rollbook._catalog.source import StoreSource
from rollbook._minibatches.dataset import Transitions
from rollbook._minibatches.options import check_options
from rollbook._minibatches.plan import make_plan
from rollbook._reading.cards import MOST_ROWS, book_card
from rollbook._reading.remote import RemoteSource
from rollbook._reading.rollout import Rollout
from rollbook._reading.rollouts import Rollouts
from rollbook._reading.source import Source, find_runs
from rollbook._reading.stored_run import STATES, StoredRun, check_sound, listed, overview, state_name, without_damaged
from rollbook._store.store import Store
from rollbook._transport.address import DEFAULT_FOLDER, parse_address
from rollbook.v1.service_pb2 import ListRunsRequest


def open(url: str | os.PathLike[str] | None = None, *, project: str | None = None, token: str | None = None) -> "Book":
    """Read a store: a folder, `grpc://host:port` or `s3://bucket`; by default `ROLLBOOK_URL` or `./rollbook-data`.

    Whatever is acknowledged is readable at once, live runs included. A bucket alone lacks what is still in its
    server's journal, and a warning says so. Reading changes nothing.

    Args:
        project: The one to read; by default all.
        token: For a server that wants one; by default `ROLLBOOK_TOKEN`.

    Raises:
        RollbookError: There is no such store, its bucket does not answer, or it has a newer format.
    """
    address = parse_address(url, token, buckets=True)
    project = None if project is None else check_text(project, "project")
    if address.store is None:
        return Book(RemoteSource(address), str(address), project)
    store = Store(address.store)
    store.files.check()
    # A folder without the marker may still hold projects that were copied into it.
    if not store.exists() and not any(map(store.record_files_by_run, store.projects(None))):
        if address.folder is None:
            raise RollbookError(f"there is no store at {address}; pass what its server has as --store")
        _refuse_near_miss(address.folder)
    return Book(StoreSource(store), str(address), project)


def _refuse_near_miss(folder: Path) -> None:
    """Raise if `folder`, which holds no runs, is missing or is just beside a store: "no runs" would mislead."""
    if not folder.is_dir():
        raise RollbookError(f"there is no store at {folder}; record a run first (try `rollbook demo`), or pass a url")
    if Store(folder / DEFAULT_FOLDER).exists():
        raise RollbookError(f"{folder} is not a store, but holds one; pass {folder / DEFAULT_FOLDER} as the url")
    if Store(folder.parent).exists():
        raise RollbookError(f"{folder} is inside a store; pass {folder.parent} as the url, and name the project apart")


class Book:
    """The runs of one project, or of all. `rollbook.open` makes it."""

    def __init__(self, source: Source, url: str, project: str | None) -> None:
        self._source = source
        self._url = url
        self._project = project

    def __repr__(self) -> str:
        return f"<rollbook.Book of {self._where}>"

    def _repr_html_(self) -> str:
        runs, counts = self._source.runs(ListRunsRequest(project=self._project, newest=MOST_ROWS))
        newest = [overview(StoredRun(self._source, run)) for run in reversed(runs)]
        return book_card(self._where, newest, sum(counts.values()) or len(runs))

    def runs(self, *, group: str | None = None, state: str | None = None, tag: str | None = None) -> list[StoredRun]:
        """In order of start."""
        tag = None if tag is None else check_tag(tag)
        if state is not None:
            check_choice(state, "state", STATES)
        return [
            StoredRun(self._source, run)
            for run in find_runs(self._source, self._project)
            if (group is None or group == run.group) and (state is None or state == state_name(run))
            if tag is None or tag in run.tags
        ]

    def run(self, id_or_name: str) -> StoredRun:
        """Raises `RollbookError`, which lists the choices, if no run or several have that id or name."""
        wanted = [check_text(id_or_name, "a run's id or name")]
        matches = find_runs(self._source, self._project, ids=wanted)
        if not (matches := matches or find_runs(self._source, self._project, names=wanted)):
            names = list(dict.fromkeys(run.name for run in reversed(find_runs(self._source, self._project))))
            near = difflib.get_close_matches(id_or_name, names) or names
            choices = f"it has {listed(near)}" if near else "it has no runs"
            raise NotFound(f"{self._where} has no run with the id or name {id_or_name!r}; {choices}")
        if len({run.id for run in matches}) > 1:
            raise NotFound(f"several runs are named {id_or_name!r}; pass one's id: {listed([m.id for m in matches])}")
        if len(matches) > 1:
            projects = listed([run.project for run in matches])
            raise NotFound(f"several projects have a run {id_or_name!r}; choose one as the project: {projects}")
        return StoredRun(self._source, matches[0])

    def table(
        self, runs: Iterable[StoredRun] | None = None, *, phase: str | None = None, last: float = 0.1
    ) -> pa.Table:
        """A row for each of `runs`, or for each run of the book in order of start.

        The columns are `run`, `name`, `group`, `state`, `steps`, `score`, the score's `phase` and `env`, `project`,
        `config/<key>` and each metric's last value as `metric/<name>`. A config key whose values no one Arrow type
        holds exactly has the JSON of each.

        Args:
            phase: Whose episodes give the score; by default `eval` in a run that has a score there, or else `train`.
            last: The score is the mean over this share of the run's clock, as in `analysis.compare`.
        """
        return run_table(self._source, self._project, runs, phase, last)

    def sql(self, query: str, *, superseded: bool = False) -> pa.Table:
        """Run a DuckDB query, in this process, over the tables of all these runs and the table `runs`."""
        from rollbook._book.sql import run_query

        return run_query(self._source, self._project, query, superseded)

    def rollouts(self, keys: Any, *, superseded: bool = False) -> Sequence[Rollout]:
        """The rollouts that an Arrow table of `run`, `stream` and `episode` names, in its order."""
        try:
            keys = keys if isinstance(keys, pa.Table) else pa.table(keys)
        except (TypeError, ValueError):
            raise BadQuery(
                f"keys must be a table of run, stream and episode, as book.sql gives, not {type(keys).__name__}"
            ) from None
        if not {"run", "stream", "episode"} <= set(keys.column_names):
            raise BadQuery(f"keys must have the columns run, stream and episode, and has {listed(keys.column_names)}")
        ids, streams, episodes = (keys[name].to_pylist() for name in ("run", "stream", "episode"))
        if None in (*ids, *streams, *episodes):
            raise BadQuery("keys has a null run, stream or episode; leave those rows out")
        runs = {run: self.run(run)._view(superseded) for run in set(ids)}
        return Rollouts([(runs[run], key) for run, key in zip(ids, zip(streams, episodes, strict=True), strict=True)])

    def transitions(
        self,
        runs: StoredRun | str | Iterable[StoredRun | str] | None = None,
        *,
        batch_size: int,
        where: str | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        length: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        shard: tuple[int, int] | None = None,
        memory: str | int = "512MiB",
    ) -> Transitions:
        """Minibatches with the keys of `Rollout.arrays`, and `discount`. Each pass gives each transition once.

        The lives are chosen now, and their steps are read during each pass. A PyTorch `DataLoader` takes the result as
        an iterable dataset, with `batch_size=None` and any number of workers.

        Args:
            runs: Runs, ids or names; by default all.
            where: A DuckDB condition on the table `episodes`, which chooses lives. It may use windows.
            n_step: `reward` sums this many steps, or those left in the life, and `next_obs` follows the last of them.
            gamma: Discounts those rewards. `discount` is `gamma` to the power of their number, or 0 after a
                termination and where there is no `next_obs`.
            length: Gives sequences of this many transitions of one life. A `mask` is false in their padding.
            seed: Decides the order of each pass.
            shard: `(i, n)` keeps the `i`th of `n` equal shares. All must have the same options, but for `seed`.
            memory: What each process that iterates may hold of the steps, in bytes or as in `"2GiB"`.

        Raises:
            TypeError, ValueError: An argument is wrong.
            RollbookError: No transition is chosen, or no one array can hold the values of the chosen ones.
        """
        from rollbook._book.choosing import chosen_lives

        options = check_options(batch_size, n_step, gamma, length, shuffle, seed, shard, memory)
        chosen = self._sound_runs(runs)
        lives = chosen_lives(self._source, chosen, where)
        return Transitions(self._source, make_plan(self._source, chosen, lives, options, with_open=where is None))

    def _sound_runs(self, runs: StoredRun | str | Iterable[StoredRun | str] | None) -> list[StoredRun]:
        """Each once and as it is now, in order of start. A damaged one raises if it was asked for."""
        if runs is None:
            return without_damaged(self.runs())
        given = [runs] if isinstance(runs, str) or not isinstance(runs, Iterable) else list(runs)
        if wrong := [run for run in given if not isinstance(run, (str, StoredRun))]:
            raise TypeError(f"runs must be stored runs, ids or names, not {type(wrong[0]).__name__}")
        wanted = {(run.project, run.id) for run in (self.run(one) if isinstance(one, str) else one for one in given)}
        found = find_runs(self._source, self._project, ids={id for _, id in wanted}) if wanted else []
        if missing := wanted - {(run.project, run.id) for run in found}:
            raise NotFound(f"{self._where} has no run with the id {min(missing)[1]!r}")
        return [check_sound(StoredRun(self._source, run)) for run in found if (run.project, run.id) in wanted]

    @property
    def _where(self) -> str:
        return self._url if self._project is None else f"project {self._project!r} at {self._url}"


def source_of(book: Book) -> Source:
    """Return what the book reads from. It is a function so that it stays out of the public interface."""
    return book._source
