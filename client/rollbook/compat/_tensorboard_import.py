"""Stores the runs that were found in event files, or what the store still lacks of them."""

import contextlib
import io
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import rollbook
from rollbook._base.errors import RollbookError
from rollbook._columns.column import Array
from rollbook._measures.measures import IMPORTED_SCORE
from rollbook._reading.files import StoredMedia
from rollbook._reading.stored_run import StoredRun, listed, state_name, summary_of
from rollbook._store.arrow import to_numpy
from rollbook._transport.connect import connect
from rollbook._transport.interface import CallFailed
from rollbook._transport.sync import send_orphans, spools
from rollbook._writer.files.calls import new_header
from rollbook._writer.files.contents import Content
from rollbook._writer.files.queue import Version
from rollbook._writer.logged import Series
from rollbook._writer.session import Session
from rollbook._writer.settings import Settings, check_settings
from rollbook.compat._tensorboard_runs import FoundMedium, FoundRun, Values

_VALUES_A_CALL = 50_000
_MEDIA_A_WAIT = 256
_STORING_SECONDS = 120.0


class Imported(NamedTuple):
    run: FoundRun
    added: int
    replaced: int  # values in the files that a restart has replaced
    score: str | None


class _Difference(NamedTuple):
    """Of one metric."""

    new: Series
    still_valid: Series
    stale_steps: Array  # of the stored values that a restart has replaced since


class _MediaDifference(NamedTuple):
    new: list[FoundMedium]
    still_valid: list[StoredMedia]
    stale_steps: Array


def import_runs(
    runs: Sequence[FoundRun], url: str | None, project: str, group: str | None, score: str | None
) -> Iterator[Imported]:
    """Import one run after another. Raises `RollbookError` before the first if the options do not fit them all."""
    if score is not None and not any(score in run.metrics for run in runs):
        tags = sorted({name for run in runs for name in run.metrics})
        raise RollbookError(f"no run has the tag {score!r}; pass as --score one of {listed(tags, 200)}")
    try:
        settings = [
            check_settings(project, run.name, run.id, group, _config(run, score), None, url, None, "online", False)
            for run in runs
        ]
    except ValueError as error:
        raise RollbookError(str(error)) from None
    stored = _stored_runs(settings[0], url)
    for run in runs:
        if run.id in stored:
            _check_unchanged(stored[run.id], group, score)
    done = set()
    for run, own in zip(runs, settings, strict=True):
        if run.id in done:  # a copy of a folder is the same run
            stored = _stored_runs(own, url)
        done.add(run.id)
        yield _import(run, stored.get(run.id), own, _config(run, score).get(IMPORTED_SCORE))


def _config(run: FoundRun, score: str | None) -> dict[str, str]:
    return {IMPORTED_SCORE: score} if score is not None and score in run.metrics else {}


def _stored_runs(settings: Settings, url: str | None) -> dict[str, StoredRun]:
    address = settings.address
    if address.bucket or any(spools(settings.spool)):
        # An import that was cut short may have left values in its spool, which must not count as new.
        with contextlib.suppress(CallFailed):  # reading reports that
            send_orphans(settings.spool, address, connect(address), lambda: False)
    if address.folder is not None and not address.folder.exists():
        return {}
    return {run.id: run for run in rollbook.open(url, project=settings.project).runs()}


def _check_unchanged(stored: StoredRun, group: str | None, score: str | None) -> None:
    if state_name(summary_of(stored)) == "running":
        raise RollbookError(f"{stored.name!r} is being imported, or was a moment ago; try again in a minute")
    for option, given, first in (
        ("--group", group, stored.group),
        ("--score", score, stored.config.get(IMPORTED_SCORE)),
    ):
        if None not in (given, first) and given != first:
            raise RollbookError(
                f"{stored.name!r} was imported with {option} {first!r}, which cannot change; "
                f"delete the run {stored.id} first, or import into another project"
            )


def _import(run: FoundRun, stored: StoredRun | None, settings: Settings, score: str | None) -> Imported:
    have = {} if stored is None else _stored_series(stored)
    nothing = np.empty(0, np.int64)
    differences = [
        _difference(have.get(name, Series(name, nothing, np.empty(0), nothing)), run.metrics.get(name, ()))
        for name in dict.fromkeys([*run.metrics, *have])
    ]
    media = _media_difference([] if stored is None else stored.media(kind=["histogram", "image", "text"]), run.media)
    to_send, again = [one.new for one in differences], list[StoredMedia]()
    added = sum(len(one.steps) for one in to_send) + len(media.new)
    if len(stale := np.concatenate([media.stale_steps, *(one.stale_steps for one in differences)])):
        # Only a resume hides stored values. It hides those of all names, so the ones that still hold are sent again.
        settings = replace(settings, resume_step=(step := int(stale.min()) - 1))
        to_send += [_rows(one.still_valid, one.still_valid.steps >= step) for one in differences]
        again = [one for one in media.still_valid if one.step > step]
    known_score = None if stored is None else stored.config.get(IMPORTED_SCORE)
    if stored is None or added or len(stale) or (score and not known_score) or (settings.group and not stored.group):
        _send(settings, to_send, chain(map(_stored_version, again), (one.place.version(one.name) for one in media.new)))
    replaced = sum(int((~one.is_kept).sum()) for values in run.metrics.values() for one in values)
    replaced += sum(not one.is_kept for one in run.media)
    return Imported(run, added, replaced, score or known_score)


def _stored_series(run: StoredRun) -> Mapping[str, Series]:
    rows, found, start = run.metrics(columns=["name", "step", "value", "time"]), {}, 0
    columns = [to_numpy(column) for column in (rows["step"], rows["value"], rows["time"].cast(pa.int64()))]
    for group in rows["name"].value_counts().to_pylist():
        stop = start + group["counts"]
        found[group["values"]], start = Series(group["values"], *(column[start:stop] for column in columns)), stop
    return found


def _difference(stored: Series, found: Sequence[Values]) -> _Difference:
    """A stored value stays if its file is gone. Times are not compared, since a store may shift them to its own."""

    def joined(parts: list[Series]) -> Series:
        empty = _rows(stored, slice(0))
        return Series(stored.name, *map(np.concatenate, zip(*(part[1:] for part in (empty, *parts)), strict=True)))

    kept = joined([_rows(one.series, one.is_kept) for one in found])
    replaced = joined([_rows(one.series, ~one.is_kept) for one in found])
    is_new, is_stale = _compared(_keys(stored), _keys(kept), _keys(replaced))
    return _Difference(_rows(kept, is_new), _rows(stored, ~is_stale), stored.steps[is_stale])


def _media_difference(stored: Sequence[StoredMedia], found: Sequence[FoundMedium]) -> _MediaDifference:
    def keys(media: Iterable[FoundMedium]) -> list[Hashable]:
        return [(one.name, one.place.step, one.place.sha256) for one in media]

    kept = sorted(one for one in found if one.is_kept)  # in the order of the files
    stored_keys = [(one.name, one.step, one.sha256) for one in stored]
    is_new, is_stale = _compared(stored_keys, keys(kept), keys(one for one in found if not one.is_kept))
    steps = np.array([one.step for one in stored], np.int64)
    return _MediaDifference(list(compress(kept, is_new)), list(compress(stored, ~is_stale)), steps[is_stale])


def _compared(
    stored: Iterable[Hashable], kept: Iterable[Hashable], replaced: Iterable[Hashable]
) -> tuple[Array, Array]:
    """Which of `kept` are new, and which of `stored` are stale.

    Each key answers for one value, since a step may have the same value twice.
    """
    stored = list(stored)
    spare = Counter(stored)
    is_new = np.fromiter((not _take(spare, key) for key in kept), bool)
    stale = spare & Counter(replaced)
    return is_new, np.fromiter((_take(stale, key) for key in reversed(stored)), bool)[::-1]


def _take(spare: Counter[Hashable], key: Hashable) -> bool:
    if is_there := spare.get(key, 0) > 0:
        spare[key] -= 1
    return is_there


def _keys(series: Series) -> Iterator[tuple[int, float | None]]:
    return zip(series.steps.tolist(), (None if x != x else x for x in series.values.tolist()), strict=True)


def _rows(series: Series, rows: Array | slice) -> Series:
    return Series(series.name, series.steps[rows], series.values[rows], series.micros[rows])


def _stored_version(stored: StoredMedia) -> Version:
    header = new_header(stored.name, stored.step, False, round(stored.saved_at.timestamp() * 1e6))
    return Version(header, Content(stored.kind, lambda: io.BytesIO(stored.read()), is_slow=True))


def _send(settings: Settings, to_send: Sequence[Series], versions: Iterable[Version]) -> None:
    session = Session(settings, settings.resume_step or 0)
    session.start()
    try:
        for series in to_send:
            for start in range(0, len(series.steps), _VALUES_A_CALL):
                session.writer().log([], [_rows(series, slice(start, start + _VALUES_A_CALL))])
        if (files := session.writer().files) is not None:
            for count, version in enumerate(versions, 1):
                files.add(version)
                if not count % _MEDIA_A_WAIT:
                    files.wait_until_sent(None)
            files.wait_until_sent(None)
    except BaseException as error:
        session.finish(0, error)
        raise
    is_whole = session.flush(_STORING_SECONDS) and not session.problems.counts()
    if not session.finish(_STORING_SECONDS if is_whole else 0) or not is_whole:
        raise RollbookError(f"{settings.name!r} did not reach the store whole; import it again to add the rest")
