"""A run's final score and the last value of each of its metrics, which the catalog keeps until the run changes."""

import math
import time
from collections.abc import Sequence
from fractions import Fraction

import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import BadQuery, RollbookError
from rollbook._catalog.database import Database, KeptResults
from rollbook._measures.envs import streams_of
from rollbook._measures.measures import Measure, read
from rollbook._measures.threads import for_each
from rollbook._reading.source import Source
from rollbook._reading.stored_run import StoredRun, version_of
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import RunFolder
from rollbook.v1 import runs_pb2

_SAVED_AT_ONCE = 200
_ORDER = [("name", "ascending"), ("step", "ascending"), ("time", "ascending")]


def add_results(source: Source, database: Database, runs: Sequence[runs_pb2.Run], scoring: runs_pb2.Scoring) -> None:
    """Fill in each run's `results`."""
    if not 0 < scoring.last <= 1:
        raise BadQuery(f"last is a share, so it must be above 0 and at most 1, not {scoring.last!r}")
    key, began, lacking = f"{scoring.last!r} {scoring.phase}", time.time(), []
    for run in runs:
        folder, version = RunFolder.of(run.project, run.id), version_of(run)
        kept = None if run.damage else database.results(folder, key)
        may_be_stale = kept is not None and run.state == runs_pb2.RUN_STATE_RUNNING
        if kept and (kept.version == version or (may_be_stale and 0 <= began - kept.made_at < scoring.stale_seconds)):
            run.results.ParseFromString(kept.data)
        elif not run.damage:
            lacking.append((run, folder, version))
    for start in range(0, len(lacking), _SAVED_AT_ONCE):
        some, made = lacking[start : start + _SAVED_AT_ONCE], []
        found = for_each(some, lambda one: _results(StoredRun(source, one[0]), scoring))
        for (run, folder, version), results in zip(some, found, strict=True):
            run.results.CopyFrom(results)
            if not results.problem:  # restoring a part changes no record
                made.append((folder, KeptResults(version, time.time(), results.SerializeToString())))
        database.put_results(key, made)


def _results(run: StoredRun, scoring: runs_pb2.Scoring) -> runs_pb2.Results:
    try:
        results = _scored(run, scoring)
        results.metrics.update(_last_values(run))
    except StoreUnavailable:
        raise
    except RollbookError as error:
        return runs_pb2.Results(problem=str(error))
    return results


def _scored(run: StoredRun, scoring: runs_pb2.Scoring) -> runs_pb2.Results:
    """As `compare` takes it: a run is one seed however many envs it played, and its score is their mean."""
    streams, share = streams_of(run), Fraction(str(scoring.last))
    phases = [scoring.phase] if scoring.phase else [*{"eval"} & {stream.phase for stream in streams}, "train"]
    for measure in (Measure("score", "", phase) for phase in phases):
        by_env = read(run, measure, measure.envs(streams))
        finals = {env: points.final(share) for env, values in by_env.items() for points in values.by_team.values()}
        finals = {env: final for env, final in finals.items() if math.isfinite(final)}
        # Transformed rewards are not averaged with scores.
        if finals := {env: final for env, final in finals.items() if not env.transformed} or finals:
            return runs_pb2.Results(
                score=sum(finals.values()) / len(finals),
                phase=measure.phase,
                env=" + ".join(sorted({env.id for env in finals if env.id})),
                transformed=next(iter(finals)).transformed,
            )
    return runs_pb2.Results(env=Measure("log", "", "").envs(streams).default.id)


def _last_values(run: StoredRun) -> dict[str, float]:
    """The last row of each name in `run.metrics()`, in bounded memory."""
    reader = run.scan("metrics", columns=["name", "step", "time", "value"])
    last = reader.schema.empty_table()
    for batch in reader:
        rows = pa.concat_tables([last, pa.table(batch)]).sort_by(_ORDER).combine_chunks()
        is_last = pc.not_equal(rows["name"][:-1], rows["name"][1:])
        last = pa.concat_tables([rows[:-1].filter(is_last), rows[-1:]])
    return dict(zip(last["name"].to_pylist(), last["value"].to_pylist(), strict=True))
