"""The recorders for `video_every`. They are classes of their own, so that the others pay nothing for it."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook._capture.agent_recorder import AgentRecorder
from rollbook._capture.episode_video import EpisodeVideos
from rollbook._capture.recorder import BaseRecorder
from rollbook._capture.single_recorder import Recorder
from rollbook._capture.vector_recorder import VectorRecorder
from rollbook._columns.column import Array
from rollbook._columns.plain import as_array
from rollbook._episodes.events import Annotate, Position
from rollbook._episodes.options import Options
from rollbook._media.mp4 import require_video
from rollbook._writer.session import Session


class _WithVideos(BaseRecorder):
    _videos: EpisodeVideos

    def __init__(self, session: Session, options: Options, env: Any, *more: Any) -> None:
        if session.settings.mode != "disabled":
            require_video("video_every")
        videos = EpisodeVideos(session, options, env, has_lanes=isinstance(self, VectorRecorder))
        super().__init__(session, options, env, *more)
        self._videos = videos

    def _join(self, session: Session, position: Position | None) -> None:
        super()._join(session, position)
        if hasattr(self, "_videos"):  # a copy must not add its frames to the original's episode
            self._videos = copy.copy(self._videos)

    def _cut_off(self, forgotten: Array | None = None) -> None:
        self._videos.end()
        super()._cut_off(forgotten)

    def _before_step(self) -> None:
        if (tie := self._videos.note_step()) is not None:
            self._add_event(Annotate(tie, False, [0]))


class VideoRecorder(_WithVideos, Recorder):
    resets_in_same_step = False  # its env does, as the adapter may know

    def reset(self, *arguments: Any, **keywords: Any) -> None:
        super().reset(*arguments, **keywords)
        self._videos.begin(self._session)

    def step(
        self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any = False, info: Any = None
    ) -> None:
        self._before_step()
        super().step(action, obs, reward, terminated, truncated, info)
        has_ended = _in_first_lane(terminated, truncated)
        self._videos.add_frame(self._session, is_in_view=not (has_ended and self.resets_in_same_step))
        if has_ended:
            self._videos.end()


class VideoAgentRecorder(_WithVideos, AgentRecorder):
    def reset(self, *arguments: Any, **keywords: Any) -> None:
        super().reset(*arguments, **keywords)
        self._videos.begin(self._session)

    def step(
        self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any = False, info: Any = None, **more: Any
    ) -> None:
        self._before_step()
        super().step(action, obs, reward, terminated, truncated, info, **more)
        self._videos.add_frame(self._session)
        by_agent = (flags if isinstance(flags, Mapping) else {"__all__": flags} for flags in (terminated, truncated))
        ended = {
            agent for flags in by_agent for agent, flag in flags.items() if flag is not False and _in_first_lane(flag)
        }
        if self._videos.has_no_agent_left(ended):
            self._videos.end()


class VideoVectorRecorder(_WithVideos, VectorRecorder):
    """It renders the first lane."""

    _has_ended = False  # that lane, which has not been reset since

    def reset(self, obs: Any, info: Any = None, *, mask: Any = None, **keywords: Any) -> None:
        super().reset(obs, info, mask=mask, **keywords)
        if mask is None or _in_first_lane(mask):
            self._has_ended = False
            self._videos.begin(self._session)

    def step(
        self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any = False, info: Any = None, **more: Any
    ) -> None:
        videos, is_idle = self._videos, self._is_idle(more.get("active"))
        if not (is_idle or self._has_ended):
            self._before_step()
        super().step(action, obs, reward, terminated, truncated, info, **more)
        if is_idle or (self._has_ended and self.autoreset == "disabled"):
            return
        if self._has_ended:  # this step reset the lane, or else has only now shown that the one before did
            self._has_ended = False
            videos.begin(self._session, is_in_view=self.autoreset == "next_step")
        elif not _in_first_lane(terminated, truncated):
            videos.add_frame(self._session)
        elif self.autoreset == "same_step":
            videos.add_frame(self._session, is_in_view=False)
            videos.begin(self._session)
        else:
            videos.add_frame(self._session, is_in_view=self.autoreset is not None)
            self._has_ended = True
            videos.end()

    def extend(self, *arguments: Any, **keywords: Any) -> None:
        self._videos.give_up(self._session, "its steps come in blocks, when it no longer shows them")
        super().extend(*arguments, **keywords)

    @staticmethod
    def _is_idle(active: Any) -> bool:
        return active is not None and not _in_first_lane(active, needs_all=False)


def _in_first_lane(*flags: Any, needs_all: bool = True) -> bool:
    """Whether the lane, or each of its agents, has one of `flags`. The recorder reports those that are wrong."""
    try:
        arrays = (np.atleast_1d(own if (own := as_array(flag)) is not None else flag)[0] for flag in flags)
        by_agent = np.any(np.broadcast_arrays(*(np.asarray(own, bool) for own in arrays)), axis=0)
        return bool(by_agent.all() if needs_all else by_agent.any())
    except Exception:
        return False
