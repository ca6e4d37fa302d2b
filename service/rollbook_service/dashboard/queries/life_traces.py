"""One life's traces: as lines over all of its steps, and as exact figures at the steps of a page.

Both take the arguments `find`, which keeps the traces with that text in their name, and `discount`.
"""

from collections.abc import Collection, Iterator
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._columns.column import Array
from rollbook_service.dashboard.queries import traces
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.episode import Episode, Owner
from rollbook_service.dashboard.queries.returns import Rewards, action_steps, discount_of
from rollbook_service.dashboard.queries.traces import Series

_FRAME_BYTES = 1024


def lines(
    episode: Episode, arguments: Arguments, owner: Owner, span: slice, sample: list[pa.Table], final: list[pa.Table]
) -> dict[str, Any]:
    """`span` has the life's steps, `sample` a few of its rows, and `final` its row of `finals`, if it has one."""
    find, every = arguments.text("find", ""), traces.stride(span.stop - span.start)
    columns = [column for column in traces.COLUMNS if column != "obs" or not _has_only_frames(sample)]
    after = [piece.append_column("t", pa.array([span.stop] * piece.num_rows, pa.int64())) for piece in final]
    pieces = chain(episode.scan_life("steps", owner, ["t", *columns], t=span), after)
    found, untraced = traces.traced(pieces, columns, every, find)
    rewards, by_name = Rewards.of(episode, owner), {series.name: series for series in found}
    paid = rewards.series()
    compared = [
        {"value": by_name.pop(name)._asdict(), "followed": _line(followed, span, every)}
        for name, _, followed in _comparisons(episode, arguments, owner, rewards, by_name)
    ]
    is_summed = bool(rewards.is_known.all())
    plain = [*(_line(series, span, every) for pair in paid for series in pair), *map(Series._asdict, by_name.values())]
    return {
        "every": every,
        "traces": [line for line in plain if traces.is_found(line["name"], find)],
        "untraced": untraced,
        "compared": compared,
        "has_value": bool(compared) or any(map(traces.is_value, by_name)),
        "discount": discount_of(episode.run.config, arguments)._asdict(),
        "has_unknown_rewards": not is_summed,
        "final_figures": [
            *((total.name, total.values[-1] if is_summed and len(total.t) else None) for _, total in paid),
            *((series.name, series.values[-1]) for series in found if series.t[-1] == span.stop),
        ],
    }


def figures(
    episode: Episode, arguments: Arguments, owner: Owner, rows: list[pa.Table], steps: list[int]
) -> dict[int, dict[str, float | None]]:
    """For each of `steps`, at which the life has `rows`, its numbers by their traces' names. An unknown one is None."""
    found: dict[int, dict[str, float | None]] = {t: {} for t in steps}

    def add(name: str, t: Array, values: Array | None) -> None:
        there = np.isin(t, steps)
        numbers = repeat(None) if values is None else values[there].tolist()
        for step, number in zip(t[there].tolist(), numbers, strict=False):
            found[step][name] = number

    # More than there are traces, since a page may begin with keys that came too late to get one.
    own, _ = traces.traced(rows, traces.COLUMNS, 1, arguments.text("find", ""), 2 * traces.MOST_TRACES)
    for series in own:
        add(*series)
    rewards = Rewards.of(episode, owner)
    for reward, total in rewards.series():
        add(reward.name, rewards.t, None)
        add(*reward)
        # The return holds between the agent's turns.
        for t, count in zip(steps, np.searchsorted(rewards.t, steps, "right").tolist(), strict=True):
            found[t][total.name] = None if count > len(total.t) else float(total.values[count - 1]) if count else 0.0
    for _, acted_at, followed in _comparisons(episode, arguments, owner, rewards, [series.name for series in own]):
        add(followed.name, acted_at, None)
        add(*followed)
    return found


def _comparisons(
    episode: Episode, arguments: Arguments, owner: Owner, rewards: Rewards, names: Collection[str]
) -> Iterator[tuple[str, Array, Series]]:
    """For each of `names` that is a value: that name, the steps of the life's actions, and the return from each."""
    if values := rewards.values_among(names):
        acted_at, discount = action_steps(episode, owner, rewards), discount_of(episode.run.config, arguments).value
        for objective, name in values.items():
            yield name, acted_at, rewards.discounted(objective, acted_at, discount)


def _line(series: Series, span: slice, every: int) -> dict[str, Any]:
    """A live episode may have grown beyond `span` since that was read."""
    there = series.t < span.stop
    return traces.thinned(Series(series.name, series.t[there], series.values[there]), every)._asdict()


def _has_only_frames(sample: list[pa.Table]) -> bool:
    """Frames are by far the most to read, and have no traces."""
    observed = [piece for piece in sample if piece["obs"].null_count < piece.num_rows]
    return bool(observed) and all(
        piece["obs"].nbytes >= _FRAME_BYTES and not any(traces.series_in(piece, "obs")) for piece in observed
    )
