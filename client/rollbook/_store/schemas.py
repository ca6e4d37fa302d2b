"""The columns of each table. docs/tables.md says what they mean."""

from collections.abc import Mapping
from functools import cache

import pyarrow as pa

from rollbook._columns.layout import NULL, Layout
from rollbook._store.arrow import list_type, value_field

VALUE_COLUMNS = ("obs", "action", "info")  # their types follow what was recorded

_TEXT, _INT, _SMALL, _FLOAT, _FLAG = pa.string(), pa.int64(), pa.int32(), pa.float64(), pa.bool_()
_TIME = pa.timestamp("us", "UTC")

_COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "steps": {
        "stream": _TEXT,
        "phase": _TEXT,
        "episode": _INT,
        "t": _INT,
        "lane": _SMALL,
        "agent": _TEXT,
        "life": _SMALL,
        "stage": _TEXT,
        "obs": pa.null(),
        "action": pa.null(),
        "reward": _FLOAT,
        "terminated": _FLAG,
        "truncated": _FLAG,
        "info": pa.null(),
    },
    "finals": {"stream": _TEXT, "episode": _INT, "agent": _TEXT, "life": _SMALL, "obs": pa.null()},
    "episodes": {
        "stream": _TEXT,
        "phase": _TEXT,
        "episode": _INT,
        "lane": _SMALL,
        "agent": _TEXT,
        "life": _SMALL,
        "team": _TEXT,
        "total_reward": _FLOAT,
        "length": _INT,
        "raw_reward": _FLOAT,
        "raw_length": _INT,
        "outcome": _TEXT,
        "seed": pa.uint64(),
        "win": _FLAG,
        "rank": _INT,
        "info_sums": pa.map_(_TEXT, _FLOAT),
        "reset_info": _TEXT,
        "has_steps": _FLAG,
        "step": _INT,
        "started_at": _TIME,
        "ended_at": _TIME,
        "game": _INT,
    },
    "streams": {
        "stream": _TEXT,
        "name": _TEXT,
        "phase": _TEXT,
        "env_id": _TEXT,
        "wrappers": list_type(_TEXT),
        "observation_space": _TEXT,
        "action_space": _TEXT,
        "lanes": _SMALL,
        "sample": _FLOAT,
        "teams": list_type(_TEXT),
        "created_at": _TIME,
        "autoreset": _TEXT,
        "transformed": _FLAG,
    },
    "annotations": {
        "stream": _TEXT,
        "episode": _INT,
        "index": _INT,
        "params": _TEXT,
        "repeat": _INT,
        "env_config": _TEXT,
        "metrics": _TEXT,
        "win": _FLAG,
        "team_ranking": list_type(_INT),
    },
    "messages": {
        "stream": _TEXT,
        "episode": _INT,
        "t": _INT,
        "index": _INT,
        "sender": _TEXT,
        "receiver": _TEXT,
        "payload": _TEXT,
    },
    "metrics": {"name": _TEXT, "step": _INT, "value": _FLOAT, "time": _TIME},
    "qtables": {
        "agent": _TEXT,
        "version": _INT,
        "step": _INT,
        "saved_at": _TIME,
        "index": _INT,
        "state": _TEXT,
        "actions": list_type(_TEXT),
        "values": list_type(_FLOAT),
        "form": _TEXT,
        "exact": _TEXT,
        "states": _INT,
        "chunk": _INT,
        "checksum": pa.uint32(),
    },
}
# What the files hold besides, for Rollbook's readers to apply to the columns above.
_INTERNAL_COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "metrics": {"nth": _INT},
    "qtables": {"at_own_count": _FLAG},
    "clock": {"time": _TIME, "before": _INT, "step": _INT, "cause": _TEXT, "sets": _INT},
    "amendments": {
        "stream": _TEXT,
        "autoreset": _TEXT,
        "transformed": _FLAG,
        "truncated_episode": _INT,
        "withdraws_scores": _FLAG,
    },
}
# Parts of format 1 lack these, which are null there.
ADDED_COLUMNS = {"game": _INT, "autoreset": _TEXT, "transformed": _FLAG, "nth": _INT, "at_own_count": _FLAG}
TABLES = tuple(_COLUMNS)  # those that users read
STORED_TABLES = tuple(_COLUMNS | _INTERNAL_COLUMNS)


def table_schema(table: str, layouts: Mapping[str, Layout] | None = None) -> pa.Schema:
    """The schema that readers give, with `layouts` for the columns whose types follow what was recorded."""
    return _schema(_COLUMNS[table], layouts) if layouts else _bare_schema(table)


def stored_schema(table: str, layouts: Mapping[str, Layout] | None = None) -> pa.Schema:
    """As `table_schema`, for the files."""
    return _schema(_COLUMNS.get(table, {}) | _INTERNAL_COLUMNS.get(table, {}), layouts or {})


@cache
def _bare_schema(table: str) -> pa.Schema:
    """Every scan asks for it several times, and a curve scans each run."""
    return _schema(_COLUMNS[table], {})


def _schema(own: Mapping[str, pa.DataType], layouts: Mapping[str, Layout]) -> pa.Schema:
    columns = {"run": _TEXT, "writer": _TEXT, **own}
    return pa.schema(
        value_field(name, layouts.get(name, NULL)) if name in VALUE_COLUMNS else pa.field(name, type)
        for name, type in columns.items()
    )
