"""Ties a video that was rendered afterwards to its episode."""

from pathlib import Path
from typing import Any

from rollbook._base.errors import RollbookError
from rollbook._base.times import now_micros
from rollbook._reading.replay.render import Make, write_video
from rollbook._reading.rollout import Rollout, episode_rows_of
from rollbook._reading.source import find_runs
from rollbook._reading.stored_run import StoredRun, tables_of
from rollbook._writer.files.calls import new_header
from rollbook._writer.files.contents import Content, video_details
from rollbook._writer.files.queue import Version
from rollbook._writer.provenance import Origin
from rollbook._writer.session import Session
from rollbook._writer.settings import check_settings

_SECONDS = 120.0


def render_and_save(url: str | None, run: StoredRun, rollout: Rollout, path: Path, make: Make | None = None) -> None:
    """Write the MP4 file `path`, and store it as `video_every` would have. `url` is the store that has `run`.

    It joins the run as a worker of the episode's writer, since a worker's end decides nothing of the run's state.
    """
    settings = check_settings(run.project, None, run.id, None, None, None, url, None, "online", False, hooks=False)
    tables, rows = tables_of(run), episode_rows_of(rollout)
    written = write_video(tables, rows, path, make)
    stream: dict[str, Any] = tables.read("streams", None, {"stream": rollout.stream}).to_pylist()[0]
    ends = rows.column("episodes", "step").to_pylist() or run.episodes(columns=["step"])["step"].to_pylist()
    name = f"video/{stream['phase'] if stream['name'] == 'env' else stream['name']}"
    header = new_header(name, max(ends, default=0), False, now_micros())
    header.stream, header.episode = rollout.stream, rollout.episode
    details = video_details(written.frames, written.last, written.fps)
    session = Session(settings, 0, Origin(_original(run, stream["writer"])))
    if (files := session.writer().files) is not None:
        files.add(Version(header, Content("video", lambda: path.open("rb"), details=details, takes_room=False)))
    if not session.finish(_SECONDS) or session.problems.counts():
        raise RollbookError(f"{path} was written, but the store has not taken it")


def _original(run: StoredRun, writer: str) -> str:
    tables = tables_of(run)
    writers = (one for found in find_runs(tables.source, run.project, run=run.id) for one in found.writers)
    return next((one.parent for one in writers if one.id == writer and one.parent), writer)
