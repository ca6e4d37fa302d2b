"""Compares two runs as wholes: which of their streams parted first, and what can be said if none did."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from rollbook._base.arguments import check_text
from rollbook._base.errors import NotFound
from rollbook._columns import codec
from rollbook._reading.stored_run import StoredRun, listed, tables_of
from rollbook.analysis._diff.difference import Difference
from rollbook.analysis._diff.search import STEP_COLUMNS, Coverage, Finding, Search
from rollbook.analysis._diff.setups import setup_differences
from rollbook.analysis._diff.streams import Stream, pair_up, streams_of
from rollbook.analysis._diff.values import Comparer

_COLUMNS = (*STEP_COLUMNS, "final_obs", "reset_info", "messages")
_MOST_CONTENDERS = 16  # streams whose place on the clock is worth a further read


def diff(
    a: StoredRun,
    b: StoredRun,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    ignore: str | Iterable[str] = (),
    stream: str | None = None,
) -> Difference | None:
    """Where two runs first part, and what differs in their set-up. They may be of different stores.

    It is None only if every step of both was compared, and all agree. NaN equals NaN.

    Args:
        atol, rtol: Floats agree within `atol + rtol * max(|a|, |b|)`. With neither, values must be the same in dtype
            and in every bit.
        ignore: Columns or keys within them, such as `info` or `info/fps`. A monitor's seconds are always ignored.
        stream: Compare only the streams of this name.

    Raises:
        TypeError, ValueError: An argument is wrong.
        RollbookError: A run is damaged or cannot be read, or has no such stream.
    """
    found = compare_runs(
        a, b, comparer_for(atol, rtol, ignore), None if stream is None else check_text(stream, "stream")
    )
    return None if found.kind == "same" else found


def compare_runs(a: StoredRun, b: StoredRun, comparer: Comparer, stream: str | None) -> Difference:
    """As `diff`, and also for runs that are the same."""
    runs = a, b
    for run in runs:
        if not isinstance(run, StoredRun):
            raise TypeError(f"diff takes two stored runs, not {type(run).__name__}; pass rollbook.open().run(name)")
    states, writers = [run.state for run in runs], [run.writers for run in runs]
    streams = [_streams(run, stream) for run in runs]
    pairing = pair_up(*streams)
    losses = [run.dropped for run in runs]
    resumed = [any(writer["resume_step"] is not None for writer in own[1:]) for own in writers]
    search = Search(list(map(tables_of, runs)), comparer, [bool(losses[side]) or resumed[side] for side in (0, 1)])
    results = list(search.results(pairing.pairs))

    gaps = list(_gaps(search.coverage, streams, states, losses))
    if search.coverage.steps and not search.coverage.observations and not comparer.ignores("obs"):
        gaps.append("no observations were compared, as none were kept; ignore obs to do without them")
    live = [f"{name} is still running" for name, state in zip("AB", states, strict=True) if state == "running"]
    notes = [
        f"several processes recorded a stream {name!r}, and no seeds tell them apart, so they were paired in order of "
        "start; give each its own name"
        for name in pairing.in_doubt
    ]
    for name, state, was_resumed, unpaired in zip("AB", states, resumed, pairing.unpaired, strict=True):
        notes += [f"{name} did not finish: its state is {state}"] * (state in ("failed", "lost"))
        notes += [f"{name} was resumed, and what that superseded is left out"] * was_resumed
        if unpaired and pairing.pairs:
            notes.append(f"these streams of {name} have no counterpart: {listed([one.name for one in unpaired])}")
    if comparer.ignored:
        notes.append(f"these are ignored: {', '.join(sorted(comparer.ignored))}")
    if comparer.tolerance is not None:
        notes.append("floats are compared with atol {:g} and rtol {:g}".format(*comparer.tolerance))

    beyond = [[one for result in results if (one := result.beyond[side])] for side in (0, 1)]
    longer = [side for side in (0, 1) if beyond[side] or pairing.unpaired[side]]
    if firsts := [result.first for result in results if result.first is not None]:
        found = _parting(*_earliest(firsts, a, streams[0]))
    elif len(longer) == 1 and search.coverage.steps and not gaps:
        found = _longer(longer[0], beyond[longer[0]], pairing.unpaired[longer[0]], a, streams[0])
    else:
        found = Difference("incomplete" if longer or gaps or live or not search.coverage.steps else "same")
        if pairing.pairs:
            notes += [f"{'AB'[side]} has steps that {'BA'[side]} lacks" for side in longer]
    namesakes = [one.id for one in streams[found.longer == "b"] if one.name == found.stream_name]
    if found.stream is not None and len(namesakes) > 1:
        number = namesakes.index(found.stream) + 1
        notes.append(f"that is number {number} of {len(namesakes)} streams of its name, and has the id {found.stream}")
    setup = setup_differences(runs, writers, results)
    return replace(found, setup=setup, steps_compared=search.coverage.steps, notes=(*gaps, *live, *notes))


def comparer_for(atol: float | None, rtol: float | None, ignore: str | Iterable[str]) -> Comparer:
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, Real)):
            raise TypeError(f"{name} must be a number, not {value!r}")
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number of 0 or more, not {value!r}")
    paths = [check_text(path, "each of ignore") for path in ([ignore] if isinstance(ignore, str) else ignore)]
    for path in paths:
        if path.partition("/")[0] not in _COLUMNS:
            raise ValueError(f"cannot ignore {path!r}; name a column, or a key as info/fps: {', '.join(_COLUMNS)}")
    paths += ["reward_vector"] * ("reward" in paths)
    tolerance = None if atol is None and rtol is None else (float(atol or 0), float(rtol or 0))
    return Comparer(tolerance, frozenset(paths), by_type=tolerance is None)


def _streams(run: StoredRun, name: str | None) -> list[Stream]:
    streams = streams_of(run, name)
    if name is not None and not streams:
        names = list(dict.fromkeys(one.name for one in streams_of(run, None)))
        raise NotFound(f"run {run.name!r} has no steps in a stream named {name!r}; it has {listed(names) or 'none'}")
    return streams


def _gaps(
    coverage: Coverage, streams: Sequence[list[Stream]], states: Sequence[str], losses: Sequence[dict[str, int]]
) -> Iterator[str]:
    """The reasons for which runs cannot be called the same, though no difference may have been found."""
    for name, own, lost in zip("AB", streams, losses, strict=True):
        if not own:
            yield f"{name} has no steps"
        if lost:
            yield f"{name} could not record some values: {', '.join(f'{why} ({n:,})' for why, n in lost.items())}"
    if all(streams) and not {one.phase for one in streams[0]} & {one.phase for one in streams[1]}:
        yield "the runs have no phase in common"
    if count := coverage.lives_without_steps:
        yield (
            f"the steps of {count:,} {'life' if count == 1 else 'lives'} were not kept in both runs, so only lengths, "
            "outcomes and total rewards were compared there, and the runs may part earlier than they seem to"
        )
    elif any(one.facts["sample"] < 1 for own in streams for one in own) and set(states) != {"finished"}:
        yield "the steps are sampled, so episodes that were left open may be missing"
    if coverage.lone_finals:
        yield f"only one of the runs has the final observation of {coverage.lone_finals:,} lives"


def _earliest(findings: Sequence[Finding], run: StoredRun, streams: Sequence[Stream]) -> tuple[Finding, int]:
    """The one that lies first on the clock, and where. Evaluations follow the training step at which they lie."""
    training = {one.id: one.lanes for one in streams if one.phase == "train"}

    def place(found: Finding, is_refined: bool = False) -> tuple[Any, ...]:
        stream, (tick, step) = found.pair.streams[0], found.anchor
        if stream.phase == "train":
            pace = stream.lanes
            if is_refined and found.times is not None and len(training) > 1:  # others moved the clock meanwhile
                meanwhile = {"started_at": slice(None, found.times[1]), "ended_at": slice(found.times[0] + 1, None)}
                pieces = tables_of(run).scan("episodes", ["stream"], meanwhile)
                others = {id for piece in pieces for id in piece["stream"].unique().to_pylist()}
                pace = sum(training.get(id, 0) for id in others | {stream.id})
            is_placed = found.t is not None or found.times is None  # or else it lies at its episode's end
            step += (found.order[1] - tick) * pace * is_placed
        return max(step, 0), stream.phase != "train", found.times[0] if found.times else math.inf, stream.created_at

    placed = [(place(found, True), found) for found in sorted(findings, key=place)[:_MOST_CONTENDERS]]
    first, found = min(placed, key=lambda one: one[0])
    return found, first[0]


def _at(found: Finding, step: int, side: int) -> dict[str, Any]:
    stream = found.pair.streams[side]
    return {
        "stream": stream.id,
        "stream_name": stream.name,
        "episode": found.pair.firsts[side] + found.number,
        "t": found.t,
        "lane": found.order[3] if stream.lanes > 1 else None,
        "agent": None if found.agent is None else codec.id_value(found.agent),
        "step": step,
    }


def _parting(found: Finding, step: int) -> Difference:
    column = found.mismatch.path.partition("/")[0]
    return Difference("value", column=column, **_at(found, step, 0), **found.mismatch._asdict())


def _longer(
    side: int, beyond: Sequence[Finding], unpaired: Sequence[Stream], run: StoredRun, streams: Sequence[Stream]
) -> Difference:
    if beyond:
        place = _at(*_earliest(beyond, run, streams), side)
    else:
        first = min(unpaired, key=lambda one: one.created_at)
        place = {"stream": first.id, "stream_name": first.name, "episode": 0, "t": 0}
    return Difference("longer", "b" if side else "a", **place)
