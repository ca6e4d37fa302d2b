"""What an adapter needs of a run."""

from typing import Any, Protocol

from rollbook._capture.agent_recorder import AgentRecorder
from rollbook._capture.single_recorder import Recorder
from rollbook._capture.vector_recorder import VectorRecorder


class RecorderFactory(Protocol):
    """A `Run` is one."""

    def recorder(self, **options: Any) -> Recorder: ...

    def vector_recorder(self, lanes: int, **options: Any) -> VectorRecorder: ...

    def agent_recorder(self, **options: Any) -> AgentRecorder: ...
