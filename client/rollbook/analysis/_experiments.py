"""Which runs share a line. Seeds are runs that differ only by seed."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rollbook._measures.configs import differences
from rollbook._measures.envs import TRANSFORMED, Env
from rollbook._reading.stored_run import StoredRun
from rollbook.analysis._groups import ENV_ID, Label, Member, config_keys, group_labels, grouped, keys_of, label_text

_NO_ENV_ID = "no env id"


class Experiment(NamedTuple):
    """The members of one line."""

    label: Label  # no other experiment has it
    details: tuple[str, ...]  # what the label says beyond the value of `by`
    places: list[int]


def experiments(members: Sequence[Member], by: Any, task: Any = None) -> list[Experiment]:
    """In order of label. Members that `by` puts together are parted again where they cannot be seeds of one another."""
    labels = group_labels(members, by)
    details: list[tuple[str, ...]] = [()] * len(members)

    def together() -> dict[tuple[Label, tuple[str, ...]], list[int]]:
        found: dict[tuple[Label, tuple[str, ...]], list[int]] = {}
        for label, places in grouped(labels).items():
            for place in sorted(places, key=details.__getitem__):
                found.setdefault((label, details[place]), []).append(place)
        return found

    def add(places: Sequence[int], added: Iterable[tuple[str, ...]]) -> None:
        for place, own in zip(places, added, strict=True):
            details[place] += own

    for places in together().values() if "group" in keys_of(by) else ():
        add(places, _ungrouped_details([members[place].run for place in places], config_keys(task)))
    lines = [(places, [members[place].env for place in places]) for places in together().values()]
    # Once one label needs its env, a label without one would leave the reader guessing.
    if task is None and any(len(_ids(envs)) > 1 for _, envs in lines):
        for places, envs in lines:
            add(places, _env_details(envs))
    for places in together().values():
        if len({members[place].env.transformed for place in places}) > 1:
            add(places, ((TRANSFORMED,) if members[place].env.transformed else () for place in places))
    found = [Experiment(label, own, places) for (label, own), places in together().items()]
    return _with_details(found, by) if any(details) else found


def differing_keys(members: Sequence[Member], tasks: Sequence[Label] | None = None) -> list[str]:
    """What the members of one line differ in besides their seeds. Tasks may each have settings of their own."""
    keys: set[str] = set()
    for places in grouped(tasks or [None] * len(members)).values():
        runs = [members[place].run for place in places]
        keys.update(differences(runs))
        if len({run.project for run in runs}) > 1:
            keys.add("project")
        if len(_ids(members[place].env for place in places)) > 1:
            keys.add(ENV_ID)
    return sorted(keys)


def _ungrouped_details(runs: Sequence[StoredRun], task_keys: Sequence[str]) -> list[tuple[str, ...]]:
    """For runs that go by one name. Only a group says that runs belong together whatever their configs."""
    loose = [place for place, run in enumerate(runs) if not run.group]
    differing = differences([runs[place] for place in loose], task_keys)
    details: list[tuple[str, ...]] = [()] * len(runs)
    for at, place in enumerate(loose):
        own = tuple(f"{key}={values[at]}" for key, values in differing.items())
        details[place] = own or (("no group",) if len(loose) < len(runs) else ())
    return details


def _ids(envs: Iterable[Env]) -> set[str]:
    return {env.id for env in envs if env.id is not None}


def _env_details(envs: Sequence[Env]) -> list[tuple[str, ...]]:
    """An env that is not known is not known to differ, so it stays with the others if they are all one."""
    if len(ids := _ids(envs)) > 1:
        return [(env.id or _NO_ENV_ID,) for env in envs]
    return [tuple(ids)] * len(envs)


def _with_details(found: Sequence[Experiment], by: Any) -> list[Experiment]:
    """Labels as text. A user may have given a group the very name that another line gets here."""
    named: dict[str, Experiment] = {}
    for label, details, places in found:
        while (text := ", ".join((label_text(by, label), *details))) in named:
            details = (*details, "another")
        named[text] = Experiment(text, details, places)
    return list(named.values())
