"""Rebuilds the folder of a MARLAX experiment from a stored run."""

import copy
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from rollbook._base.errors import NotFound, warn
from rollbook._reading.stored_run import StoredRun
from rollbook.compat.marlax._agents import latest_agents
from rollbook.compat.marlax._legacy_file import LegacyFile, earlier_name, file_stem
from rollbook.compat.marlax._pickles import pickle_numbers, pickle_path, write_pickles
from rollbook.compat.marlax._stored_frames import FrameStream, StoredFrames, frame_streams


class FolderExport:
    """`logs/*.parquet`, under the names that the tracer gave them, and `qvals/agent_<i>.pkl` of the latest agents."""

    def __init__(self, run: StoredRun, folder: Path) -> None:
        """Writes nothing yet. Raises `RollbookError` if no tracer has recorded into `run`."""
        self._run = run
        self._qvals = folder / "qvals"
        self._agents = latest_agents(run)
        self._logs: dict[Path, FrameStream] = {}
        streams = frame_streams(run)
        paths = [folder / "logs" / f"{file_stem(stream.who, stream.regime_idx)}.parquet" for stream in streams]
        uses, seen = Counter(paths), Counter[Path]()
        for path, stream in zip(paths, streams, strict=True):
            seen[path] += 1
            self._logs[path if seen[path] == uses[path] else earlier_name(path, seen[path])] = stream
        if not streams and not self._agents:
            raise NotFound(f"run {run.name!r} has no frames or agents from a MARLAX tracer; try --format jsonl")

    @property
    def paths(self) -> list[Path]:
        """The files that `write` makes, or removes because they are of agents beyond the run's."""
        numbers = sorted({*range(len(self._agents)), *pickle_numbers(self._qvals)}) if self._agents else []
        return [*self._logs, *(pickle_path(self._qvals, number) for number in numbers)]

    def write(self, advance: Callable[[int, int, str], None]) -> None:
        """Replace `paths`, each whole or not at all. `advance` hears of the frames done, their total, and the file."""
        for path, stream in self._logs.items():
            stored, done = StoredFrames(self._run, stream), 0
            file = LegacyFile(path, stream.regime_idx, stream.agents)
            try:
                for frames in stored:
                    file.write(frames)
                    done += len(frames)
                    advance(done, stored.total, path.name)
                file.finish(keep_earlier=False)
            except BaseException:
                file.discard()
                raise
            if done < stored.total:
                warn(f"{path} lacks {stored.total - done:,} frames of which the store has only a part")
        if self._agents:
            advance(0, len(self._agents), self._qvals.name)
            # A version keeps the table that it has read, so each is let go as soon as it is written.
            write_pickles(self._qvals, (copy.copy(version).table for version in self._agents))
