"""What differs in how two runs were set up."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rollbook._reading.configs import differing_entries
from rollbook._reading.stored_run import StoredRun
from rollbook.analysis._diff.search import Result

Setup = dict[str, tuple[Any, Any]]


def setup_differences(
    runs: Sequence[StoredRun], writers: Sequence[list[dict[str, Any]]], results: list[Result]
) -> Setup:
    a, b = differing_entries(runs[0].config, runs[1].config)
    setup = {f"config/{key}": (a.get(key), b.get(key)) for key in sorted({*a, *b})}
    setup |= _differing(_of_writers(writers[0]), _of_writers(writers[1]))
    for result in results:
        own, other = result.pair.streams
        found = _differing(own.facts | {"name": own.name}, other.facts | {"name": other.name})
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


def _differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> Setup:
    return {key: (a.get(key), b.get(key)) for key in sorted({*a, *b}) if a.get(key) != b.get(key)}
