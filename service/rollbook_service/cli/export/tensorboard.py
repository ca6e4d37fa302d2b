"""An event file for each run, with its logged metrics and the curves of its episodes on the training clock."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import StoredRun
from rollbook._base.extras import require_extra
from rollbook._measures.measures import imported_score
from rollbook_service.cli.export.job import Job, Plan, drafts
from rollbook_service.cli.export.selection import WITHOUT_REWARDS, Advance, Selection
from rollbook_service.cli.output import counted

_FILE_NAME = "events.out.tfevents.rollbook"
_EPISODE_COLUMNS = ("phase", "team", "total_reward", "length", "raw_reward", "raw_length", "win", "info_sums")
_POINT = ["step", "time", "value"]


def plan(job: Job) -> Plan:
    require_extra("--format tensorboard", "tensorboard", "tensorboard")
    paths = {run: folder / _FILE_NAME for run, folder in job.run_folders().items()}

    def write(advance: Advance) -> str:
        lives, count = job.selection.lives(need_steps=False), 0
        with drafts(list(paths.values())) as written:
            for run, draft in zip(paths, written, strict=True):
                curves = _curves(_episode_points(job.selection, lives.filter(pc.equal(lives["run"], run.id)), run))
                logged = _curves(_logged_points(run))
                if (score := imported_score(run)) in logged:
                    curves["episodes/train/score"] = logged[score]
                for name, points in logged.items():
                    while name in curves:
                        name = f"{name} (logged)"
                    curves[name] = points
                _write_events(draft, run, curves, advance)
                count += len(curves)
            if not count:
                raise job.selection.nothing_found()
        return counted(count, "curve")

    return Plan(list(paths.values()), write)


def _logged_points(run: StoredRun) -> Iterator[pa.Table]:
    for batch in run.scan("metrics", columns=["name", *_POINT]):
        yield pa.table(batch).rename_columns(["tag", *_POINT])


def _episode_points(selection: Selection, lives: pa.Table, run: StoredRun) -> Iterator[pa.Table]:
    if not lives.num_rows:
        return
    monitored: set[str] = set()
    for batch in run.scan("episodes", columns=["stream", "raw_reward", "game"]):
        has_games = pc.or_(batch["raw_reward"].is_valid(), batch["game"].is_valid())
        monitored.update(batch["stream"].filter(has_games).unique().to_pylist())
    transformed = pa.array(selection.transformed_streams(), pa.string())
    for piece in selection.rows_of(
        lives, [run], "episodes", [*_EPISODE_COLUMNS, "total_reward_vector", "step", "ended_at"]
    ):
        for rows in piece.to_batches():
            is_raw = pc.is_in(rows["stream"], pa.array(monitored, pa.string()))
            score = pc.if_else(is_raw, rows["raw_reward"], rows["total_reward"])
            name = pc.if_else(pc.is_in(rows["stream"], transformed), "transformed_reward", "score")
            vectors = rows["total_reward_vector"]
            if unknown := pc.and_not(pc.and_(score.is_null(), vectors.is_null()), is_raw).true_count:
                selection.left_out[WITHOUT_REWARDS] += unknown
            for number in range(pc.max(pc.list_value_length(vectors)).as_py() or 0):
                has_it = pc.greater(pc.list_value_length(vectors), number)
                names = pc.binary_join_element_wise(name.filter(has_it), str(number), ":")
                own, values = rows.filter(has_it), pc.list_element(vectors.filter(has_it), number)
                yield _points(own, values, names)
                yield _points(own, values, "teams", own["team"], names)
            yield _points(rows, score, name)
            yield _points(rows, pc.if_else(is_raw, rows["raw_length"], rows["length"]), "length")
            yield _points(rows, rows["win"], "win_rate")
            yield _points(rows, score, "teams", rows["team"], name)
            yield _points(rows, rows["win"], "teams", rows["team"], "win_rate")
            sums = rows["info_sums"].cast(pa.list_(pa.struct(list(rows["info_sums"].type.field(0).type))))
            keys, values = sums.flatten().flatten()
            yield _points(rows.take(pc.list_parent_indices(sums)), values, "info", keys)


def _points(rows: pa.RecordBatch, values: pa.Array, *names: str | pa.Array) -> pa.Table:
    """A point for each row that has a value and all of `names`."""
    tags = pc.binary_join_element_wise("episodes", rows["phase"], *names, "/")
    columns = [tags, rows["step"], rows["ended_at"], values.cast(pa.float64())]
    return pa.table(columns, ["tag", *_POINT]).drop_null()


def _curves(pieces: Iterator[pa.Table]) -> dict[str, list[pa.Table]]:
    curves: dict[str, list[pa.Table]] = defaultdict(list)
    for piece in pieces:
        piece, start = piece.sort_by("tag"), 0
        for group in pc.value_counts(piece["tag"]).to_pylist():
            curves[group["values"]].append(piece.select(_POINT).slice(start, group["counts"]))
            start += group["counts"]
    return dict(curves)


def _write_events(path: Path, run: StoredRun, curves: dict[str, list[pa.Table]], advance: Advance) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open("wb") as file:
        records = RecordWriter(file)
        records.write(Event(wall_time=run.started_at.timestamp(), file_version="brain.Event:2").SerializeToString())
        for done, (tag, pieces) in enumerate(sorted(curves.items())):
            advance(done, len(curves), run.name)
            # TensorBoard takes a step that does not rise for a restart, and forgets what it had from there on.
            points = pa.concat_tables(pieces).group_by("step").aggregate([("time", "max"), ("value", "mean")])
            points = points.sort_by("step")
            seconds = points["time_max"].cast(pa.int64()).to_numpy() / 1e6
            with np.errstate(over="ignore"):
                values = points["value_mean"].to_numpy().astype(np.float32)
            for step, time, value in zip(points["step"].to_numpy(), seconds, values, strict=True):
                event = Event(step=int(step), wall_time=float(time))
                event.summary.value.add(tag=tag, simple_value=float(value))
                records.write(event.SerializeToString())
