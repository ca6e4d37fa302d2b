"""The runs in a folder of TensorBoard's event files, as they stand after all their restarts."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from rollbook._base.problems import Problems
from rollbook._columns.column import Array
from rollbook._writer.event_files.folders import OF_HPARAMS, Folder, event_files, metric_name, scalars_key
from rollbook._writer.event_files.places import Place
from rollbook._writer.event_files.reader import Events, malformed_text, read_events
from rollbook._writer.logged import Series

_SPLITS = ("train", "validation", "eval", "test")  # the subfolders of one run, as Keras and TF-Agents name them

_Files = dict[Path, Events]


class Values(NamedTuple):
    series: Series
    is_kept: Array  # false where a restart has replaced the value


class FoundMedium(NamedTuple):
    place: Place
    name: str
    is_kept: bool


@dataclass
class FoundRun:
    id: str
    name: str
    metrics: defaultdict[str, list[Values]] = field(default_factory=lambda: defaultdict(list))
    media: list[FoundMedium] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # summaries of other kinds, by kind
    faults: list[str] = field(default_factory=list)


def find_runs(root: Path) -> list[FoundRun]:
    """Also those that have no values. Raises `OSError` if a folder or a file cannot be read."""
    folders: dict[Folder, _Files] = {}
    for folder, path in event_files(root, _raise):
        folders.setdefault(folder, {})[path] = read_events(path) if path.exists() else Events(0)
    by_run: dict[Folder, dict[Folder, _Files]] = {}
    for folder, files in folders.items():
        top = _run_folder(folder, folders)
        by_run.setdefault(top, {})[folder[len(top) :]] = files
    return [_run("/".join(top) or root.name or "/", root.joinpath(*top), own) for top, own in by_run.items()]


def _raise(error: OSError) -> NoReturn:
    raise error


def _run_folder(folder: Folder, folders: dict[Folder, _Files]) -> Folder:
    """Each folder of event files is a run, unless a library has made it for a part of one."""
    tags = {tag for events in folders[folder].values() for tag in events.scalars}
    for depth in reversed(range(len(folder))):
        if folder[:depth] in folders and len(tags) <= 1 and any(scalars_key(folder[depth:], tag) for tag in tags):
            return _run_folder(folder[:depth], folders)
    if folder and folder[-1] in _SPLITS and (*folder[:-1], "train") in folders:
        return folder[:-1]
    if folder and OF_HPARAMS.fullmatch(folder[-1]) and folder[:-1] in folders and _has_hparams(folders[folder]):
        return _run_folder(folder[:-1], folders)
    return folder


def _has_hparams(files: _Files) -> bool:
    return any("hparams" in events.left_out for events in files.values())


def _run(name: str, path: Path, folders: dict[Folder, _Files]) -> FoundRun:
    """Its id comes from its first file, so a folder that has moved is the same run, and one used anew is not."""
    problems = Problems(strict=False)
    begun = [
        (events.first_micros, file.name) for files in folders.values() for file, events in files.items() if events.end
    ]
    digest = hashlib.sha256(ascii((path.name, min(begun, default=None))).encode()).hexdigest()
    run = FoundRun(f"tensorboard-{digest[:16]}", problems.name(name, "a run's name"))
    for folder, files in folders.items():
        for events, later in _with_restarts(list(files.values())):
            names = {
                tag: problems.name(metric_name(folder, tag), "a metric's name")
                for tag in (*events.scalars, *events.media)
            }
            for tag in events.scalars:
                run.metrics[names[tag]].append(_scalars(events, later, tag))
            for tag in events.media:
                run.media += _media(events, later, tag, names[tag])
        for file, events in files.items():
            run.left_out += events.left_out
            run.faults += (f"{file} {fault}" for fault in _faults(file, events))
    return run


def _with_restarts(files: list[Events]) -> Iterator[tuple[Events, list[Events]]]:
    """Each file with those that restart it, which began after it had ended. Files written side by side are all kept.

    A restart replaces the values of each of its tags, from its own first step of that tag on. A `purge_step` replaces
    the values of all tags.
    """
    files = sorted(files, key=lambda events: events.first_micros)
    for at, events in enumerate(files):
        yield events, [other for other in files[at + 1 :] if other.first_micros >= events.last_micros]


def _scalars(events: Events, later: list[Events], tag: str) -> Values:
    series = events.scalars[tag].series(tag)
    purges = [(purge.step, purge.counts.get(tag, 0)) for purge in events.purges]
    firsts = [other.scalars[tag].steps[0] for other in later if tag in other.scalars]
    return Values(series, _is_kept(series.steps, purges, later, firsts))


def _media(events: Events, later: list[Events], tag: str, name: str) -> list[FoundMedium]:
    places = events.media[tag]
    purges = [(purge.step, sum(place.record.offset < purge.offset for place in places)) for purge in events.purges]
    firsts = [other.media[tag][0].step for other in later if tag in other.media]
    is_kept = _is_kept(np.array([place.step for place in places]), purges, later, firsts)
    return [FoundMedium(place, name, kept) for place, kept in zip(places, is_kept.tolist(), strict=True)]


def _is_kept(steps: Array, purges: list[tuple[int, int]], later: list[Events], firsts: list[int]) -> Array:
    """Each of `purges` is a step with the number of values before it. `firsts` are the tag's first steps in `later`."""
    is_kept = np.ones(len(steps), bool)
    for step, count in purges:
        is_kept[:count] &= steps[:count] < step
    if restarts := [*firsts, *(purge.step for other in later for purge in other.purges)]:
        is_kept &= steps < min(restarts)
    return is_kept


def _faults(file: Path, events: Events) -> Iterator[str]:
    if not file.exists():
        yield "is a link to a file that is missing, and is left out"
    if events.damaged:
        yield f"has damaged records, which are left out: {events.damaged:,}"
    for (tag, cause), count in events.malformed.items():
        yield malformed_text(tag, cause) + f" ({count:,} times)" * (count > 1)
    if events.unread_bytes:
        yield events.unread_text()
    if events.untimed:
        yield f"has wall times that are no dates, so these values have the file's own time: {events.untimed:,}"
