"""Rollbook, the flight recorder for reinforcement learning.

    with rollbook.init("cartpole") as run:
        env = run.wrap(gymnasium.make("CartPole-v1"))
        ...

    rollbook.open().run(run.id).episodes()

The names in `__all__` are public, with `rollbook.analysis`, `rollbook.compat` and the messages in `rollbook.v1`.
Modules that start with `_` are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollbook._base import platform as _platform  # noqa: F401

# isort: split
from rollbook._adapters import recorder_of
from rollbook._base.errors import RollbookError, RollbookWarning
from rollbook._base.extras import require_whole as _require_whole
from rollbook._capture.agent_recorder import AgentRecorder
from rollbook._capture.single_recorder import Recorder
from rollbook._capture.vector_recorder import VectorRecorder
from rollbook._episodes.summary import Summary
from rollbook._media.values import Histogram, Image, Text, Video
from rollbook._run import Run, init
from rollbook._version import __version__
from rollbook._writer.timer import Timer

if TYPE_CHECKING:
    from rollbook import analysis as analysis
    from rollbook import compat as compat
    from rollbook._book.book import Book, open
    from rollbook._minibatches.dataset import Transitions
    from rollbook._reading.files import StoredFile, StoredMedia
    from rollbook._reading.qtable import QTable
    from rollbook._reading.rollout import Rollout
    from rollbook._reading.stored_run import StoredRun

__all__ = [
    "AgentRecorder",
    "Book",
    "Histogram",
    "Image",
    "QTable",
    "Recorder",
    "RollbookError",
    "RollbookWarning",
    "Rollout",
    "Run",
    "StoredFile",
    "StoredMedia",
    "StoredRun",
    "Summary",
    "Text",
    "Timer",
    "Transitions",
    "VectorRecorder",
    "Video",
    "__version__",
    "init",
    "open",
    "recorder_of",
]

# The reader needs pyarrow, which a trainer should not pay for, so it loads on first use.
_READER = {
    "open": "_book.book",
    "Book": "_book.book",
    "StoredRun": "_reading.stored_run",
    "StoredFile": "_reading.files",
    "StoredMedia": "_reading.files",
    "Rollout": "_reading.rollout",
    "QTable": "_reading.qtable",
    "Transitions": "_minibatches.dataset",
}


def __getattr__(name: str) -> Any:
    if name in ("analysis", "compat"):
        return import_module(f"{__name__}.{name}")
    if name in _READER:
        _require_whole(f"rollbook.{name}")
        return getattr(import_module(f"rollbook.{_READER[name]}"), name)
    raise AttributeError(f"module 'rollbook' has no attribute {name!r}")
