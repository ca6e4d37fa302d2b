"""What a run's streams were played in, as far as that decides which episodes may be averaged together."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._measures.numbering import Numbering
from rollbook._reading.stored_run import StoredRun
from rollbook._store.arrow import flat, to_numpy

TRANSFORMED = "transformed reward"


class Env(NamedTuple):
    id: str | None  # None if it is not known
    transformed: bool  # the values are rewards that were changed beneath the recorder


class StreamEnv(NamedTuple):
    id: str
    phase: str
    env: Env


@dataclass(frozen=True)
class Envs:
    """The envs of some streams of one run."""

    by_stream: dict[str, Env]
    default: Env  # for the rows of any other stream, and for logged values

    @staticmethod
    def of_episodes(streams: Iterable[StreamEnv], phase: str, *, is_reward: bool) -> "Envs":
        """A stream that names no env is taken to be of the one that the others name, if they name just one."""
        own = [stream for stream in streams if stream.phase == phase]
        if not own:
            return Envs.of_logs(streams)
        ids = {stream.env.id for stream in own} - {None}
        sole = ids.pop() if len(ids) == 1 else None
        by_stream = {stream.id: Env(stream.env.id or sole, is_reward and stream.env.transformed) for stream in own}
        envs = set(by_stream.values())
        return Envs(by_stream, envs.pop() if len(envs) == 1 else Env(sole, False))

    @staticmethod
    def of_logs(streams: Iterable[StreamEnv]) -> "Envs":
        """Logged values belong to all that the run trains on."""
        named = [(stream.phase, stream.env.id) for stream in streams if stream.env.id]
        ids = {id for phase, id in named if phase == "train"} or {id for _, id in named}
        return Envs({}, Env(" + ".join(sorted(ids)) or None, False))

    @property
    def distinct(self) -> list[Env]:
        return list(dict.fromkeys(self.by_stream.values())) or [self.default]

    @property
    def columns(self) -> list[str]:
        """Those that `split` needs. Stream ids cost more to read than all the rest of a curve."""
        return ["stream"] if len(self.distinct) > 1 else []

    def of_stream(self, stream: str) -> Env:
        return self.by_stream.get(stream, self.default)

    def split(self, rows: pa.Table) -> Iterator[tuple[Env, pa.Table]]:
        """The rows of each env that has any, in the order that they had."""
        if not rows.num_rows:
            return
        if not self.columns:
            yield self.default, rows
            return
        streams, envs = pc.dictionary_encode(rows["stream"].combine_chunks()), Numbering()
        numbers = envs.of_values(map(self.of_stream, streams.dictionary.to_pylist()))[to_numpy(streams.indices)]
        places = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
        for own in places:
            yield self.of_stream(rows["stream"][int(own[0])].as_py()), rows.take(flat(own))


def streams_of(run: StoredRun, superseded: bool = False) -> list[StreamEnv]:
    rows = run.scan("streams", columns=["stream", "phase", "env_id", "transformed"], superseded=superseded).read_all()
    return [
        StreamEnv(row["stream"], row["phase"], Env(row["env_id"] or None, bool(row["transformed"])))
        for row in rows.to_pylist()
    ]


def value_name(plain: str, transformed: Collection[bool]) -> str:
    """What to call some values together, given whether each is a transformed reward."""
    if not any(transformed):
        return plain
    return TRANSFORMED if all(transformed) else f"{plain} and {TRANSFORMED}"
