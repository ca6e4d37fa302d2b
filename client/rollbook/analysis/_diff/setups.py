"""What differs in how two runs were set up."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from rollbook._base.errors import RollbookError
from rollbook._columns import codec
from rollbook._reading.configs import differing_entries
from rollbook._reading.replay.spec import Spec, specs_of
from rollbook._reading.stored_run import StoredRun
from rollbook.analysis._diff.search import Result
from rollbook.analysis._diff.streams import Stream

Setup = dict[str, tuple[Any, Any]]
_NOT_KEPT = "(not kept)"


def setup_differences(
    runs: Sequence[StoredRun], writers: Sequence[list[dict[str, Any]]], results: list[Result]
) -> Setup:
    setup = {f"config/{key}": values for key, values in _entries(runs[0].config, runs[1].config).items()}
    setup |= _differing(_of_writers(writers[0]), _of_writers(writers[1]))
    for result in results:
        own, other = result.pair.streams
        found = _differing(own.facts | {"name": own.name}, other.facts | {"name": other.name})
        found |= _of_envs(own, other, said=found)
        # Once runs have parted their episodes no longer correspond, and nor do the seeds of those.
        if (seed := result.seed) is not None and (result.first is None or seed.order <= result.first.order):
            episode = result.pair.firsts[0] + seed.number
            found[f"episode/{episode}/seed" if episode else "seed"] = seed.mismatch.a, seed.mismatch.b
        for key, values in found.items():
            setup.setdefault(f"streams/{own.name}/{key}", values)
    return setup


def _of_writers(writers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """A fact on which a run's processes disagree is the list of its values."""
    found: dict[str, set[Any]] = {}
    for writer in writers:
        facts = {name: writer[name] for name in ("git_commit", "host", "resume_step")}
        for key, value in (facts | {f"versions/{name}": one for name, one in writer["versions"].items()}).items():
            if value not in (None, ""):
                found.setdefault(key, set()).add(value)
    return {key: values.pop() if len(values) == 1 else sorted(values) for key, values in found.items()}


def _of_envs(a: Stream, b: Stream, said: Container[str]) -> Setup:
    """How their envs were made, if both streams say. What differs only in some lanes is given for the first."""
    try:
        (specs_a, places_a), (specs_b, places_b) = specs_of(a.spec), specs_of(b.spec)
    except RollbookError:  # another client wrote it, and the steps can be compared all the same
        return {}
    if not specs_a or not specs_b:
        return {}
    first_lanes: dict[tuple[int, int], int] = {}
    for lane, places in enumerate(zip(places_a or [0] * a.lanes, places_b or [0] * b.lanes, strict=False)):
        first_lanes.setdefault(places, lane)
    by_lane = {lane: _entries(_made(specs_a[own]), _made(specs_b[other])) for (own, other), lane in first_lanes.items()}
    setup: Setup = {}
    for key in sorted({key for found in by_lane.values() for key in found if key not in said}):
        lanes = [lane for lane, found in by_lane.items() if key in found]
        is_alike = len(lanes) == len(by_lane) and len({codec.dumps(by_lane[lane][key]) for lane in lanes}) == 1
        setup[key if is_alike else f"lane/{lanes[0]}/{key}"] = by_lane[lanes[0]][key]
    return setup


def _made(spec: Spec) -> dict[str, Any]:
    names = [wrapper.name for wrapper in spec.wrappers]
    made: dict[str, Any] = {
        "env_id": spec.id,
        "kwargs": dict.fromkeys(spec.left_out, _NOT_KEPT) | spec.kwargs,
        "wrappers": names,
    }
    for at, wrapper in enumerate(spec.wrappers):
        earlier = names[:at].count(wrapper.name)
        made[f"wrappers/{wrapper.name}" + (f"#{earlier + 1}" if earlier else "")] = wrapper.kwargs
    return {key: value for key, value in made.items() if value != {}}


def _entries(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> Setup:
    """With nested keys as `a/b`. None stands for an entry that is missing, so the two do not differ."""
    own, other = differing_entries(a, b)
    pairs = {key: (own.get(key), other.get(key)) for key in sorted({*own, *other})}
    return {key: pair for key, pair in pairs.items() if pair[0] is not None or pair[1] is not None}


def _differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> Setup:
    return {key: (a.get(key), b.get(key)) for key in sorted({*a, *b}) if a.get(key) != b.get(key)}
