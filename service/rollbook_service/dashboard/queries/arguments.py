"""A query's arguments. They come from an address that anyone may have edited, so each is checked as it is taken."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from rollbook import Book, StoredRun
from rollbook._base import limits
from rollbook._base.arguments import is_unicode
from rollbook._base.errors import BadQuery, NotFound
from rollbook._book.book import source_of
from rollbook._measures.envs import Env
from rollbook._reading.source import find_runs
from rollbook._reading.stored_run import without_damaged

RunKey = tuple[str, str]  # a project and an id
MOST_BY_ID = 100  # more are found sooner in the catalog
_MOST_TEXTS = 1000


class Arguments:
    def __init__(self, given: Any) -> None:
        if not isinstance(given, dict):
            raise BadQuery("a query's arguments must be a JSON object")
        self._given = given

    @classmethod
    def parse(cls, body: bytes) -> "Arguments":
        try:
            given = json.loads(body)
        except (ValueError, RecursionError):
            given = None
        return cls(given)

    def has(self, name: str) -> bool:
        return self._given.get(name) is not None

    def text(self, name: str, default: str | None = None) -> str:
        value = self._given[name] if self.has(name) else default
        if not _is_text(value):
            raise BadQuery(f"{name} must be text; check the address")
        return str(value)

    def name(self, name: str, default: str | None = None) -> str:
        """Text as a phase, a metric or a config key may have it."""
        if not 0 < len((value := self.text(name, default)).encode()) <= limits.NAME_BYTES:
            raise BadQuery(f"{name} must have 1 to {limits.NAME_BYTES:,} bytes; check the address")
        return value

    def texts(self, name: str) -> list[str]:
        """One text, a list of them, or none. Each comes once."""
        given = self._given[name] if self.has(name) else []
        values = given if isinstance(given, list) else [given]
        if len(values) > _MOST_TEXTS or not all(map(_is_text, values)):
            raise BadQuery(f"{name} must be text, or a list of up to {_MOST_TEXTS:,} texts; check the address")
        return list(dict.fromkeys(values))

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        if (value := self.text(name, default)) not in choices:
            raise BadQuery(f"{name} must be one of {', '.join(choices)}; check the address")
        return value

    def whole(self, name: str, default: int | None = None, least: int = 0) -> int:
        value = self._given[name] if self.has(name) else default
        if type(value) is not int or not least <= value <= 2**62:
            raise BadQuery(f"{name} must be a whole number from {least} up; check the address")
        return value

    def optional_whole(self, name: str) -> int | None:
        return self.whole(name) if self.has(name) else None

    def share(self, name: str) -> float:
        value = self._given.get(name)
        if not isinstance(value, (int, float)) or isinstance(value, bool) or not 0 <= value <= 1:
            raise BadQuery(f"{name} must be a number from 0 to 1; check the address")
        return float(value)

    def flag(self, name: str) -> bool:
        return self._given.get(name) is True

    def envs(self) -> set[Env] | None:
        if not self.has("envs"):
            return None
        if not isinstance(envs := self._given["envs"], list) or not all(map(_is_env, envs)):
            raise BadQuery("envs must list pairs of an env id and a flag")
        return {Env(*env) for env in envs}

    def runs(self, book: Book) -> list[StoredRun]:
        """Without those that have been deleted meanwhile, or are damaged."""
        if not isinstance(keys := self._given.get("runs"), list):
            raise BadQuery("runs must be a list")
        return without_damaged(_find(book, list(dict.fromkeys(map(_run_key, keys)))))

    def picked(self) -> set[tuple[str | None, str]]:
        """Projects and ids, in which a project of None stands for any."""
        if not isinstance(keys := self._given["picked"] if self.has("picked") else [], list):
            raise BadQuery("picked must be a list")
        return {
            (None, key[1]) if isinstance(key, list) and key[:-1] == [None] and _is_text(key[1]) else _run_key(key)
            for key in keys
        }

    def run(self, book: Book) -> StoredRun:
        key = _run_key(self._given.get("run"))
        if not (found := _find(book, [key])):
            raise NotFound(f"project {key[0]!r} has no run {key[1]!r}; it may have been deleted")
        return found[0]


def _find(book: Book, keys: Sequence[RunKey]) -> list[StoredRun]:
    source, by_project = source_of(book), dict[str, list[str]]()
    for project, id in keys:
        by_project.setdefault(project, []).append(id)
    listed = [
        run
        for project, ids in by_project.items()
        for run in find_runs(source, project, ids=ids if len(ids) <= MOST_BY_ID else ())
    ]
    by_key = {(run.project, run.id): run for run in listed}
    return [StoredRun(source, by_key[key]) for key in keys if key in by_key]


def _run_key(value: Any) -> RunKey:
    if not (isinstance(value, list) and len(value) == 2 and all(_is_text(part) and part for part in value)):
        raise BadQuery("a run is named by its project and its id; check the address")
    return value[0], value[1]


def _is_env(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) in ([str, bool], [type(None), bool])


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and is_unicode(value)
