"""From a stored run back to the frames that a tracer was given, a window at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns import codec
from rollbook._columns.column import Array, bounds
from rollbook._reading.stored_run import StoredRun
from rollbook._store.arrow import flat, text_array, to_numpy
from rollbook.compat.marlax._frame_recorder import ENV_ID, NEXT_OBS, agent_id
from rollbook.compat.marlax._frames import Frames

_WINDOW_ROWS = 500_000
_COLUMNS = ["episode", "t", "agent", "obs", "reward", "terminated", "info"]


@dataclass
class FrameStream:
    """What one `_init_logger` started."""

    id: str
    who: str
    regime_idx: Any
    agents: int


def frame_streams(run: StoredRun) -> list[FrameStream]:
    """In order of creation."""
    streams = run.scan("streams", columns=["stream", "created_at"], env_id=ENV_ID).read_all()
    notes = run.scan("annotations", columns=["stream", "params"], episode=0, index=0).read_all()
    params = dict(zip(notes["stream"].to_pylist(), notes["params"].to_pylist(), strict=True))
    ids = streams.sort_by([("created_at", "ascending"), ("stream", "ascending")])["stream"].to_pylist()
    return [FrameStream(id, **codec.loads(params[id])) for id in ids if id in params]


class StoredFrames:
    """The frames of a stream, in the order in which they were logged.

    Attributes:
        total: How many the store has a row of. Fewer are given if a crash or a full spool left some incomplete.
    """

    def __init__(self, run: StoredRun, stream: FrameStream, window_rows: int = _WINDOW_ROWS) -> None:
        self._run = run
        self._stream = stream
        self._window = max(1, window_rows // stream.agents)
        lengths = np.zeros(0, np.int64)
        for batch in run.scan("steps", columns=["episode", "t"], stream=stream.id):
            episodes = to_numpy(batch["episode"])
            if len(episodes) and episodes.max() >= len(lengths):
                lengths = np.concatenate([lengths, np.zeros(episodes.max() + 1 - len(lengths) // 2, np.int64)])
            np.maximum.at(lengths, episodes, to_numpy(batch["t"]) + 1)
        self._starts = bounds(lengths)  # the number of each episode's first frame
        self.total = int(self._starts[-1])

    def __iter__(self) -> Iterator[Frames]:
        start = 0
        while start < self.total:
            first = int(np.searchsorted(self._starts, start, "right")) - 1
            stop_episode = int(np.searchsorted(self._starts, start + self._window, "right")) - 1
            if stop_episode > first and start == self._starts[first]:
                stop, steps = int(self._starts[stop_episode]), slice(0, None)
            else:  # part of one long episode, with one more step for the observation that followed
                stop_episode, stop = first + 1, min(start + self._window, int(self._starts[first + 1]))
                steps = slice(start - int(self._starts[first]), stop + 1 - int(self._starts[first]))
            if frames := self._read(start, stop, slice(first, stop_episode), steps):
                yield frames
            start = stop

    def _read(self, start: int, stop: int, episodes: slice, steps: slice) -> Frames | None:
        where: dict[str, Any] = {"stream": self._stream.id, "episode": episodes}
        rows = self._run.scan("steps", columns=_COLUMNS, t=steps, **where).read_all().combine_chunks()
        if not rows.num_rows:
            return None
        count, agents = stop - start, self._stream.agents
        episode, t = to_numpy(rows["episode"]), to_numpy(rows["t"])
        frame = self._starts[episode] + t - start
        agent = to_numpy(pc.index_in(rows["agent"], text_array(list(map(agent_id, range(agents))))))
        lengths = self._starts[episode + 1] - self._starts[episode]
        known = t < lengths  # a live run has grown since it was measured
        own = np.flatnonzero(known & (frame < count))
        row_of = np.full((count, agents), -1)
        row_of[frame[own], agent[own]] = own

        states = _States(count, agents)
        info = rows["info"].chunk(0)
        if info.type.get_field_index(NEXT_OBS) >= 0:
            states.add(info.field(NEXT_OBS), np.where(known, frame, -1))
        states.add(rows["obs"].chunk(0), np.where((t > 0) & (t <= lengths), frame - 1, -1))
        for finals in self._run.scan("finals", columns=["episode", "obs"], agent=agent_id(0), **where):
            states.add(finals["obs"], self._starts[to_numpy(finals["episode"]) + 1] - 1 - start)

        whole = np.flatnonzero((row_of >= 0).all(axis=1) & states.known)
        firsts, rewards = row_of[whole, 0], to_numpy(rows["reward"])
        return Frames(
            places=list(states.places),
            reward_loc=states.reward_loc[whole],
            terminated=to_numpy(rows["terminated"])[firsts],
            rewards=[rewards[row_of[whole, index]] for index in range(agents)],
            positions=[(x[whole], y[whole]) for x, y in states.positions],
            **{
                name: to_numpy(info.field(name))[firsts]
                for name in ("frame_idx", "activated", "collected", "steps_without_reward")
            },
        )


class _States:
    """The state that followed each frame of a window, from the first place that has it."""

    def __init__(self, count: int, agents: int) -> None:
        self.known = np.zeros(count, bool)
        self.positions = np.zeros((agents, 2, count), np.int64)
        self.places: dict[str, int] = {}
        self.reward_loc = np.full(count, -1)

    def add(self, states: pa.Array, frames: Array) -> None:
        """`frames` has the frame that each of `states` followed. Those outside the window are ignored."""
        rows = np.flatnonzero(to_numpy(states.is_valid()) & (frames >= 0) & (frames < len(self.known)))
        rows = rows[~self.known[frames[rows]]]
        if not len(rows):
            return
        states, frames = states.take(flat(rows)), frames[rows]
        self.known[frames] = True
        for agent, position in enumerate(states.field(0).flatten()):
            for axis, values in enumerate(position.flatten()):
                self.positions[agent, axis, frames] = to_numpy(values)
        located = np.flatnonzero(to_numpy(states.field(1).is_valid()))
        if len(located):
            coded = states.field(1).drop_null().dictionary_encode()
            codes = np.array([self.places.setdefault(text, len(self.places)) for text in coded.dictionary.to_pylist()])
            self.reward_loc[frames[located]] = codes[to_numpy(coded.indices)]
