"""Which media some runs have, and the one version of each that a step shows."""

import shlex
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook import Book, StoredRun
from rollbook._base.errors import BadQuery
from rollbook._base.natural import natural_key
from rollbook._columns.column import Array
from rollbook._reading.files import media_of
from rollbook._reading.stored_run import state_name, summary_of, tables_of
from rollbook._store.arrow import to_numpy
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.media_contents import content_of, quantiles_of
from rollbook_service.dashboard.queries.memory import remembered
from rollbook_service.dashboard.queries.paging import Page
from rollbook_service.dashboard.queries.versions import described, versions_of

_KINDS = ("video", "image", "histogram", "text")  # in the order in which the page shows them
_MOST_RUNS = 6
_PAGE_CARDS = 18
_MOST_STOPS = 2000
_MOST_HISTOGRAMS = 64  # in the picture of their spread
_Steps = dict[tuple[str, str], Array]  # by kind and name


def names(book: Book, arguments: Arguments) -> dict[str, Any]:
    """A page of the names that have `find` in them, and the `stops` of a slider over the steps of that page."""
    if len(runs := arguments.runs(book)) > _MOST_RUNS:
        raise BadQuery(f"media are compared for up to {_MOST_RUNS} runs; choose fewer")
    steps = [_steps_of(run) for run in runs]
    every, wanted = {key for own in steps for key in own}, arguments.text("find", "").casefold()
    found = [key for key in every if wanted in key[1].casefold()]
    found.sort(key=lambda key: (_KINDS.index(key[0]), natural_key(key[1])))
    page = Page.of(arguments, len(found), _PAGE_CARDS // max(len(runs), 1))
    shown = found[page.rows]
    stops = np.unique(np.concatenate([np.zeros(0, np.int64), *(own[k] for own in steps for k in shown if k in own)]))
    return page._asdict() | {
        "page": [{"kind": key[0], "name": key[1], "counts": [len(own.get(key, ())) for own in steps]} for key in shown],
        "count": len(every),
        "runs": [{"project": run.project, "id": run.id, "name": run.name} for run in runs],
        "writers": [summary_of(run).writer_count for run in runs],
        "is_live": any(state_name(summary_of(run)) == "running" for run in runs),
        "stops": stops[_evenly(len(stops), _MOST_STOPS)].tolist(),
    }


def version(book: Book, arguments: Arguments) -> dict[str, Any]:
    """The last version up to `step`, or the `nth` of those at it, and where the `earlier` and the `later` one are."""
    run = arguments.run(book)
    rows = versions_of(run, name=arguments.name("name"), kind=arguments.choice("kind", _KINDS))
    steps, place = to_numpy(rows["step"]), rows.num_rows - 1
    if arguments.has("step"):
        step = arguments.whole("step", least=-(2**62))
        place = int(np.searchsorted(steps, step, "right")) - 1
        if arguments.has("nth"):
            place = min(place, int(np.searchsorted(steps, step)) + arguments.whole("nth"))

    def way_to(other: int) -> dict[str, int] | None:
        if not 0 <= other < len(steps):
            return None
        return {"step": int(steps[other]), "nth": other - int(np.searchsorted(steps, steps[other]))}

    around = {"place": place, "count": len(steps), "earlier": way_to(place - 1), "later": way_to(place + 1)}
    if place < 0:
        return around | {"version": None}
    (row,) = rows.slice(place, 1).to_pylist()
    return around | {"version": described(row), "content": content_of(media_of(tables_of(run), [row])[0])}


def histograms(book: Book, arguments: Arguments) -> list[dict[str, Any]]:
    """The `step` and the `quantiles` of some histograms of a name, from its first to its last."""
    run, name = arguments.run(book), arguments.name("name")

    def read() -> list[dict[str, Any]]:
        rows = versions_of(run, name=name, kind="histogram")
        chosen = media_of(tables_of(run), rows.take(_evenly(rows.num_rows, _MOST_HISTOGRAMS)).to_pylist())
        return [{"step": one.step, "quantiles": own} for one in chosen if (own := quantiles_of(one)) is not None]

    return remembered(run, ("histograms", name), read, lambda found: 1024 * len(found))


def episode_video(book: Book, arguments: Arguments) -> dict[str, Any]:
    filters = {"kind": "video", "stream": arguments.text("stream"), "episode": arguments.whole("episode")}
    run = arguments.run(book)
    if rows := tables_of(run).read("files", None, filters).to_pylist():
        return {"version": described(rows[-1]), "command": None}
    return {"version": None, "command": _render_command(run, arguments.text("stream"), arguments.whole("episode"))}


def _render_command(run: StoredRun, stream: str, episode: int) -> str | None:
    """None for a stream that names no env, and where a name has a character that a terminal would act on."""
    found = tables_of(run).read("streams", ["env_id", "lanes", "spec"], {"stream": stream}).to_pylist()
    if not found or not (found[0]["spec"] or (found[0]["env_id"] and found[0]["lanes"] == 1)):
        return None
    words = ["rollbook", "render", f"--project={run.project}", f"--stream={stream}", f"--episode={episode}"]
    words += [f"--out=episode-{episode}.mp4", "--save", *["--make=MODULE:FUNCTION"] * (not found[0]["spec"])]
    words += ["--", run.id] if run.id.startswith("-") else [run.id]
    # Within quotes, fish reads a backslash as an escape, and other shells do not.
    return shlex.join(words) if all(word.isprintable() and "\\" not in word for word in words) else None


def with_videos(run: StoredRun, episodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Gives each of these rows `has_video`."""
    filters = {"kind": "video", "episode": [row["episode"] for row in episodes]}
    pieces = tables_of(run).scan("files", ["stream", "episode"], filters) if episodes else ()
    found = {(row["stream"], row["episode"]) for piece in pieces for row in piece.to_pylist()}
    return [row | {"has_video": (row["stream"], row["episode"]) in found} for row in episodes]


def _steps_of(run: StoredRun) -> _Steps:
    def read() -> _Steps:
        rows = pa.concat_tables(tables_of(run).scan("files", ["kind", "name", "step"], {"kind": list(_KINDS)}))
        groups = rows.group_by(["kind", "name"], use_threads=False).aggregate([("step", "list")])
        keys = zip(groups["kind"].to_pylist(), groups["name"].to_pylist(), strict=True)
        return {key: to_numpy(steps.values) for key, steps in zip(keys, groups["step_list"], strict=True)}

    return remembered(run, "media", read, lambda found: sum(steps.nbytes + 1024 for steps in found.values()))


def _evenly(count: int, most: int) -> Array:
    """Up to `most` places among `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
