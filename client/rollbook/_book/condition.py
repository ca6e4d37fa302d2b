"""A condition on the table `episodes`, by which exports and `Book.transitions` choose lives."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import BadQuery
from rollbook._book.sql import run_query
from rollbook._book.sql_tree import Node, nodes_of
from rollbook._reading.games import GAME_COLUMNS, RAW_COLUMNS, with_whole_games
from rollbook._reading.source import Listing, Source, asked_for
from rollbook._reading.stored_run import StoredRun, summary_of
from rollbook._store.arrow import flat, to_numpy
from rollbook._store.schemas import table_schema
from rollbook.v1 import service_pb2

_COLUMNS = ["run", "stream", "episode", "agent", "life", "length", "outcome", "has_steps"]
_MAKE_ROWS = {"unnest", "unlist", "generate_subscripts", "regexp_split_to_table"}


class SomeRuns:
    """A source with only the given runs, so that a subquery of the condition sees no others."""

    def __init__(self, source: Source, runs: Sequence[StoredRun]) -> None:
        self._source = source
        self._runs = [summary_of(run) for run in runs]

    def runs(self, request: service_pb2.ListRunsRequest) -> Listing:
        return Listing(asked_for([own for own in self._runs if request.project in ("", own.project)], request), {})

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        return self._source.scan(request)


class LifeCondition:
    """DuckDB's SQL, or None for a condition that every life passes. `option` is what the user knows it as."""

    def __init__(self, text: str | None, option: str) -> None:
        if text is not None and not text.strip():
            raise BadQuery(f'{option} is empty; pass a condition, such as "total_reward > 100"')
        self._text = text
        self._option = option
        tree = {} if text is None else self._parsed(text)
        of_subqueries = {id(node) for outer in nodes_of(tree) for node in nodes_of(outer.get("subquery"))}
        own = [node for node in nodes_of(tree) if id(node) not in of_subqueries]
        windows = [node for node in own if node.get("class") == "WINDOW"]
        functions = {node.get("function_name", "").lower() for node in own}
        if functions & _MAKE_ROWS:
            raise self._refusal(f"{min(functions & _MAKE_ROWS)} gives an episode several rows, or none")
        self._named, self._ranked = _named(tree), _named(windows)
        self._depends_on_order = bool(windows) or "random" in functions

    def _parsed(self, text: str) -> Node:
        """Text that closes a bracket which it did not open could add clauses or statements, and fails as the second."""
        with duckdb.connect() as connection:
            for query in (f"select ({text}\n)", f"select case when {text}\nthen 1 end"):
                ((parsed,),) = connection.execute("select json_serialize_sql(?::varchar)", [query]).fetchall()
                tree: Node = json.loads(parsed)
                if tree["error"]:
                    raise self._refusal(f"{text!r} is not one expression ({tree['error_message'].splitlines()[0]})")
        return tree

    def _refusal(self, cause: object) -> BadQuery:
        return BadQuery(f'{self._option} must be a condition on episodes, such as "length > 9": {cause}')

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether it ranks lives or looks at their games' scores, which means nothing for one that was interrupted."""
        return bool(self._ranked or self._named & RAW_COLUMNS)

    def judge(self, source: Source, more: Sequence[str] = (), *, ranks_interrupted: bool = False) -> pa.Table:
        """Each ended life's key, `length`, `outcome`, `has_steps`, the SQL expressions `more`, and lastly `chosen`."""
        columns = [*dict.fromkeys([*_COLUMNS, *(GAME_COLUMNS if self._named & RAW_COLUMNS else ())]), *more]
        # A life without a reward has no place in a ranking by it, and must not count toward the size of a tenth.
        rewards = sorted(self._ranked & {"total_reward", *RAW_COLUMNS})
        among = " or ".join(f"{name} is not null" for name in rewards) or "true"
        lives = self._judged(source, columns, among)
        is_interrupted = pc.equal(lives["outcome"], "interrupted")
        if self._text is not None and not ranks_interrupted and pc.any(is_interrupted).as_py():
            # Where every step costs, those cut short have the best rewards, and would take the places in a best tenth.
            completed = self._judged(source, columns, f"({among}) and outcome != 'interrupted'")
            lives = pa.concat_tables([completed, lives.filter(is_interrupted)])
        if among != "true":
            lives = pa.concat_tables([lives, self._judged(source, columns, f"not ({among})", "false")])
        if self._named & RAW_COLUMNS:
            chosen = to_numpy(lives["chosen"])
            # What an interrupted game had scored by then is not its score.
            counts = to_numpy(pc.not_equal(lives["outcome"], "interrupted")) | ranks_interrupted
            chosen = chosen | with_whole_games(lives, chosen & counts)
            lives = lives.set_column(lives.num_columns - 1, "chosen", flat(chosen))
        return lives

    def _judged(self, source: Source, columns: Sequence[str], among: str, instead: str | None = None) -> pa.Table:
        """The rows of `episodes` that pass `among`, which are all that a window of the condition sees."""
        # The condition is a column, where unlike in a WHERE clause it may use a window.
        selected = f"{', '.join(columns)}, ({instead or self._text or 'true'}\n) as chosen"
        rows = f"episodes where {among}"
        if self._depends_on_order:  # shards must break ties alike, in whatever order the rows are stored
            words = set(re.findall(r"\w+", selected.lower()))
            used = ", ".join(f'"{name}"' for name in table_schema("episodes").names if name in words)
            rows = f"(select {used} from {rows} order by run, stream, episode, agent, life) episodes"
        try:
            lives = run_query(source, None, f"select {selected} from {rows}", False, repeats=self._text is not None)
        except BadQuery as error:
            if self._text is None:
                raise
            raise self._refusal(error) from None
        if lives.column_names[len(columns) :] != ["chosen"] or lives["chosen"].type != pa.bool_():
            raise BadQuery(
                f'{self._option} must be true or false for each episode, as "length > 9" is; {self._text!r} is not'
            )
        return lives.set_column(lives.num_columns - 1, "chosen", lives["chosen"].fill_null(False))


def _named(tree: Any) -> set[str]:
    return {node["column_names"][-1].lower() for node in nodes_of(tree) if node.get("class") == "COLUMN_REF"}
