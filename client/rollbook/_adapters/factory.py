"""What an adapter needs of a run."""

from collections.abc import Callable
from typing import Protocol

from rollbook._capture.agent_recorder import AgentRecorder
from rollbook._capture.single_recorder import Recorder
from rollbook._capture.vector_recorder import VectorRecorder


class RecorderFactory(Protocol):
    """A `Run` is one."""

    @property
    def recorder(self) -> Callable[..., Recorder]: ...

    @property
    def vector_recorder(self) -> Callable[..., VectorRecorder]: ...

    @property
    def agent_recorder(self) -> Callable[..., AgentRecorder]: ...
