"""The calls that MARLAX's engine and scripts make."""

import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import rollbook
from rollbook import Run, VectorRecorder
from rollbook._base.arguments import check_flag
from rollbook._base.errors import NotFound, RollbookError, warn
from rollbook._base.problems import Complaints, Problems
from rollbook._columns.plain import plain_key
from rollbook.compat.marlax._agents import fill, latest_agents, plain_table, save_agents
from rollbook.compat.marlax._frame_recorder import FrameBuffer, open_stream, refuse_frame
from rollbook.compat.marlax._frames import frame_width, is_lasting, lasting
from rollbook.compat.marlax._legacy_file import set_aside
from rollbook.compat.marlax._pickles import read_pickles, write_pickles
from rollbook.compat.marlax._pointer import Pointer, claim_pointer, new_pointer, read_pointer, write_pointer

_Agent = TypeVar("_Agent")
_ROOM = 512  # frames between two looks at the buffer


class Tracer:
    """Records the frames and Q-tables of one experiment as one run. Use it from one thread.

    The run is named in `<log_path>/rollbook.json` once it records, so a later tracer of that folder joins it. Its
    store is `ROLLBOOK_URL` if that is set, else `<log_path>/rollbook`. Nothing in `log_path` is ever deleted.

    Frames are stored a batch at a time, so an episode's times may be up to a second late. The last step of a batch also
    has its state in `info["next_obs"]`. The `params` of a stream's episode 0 hold `who` and `regime_idx`.

    With `ROLLBOOK_MODE=offline` the legacy files are written as usual. With `disabled` nothing is written, and only
    this tracer can import the agents that it has exported.

    Args:
        legacy_files: Also write each stream to `<log_path>/logs/<who>_<regime_idx>.parquet`.
    """

    def __init__(self, log_path: str | os.PathLike[str], *, legacy_files: bool = True) -> None:
        self.log_path = log_path
        self._folder = Path(log_path).absolute()
        self._legacy_files = check_flag(legacy_files, "legacy_files")
        self._url = os.environ.get("ROLLBOOK_URL", "").strip() or self._folder / "rollbook"
        self._mode = os.environ.get("ROLLBOOK_MODE", "").strip().lower() or "online"
        self._run: Run | None = None
        self._label: tuple[str, Any] | None = None  # `who` and `regime_idx` of the stream that has been started
        # A stream's first frame makes these two, since it tells the number of agents.
        self._recorder: VectorRecorder | None = None
        self._buffer: FrameBuffer | None = None
        self._unwritten: list[Any] | None = None  # the latest export, where nothing is written

    def __repr__(self) -> str:
        return f"<rollbook.compat.marlax.Tracer of {str(self._folder)!r}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy joins the run by itself, when it first records."""
        return vars(self) | {"_run": None, "_recorder": None, "_buffer": None}

    def _init_logger(self, flush_every: int, regime_idx: Any, who: str = "training") -> None:
        """Start a stream, and end the one before.

        Args:
            flush_every: Has no effect: frames are made durable about once a second, and memory stays level.
            who: `training` or `testing`, which are the phases `train` and `eval`, or any text, which is the phase.
        """
        if not isinstance(who, str):
            raise TypeError(f"who must be text, such as 'training' or 'testing', not {who!r}")
        self._end_stream()
        self._joined()
        complaints = Complaints(Problems(strict=False), "regime_idx", "annotations", repr_will_do=True)
        self._label = (str.__str__(who), plain_key(regime_idx, complaints))

    def _log_frame(self, step: int, next_state: Any, rewards: Any, info: Mapping[str, Any]) -> None:
        """Record one step of all agents. A frame that is not as below is left out, warned about and counted.

        Args:
            step: A whole number, kept as `frame_idx`.
            next_state: The observation that followed: `(((x, y), ...), reward_loc)`, in whole numbers and text or None.
            rewards: A number for each agent.
            info: Has the booleans `activated`, `collected` and `terminated`, and `steps_without_reward`.
        """
        buffer = self._buffer
        try:
            positions, reward_loc = next_state
            frame = [step, reward_loc, info["activated"], info["collected"], info["terminated"]]
            frame.append(info["steps_without_reward"])
            frame.extend(rewards)
            for x, y in positions:
                frame += x, y
            agents = len(positions)
        except (TypeError, ValueError, LookupError) as error:
            self._refuse(f"it is not `step, (((x, y), ...), reward_loc), rewards, info` with all its keys ({error!r})")
            return
        if buffer is None or buffer.room <= 0 or agents != buffer.agents or len(frame) != buffer.width:
            buffer = self._buffer_for(agents, len(frame))
            if buffer is None:
                return
            buffer.must_copy = buffer.must_copy or not all(map(is_lasting, frame))
        buffer.room -= 1
        buffer.flat.extend(list(map(lasting, frame)) if buffer.must_copy else frame)

    def _flush_logger(self) -> None:
        """End the stream, finish its legacy file, and wait until it is durable. A second call does nothing."""
        if self._label is not None:
            self._end_stream()
            self._flush()

    def export_agents(self, env: Any) -> None:
        """Save the `q_table` of each of `env.agents`, and flush.

        If the store cannot confirm them, as when offline, they are also written to `<log_path>/qvals`.

        Raises:
            RollbookError: A `q_table` is not a Q-table.
        """
        tables = [agent.q_table for agent in env.agents]
        save_agents(self._joined(), tables)
        if self._mode == "disabled":
            self._unwritten = list(map(plain_table, tables))
        elif self._flush() and self._mode == "online":
            self._note(agents_in="store")
        else:
            draft = self._folder / f".qvals.{secrets.token_hex(4)}.tmp"
            draft.mkdir()
            write_pickles(draft, map(plain_table, tables))
            set_aside(self._folder / "qvals")
            draft.rename(self._folder / "qvals")
            self._note(agents_in="qvals")

    def import_agents(self, cls: Callable[[], _Agent]) -> list[_Agent]:
        """A `cls()` for each agent of the latest export, in agent order, with its own `q_table` filled in place.

        If this folder has had no export, they are those of an earlier experiment's `qvals/agent_<i>.pkl`.

        Raises:
            RollbookError: There are no agents, their store cannot be read, or a pickle is more than plain data.
        """
        agents = []
        for table in self._latest_tables():
            agents.append(cls())
            fill(agents[-1], table)
        return agents

    def close(self) -> None:
        """End the stream and finish the run, as happens anyway at exit. Recording again joins the run anew."""
        self._end_stream()
        if self._run is not None:
            self._run.finish()
            self._note()
            self._run = None

    def _joined(self) -> Run:
        if self._run is None:
            try:
                pointer = new_pointer() if self._mode == "disabled" else claim_pointer(self._folder)
            except OSError as error:
                raise RollbookError(f"cannot write to {self._folder} ({error}); pass another log_path") from None
            name = self._folder.resolve().name.encode(errors="replace").decode() or None
            self._run = rollbook.init(pointer.project, name=name, id=pointer.run, url=self._url, mode=self._mode)
            self._run.set_step(pointer.step)
        return self._run

    def _buffer_for(self, agents: int, width: int) -> FrameBuffer | None:
        """The slow path of a frame: the buffer, with room for it, or None if the frame is refused."""
        if self._label is None:
            self._refuse("no stream is open; call _init_logger first")
            return None
        if not agents or width != frame_width(agents):
            self._refuse(f"it has {agents} positions and {width - frame_width(agents) + agents} rewards")
            return None
        if self._recorder is None or self._buffer is None or self._buffer.is_inherited:
            logs = self._folder / "logs" if self._legacy_files and self._mode != "disabled" else None
            self._recorder, self._buffer = open_stream(self._joined(), *self._label, agents, logs)
        if self._buffer.has_ended:
            self._refuse("the run has finished")
            return None
        if agents != self._buffer.agents:
            self._refuse(f"its stream has {self._buffer.agents} agents, not {agents}; call _init_logger again")
            return None
        if self._buffer.is_due:
            self._recorder.drain()
        self._buffer.room = _ROOM
        return self._buffer

    def _refuse(self, cause: str) -> None:
        refuse_frame(self._joined().note_loss, cause)

    def _end_stream(self) -> None:
        """End the stream and its file, and wait for both."""
        recorder, buffer = self._recorder, self._buffer
        self._recorder = self._buffer = self._label = None
        if recorder is not None and buffer is not None:
            buffer.is_ending = True
            recorder.drain()
            recorder.close()

    def _flush(self) -> bool:
        flushed = self._joined().flush()
        if not flushed:
            warn(f"{self._url} has not confirmed what was logged; it waits in the spool, and is sent when that answers")
        self._note()
        return flushed

    def _note(self, agents_in: str | None = None) -> None:
        """Bring the pointer up to date."""
        if self._mode == "disabled" or self._run is None:
            return
        try:
            pointer = read_pointer(self._folder) or Pointer(self._run.project, self._run.id)
            noted = replace(pointer, step=max(pointer.step, self._run.step), agents_in=agents_in or pointer.agents_in)
            if noted != pointer:
                write_pointer(self._folder, noted)
        except OSError as error:
            warn(f"rollbook.json in {self._folder} could not be written ({error}); the run {self._run.id} is whole")

    def _latest_tables(self) -> list[Any]:
        if self._unwritten is not None:
            return list(map(plain_table, self._unwritten))
        pointer, qvals = read_pointer(self._folder), self._folder / "qvals"
        if (pointer is None or pointer.agents_in != "store") and (tables := read_pickles(qvals)):
            return tables
        if pointer is None:
            raise NotFound(f"{self._folder} has no rollbook.json and no qvals/agent_0.pkl; call export_agents first")
        remedy = "call export_agents first, or set ROLLBOOK_URL as it was when they were exported"
        try:
            saved = latest_agents(rollbook.open(self._url, project=pointer.project).run(pointer.run))
        except RollbookError as error:
            raise RollbookError(f"the agents of {self._folder} cannot be read ({error}); {remedy}") from None
        if saved is None:
            raise NotFound(f"the run {pointer.run} at {self._url} has no exported agents; {remedy}")
        return [version.table for version in saved]
