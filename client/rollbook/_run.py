"""`init`, and the `Run` that it returns."""

import os
import sys
from collections.abc import Hashable, Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from rollbook._adapters import recorders_in, wrap
from rollbook._base.arguments import check_count, check_flag, check_text, check_timeout, nearest_step
from rollbook._base.extras import require_extra
from rollbook._base.times import now_micros
from rollbook._capture.agent_recorder import AgentRecorder
from rollbook._capture.recorder import records_to
from rollbook._capture.single_recorder import LONE_AGENT, Recorder
from rollbook._capture.vector_recorder import VectorRecorder
from rollbook._capture.video_recorders import VideoAgentRecorder, VideoRecorder, VideoVectorRecorder
from rollbook._columns import codec
from rollbook._episodes.options import RecordOptions, WrapOptions, check_options
from rollbook._episodes.summary import Summary
from rollbook._protocol import qtable
from rollbook._writer import lifecycle, log_call
from rollbook._writer.clock import GIVEN, TRAINER
from rollbook._writer.files import calls as file_calls
from rollbook._writer.greeting import greet, live_card
from rollbook._writer.progress import show_progress
from rollbook._writer.run_config import RunConfig
from rollbook._writer.session import Session
from rollbook._writer.settings import check_logdir, check_settings
from rollbook._writer.timer import Timer
from rollbook.v1 import qtables_pb2

if TYPE_CHECKING:
    from io import BytesIO

    from numpy.typing import ArrayLike
    from typing_extensions import Unpack

_Env = TypeVar("_Env")


def init(
    project: str = "default",
    *,
    name: str | None = None,
    id: str | None = None,
    group: str | None = None,
    config: Any = None,
    tags: Iterable[str] | None = None,
    notes: str | None = None,
    resume_step: int | None = None,
    url: str | os.PathLike[str] | None = None,
    token: str | None = None,
    mode: str | None = None,
    strict: bool = False,
    progress: bool = False,
    hooks: bool = True,
    tensorboard: str | os.PathLike[str] | None = None,
) -> "Run":
    """Start recording a run, or join one. It does not wait for a server.

    It prints one line on standard error, with where the run goes and how to see it, unless `ROLLBOOK_QUIET` is 1.

    Args:
        project: A named collection of runs.
        name: What people call the run; by default its id.
        id: The same id joins the same run, from a parallel worker or after a restart. By default `ROLLBOOK_RUN_ID`,
            or a new one.
        group: Names the runs that are seeds of one experiment.
        config: Any mapping or config object: a dataclass, or one of argparse, OmegaConf, pydantic, attrs, absl or
            ml_collections. Secrets are masked; see docs/configs.md.
        tags: Up to 64 short labels to find the run by. A single string is one tag.
        notes: Free text about the run, of up to 16 KiB.
        resume_step: The checkpoint that this process starts from. It sets the clock, and readers hide what earlier
            attempts recorded beyond it.
        url: A folder, `grpc://host:port`, `grpcs://host:port` or `host:port`. By default `ROLLBOOK_URL`, or
            `./rollbook-data`.
        token: For a server that wants one. By default `ROLLBOOK_TOKEN`.
        mode: `online`; `offline`, which only spools, for `rollbook sync`; or `disabled`, where every call works and
            nothing is written. By default `ROLLBOOK_MODE`, or `online`.
        strict: Raise `RollbookError` for what cannot be recorded, rather than warn and count.
        progress: Keep a status line on standard error, if that is a terminal: episodes, steps, steps/s and score.
        hooks: Install the hooks that store the rest of a run at exit and on SIGTERM, and that watch forks. Without
            them, every process must call `finish` itself; see docs/process.md.
        tensorboard: The folder in which the trainer writes TensorBoard's event files. The scalars, histograms, images
            and text that are written in it or below it from now on are logged too; see docs/trainers/tensorboard.md.

    Raises:
        TypeError, ValueError: An argument is wrong.
        RollbookError: `url` is a folder that cannot be a store, or `tensorboard` lacks its extra.
    """
    check_flag(progress, "progress")
    settings = check_settings(
        project, name, id, group, config, resume_step, url, token, mode, strict, hooks, tags, notes
    )
    logdir = None if tensorboard is None else check_logdir(tensorboard)
    if settings.mode == "disabled":
        logdir = None
    if logdir is not None:
        require_extra("init(tensorboard=)", "tensorboard", "tensorboard")
        from rollbook._writer.event_files.follower import Follower
    session = Session(settings, settings.resume_step or 0)
    if progress:
        show_progress(session)
    session.start()
    greet(settings)
    if logdir is not None:
        session.before_flush = Follower(session, logdir).catch_up
    return Run(session)


class Run:
    """A run that is being recorded. `rollbook.init` makes it.

    Many threads may use it. In another process, a fork or an unpickled copy becomes a new writer of the same run when
    it first records. A run that nothing can record to any more ends by itself.
    """

    def __init__(self, session: Session) -> None:
        self._given_session = session
        self._timers: dict[str, Timer] = {}
        self._is_unpickled = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_unpickled=True)

    def __repr__(self) -> str:
        return f"<rollbook.Run {self.name!r} of {self.project!r} at {self._session.settings.address}>"

    def _repr_html_(self) -> str:
        return live_card(self._session, self.config)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finish(lifecycle.FINISH_SECONDS, error)
        if error is None:
            self._session.problems.raise_pending()

    def __copy__(self) -> "Run":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Run":
        """A run is a connection, not a value: an object that holds one may be copied and go on using it."""
        return self

    @property
    def id(self) -> str:
        return self._session.settings.id

    @property
    def name(self) -> str:
        return self._session.settings.name or self.id

    @property
    def project(self) -> str:
        return self._session.settings.project

    @property
    def config(self) -> RunConfig:
        """A mapping of what `init` was given, as it is stored. Its `update(values)` changes the stored run's too."""
        return RunConfig(self._given_session)

    @property
    def step(self) -> int:
        """This process's own count: the lanes that it stepped in phase `train`. Readers add up all processes."""
        return self._session.clock.value

    @property
    def dropped(self) -> dict[str, int]:
        """What this process could not record so far, by reason. Call `drain` first to include the latest calls."""
        return self._session.problems.counts()

    def set_step(self, n: int) -> None:
        """Say where the run's clock stands. `step` counts on from there."""
        try:
            self._session.writer().set_step(nearest_step(n), GIVEN)
        except ValueError as error:
            self._session.problems.lose("clock settings", f"set_step left the clock as it was, because {error}")

    def set_trainer_step(self, n: int) -> None:
        """Say how many steps a trainer has taken, counted as `step` is, in envs that this process does not record.

        Unlike `set_step`, it never moves the run's clock back, nor counts twice the steps that workers record.
        """
        self._session.writer().set_step(nearest_step(n), TRAINER)

    def wrap(self, env: _Env, **options: "Unpack[WrapOptions]") -> _Env:
        """A wrapper of the env's own kind that records it, and changes nothing that the loop sees.

        Raises:
            TypeError: It is no kind of env that Rollbook wraps, or an option is unknown.
            ValueError: An option is wrong.
        """
        if any(records_to(recorder, self._session) for recorder in recorders_in(env)):
            raise ValueError("this run already records that env, and would count each step twice; wrap it once")
        wrapped: _Env = wrap(self, env, options)
        return wrapped

    def recorder(self, *, env: Any = None, **options: "Unpack[RecordOptions]") -> Recorder:
        """For a hand-written loop with one agent.

        Args:
            env: The env that the loop steps. It is looked at now, for its id, its spaces, and the wrappers that
                change or monitor its rewards. With `video_every` it is also rendered.
        """
        checked = check_options(options)
        return (VideoRecorder if checked.video_every else Recorder)(self._session, checked, env)

    def vector_recorder(
        self,
        lanes: int,
        *,
        agents: Iterable[Hashable] | None = None,
        autoreset: str | None = None,
        team_rewards: bool = False,
        env: Any = None,
        **options: "Unpack[RecordOptions]",
    ) -> VectorRecorder:
        """For arrays shaped `(lanes, ...)`, or `(lanes, agents, ...)` when given the agents' ids.

        Args:
            autoreset: When a lane that has ended gets its next first observation: in the `same_step`, in the
                `next_step`, which is then no transition, or from a masked `reset` if that is `disabled`. By default
                the first end of an episode settles it.
            team_rewards: Rewards are shaped `(lanes, teams)`, and each agent is given its team's.
            env: As for `recorder`.
        """
        lanes = check_count(lanes, "lanes", least=1)
        checked = check_options(options, lanes)
        kind = VideoVectorRecorder if checked.video_every else VectorRecorder
        return kind(self._session, checked, env, lanes, agents, autoreset, team_rewards)

    def agent_recorder(
        self, *, env: Any = None, turn_based: bool = False, **options: "Unpack[RecordOptions]"
    ) -> AgentRecorder:
        """For dicts keyed by agent id, with any subset of agents at each step.

        Args:
            env: As for `recorder`.
            turn_based: An agent's final observation comes after its end, through `AgentRecorder.observe`.
        """
        checked = check_options(options)
        kind = VideoAgentRecorder if checked.video_every else AgentRecorder
        return kind(self._session, checked, env, check_flag(turn_based, "turn_based"))

    def note_loss(self, reason: str, message: str, count: int = 1, *, topic: str | None = None) -> None:
        """Count something that an adapter could not record under `reason`, in the stored run's `dropped`.

        It warns with `message` once for each `topic`, by default each reason. A strict run raises instead.
        """
        self._session.writer()
        self._session.problems.lose(reason, message, count, topic=topic)

    def log(self, values: Mapping[Any, Any] | Summary, step: "ArrayLike | None" = None) -> None:
        """Record numbers at `step`, by default the run's clock. They are copied before this returns.

        Nested dicts become `a/b`, and so do the fields of a `Summary`, another dataclass or a named tuple. A vector of
        2 to 64 numbers becomes `a/0`, `a/1`, ..., and a None is skipped. If `step` is an array of T steps, each value
        is an array shaped `(T,)` or `(T, k)`, with a number or a vector for each step. A value may also be a
        `Histogram`, an `Image`, a `Video` or a `Text`.
        """
        if not self._session.refuses("a metric"):
            log_call.log(self._session, values, step)

    def save(
        self,
        path_or_bytes: "str | os.PathLike[str] | bytes | BytesIO",
        *,
        name: str | None = None,
        step: int | None = None,
    ) -> None:
        """Save a new version of a file of up to 16 GiB, at `step` or the run's clock. It is sent in the background.

        The file may be overwritten or removed as soon as this returns. `name` is by default the last part of its path.
        """
        if not self._session.refuses("a file"):
            file_calls.save(self._session, path_or_bytes, name, step)

    def save_qtable(self, table: Any, *, agent: Hashable = LONE_AGENT, step: int | None = None) -> None:
        """Save a new version of an agent's Q-table, copied before this returns.

        It is an array, or a mapping from state to a number, an array or a mapping of actions.
        """
        problems = self._session.problems
        if self._session.refuses("a Q-table"):
            return
        try:
            header = qtables_pb2.QTableChunk(
                agent=problems.name(codec.id_text(agent) or '~""', "an agent's id"),
                step=self.step if step is None else nearest_step(step),
                at_own_count=step is None,
                saved_at_micros=now_micros(),
            )
            copy = qtable.snapshot(table)
        except Exception as error:  # a foreign array, or a mapping that another thread changes, may raise anything
            problems.lose("Q-tables", f"a Q-table was not recorded, because {error}")
            return
        self._session.writer().save_qtable(copy, header)

    def timer(self, name: str) -> Timer:
        """The timer of that name, which is made on first use.

        Its figures are logged as `time/<name>/total` and `time/<name>/mean`, at the clock of its latest section: about
        once a second while it is in use, and by `flush` and `finish`.
        """
        name = check_text(name, "a timer's name")
        return self._timers.get(name) or self._timers.setdefault(name, Timer(self._session, name))

    def drain(self) -> None:
        """Wait until the background worker has taken all that was recorded so far. It need not be durable yet."""
        writer = self._session.writer()
        writer.call(writer.seal)

    def flush(self, timeout: float | None = 30) -> bool:
        """True once all that was recorded so far is durable and readable. Offline: synced in the spool."""
        return self._session.flush(check_timeout(timeout))

    def finish(self, timeout: float | None = 30) -> bool:
        """End open episodes and this writer, and wait until all is Parquet.

        Those episodes are interrupted, or truncated if they have reached the loop's time limit.

        It also runs on leaving `with`, at exit, and on a SIGTERM that the program does not handle. On false, the
        rest is in the spool, and a warning names the command that sends it. After Ctrl-C, a server is given at most
        two seconds.
        """
        finished = self._finish(check_timeout(timeout), sys.exc_info()[1])
        self._session.problems.raise_pending()
        return finished

    @property
    def _session(self) -> Session:
        return self._given_session.current

    def _finish(self, timeout_seconds: float | None, error: BaseException | None) -> bool:
        session = self._session
        if self._is_unpickled and session.is_original:  # as in a worker, a copy does not end the run for its original
            return session.flush(timeout_seconds)
        return session.finish(timeout_seconds, error)
