"""What a card shows of an image, a text or a histogram, in a bounded size. The page fetches a video by itself."""

import base64
from typing import Any

import numpy as np

from rollbook import Histogram
from rollbook._base.errors import Damaged
from rollbook._base.limits import MIB
from rollbook._reading.files import StoredMedia
from rollbook_service.dashboard.queries.versions import image_type

_MOST_BYTES = {"image": 16 * MIB, "histogram": 4 * MIB}
_MOST_CHARACTERS = 20_000
_MOST_BARS = 256
_SHARES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)


def content_of(media: StoredMedia) -> dict[str, Any]:
    """It has only `problem` if there is nothing to show, so that the page can still go on to other versions."""
    if media.size > _MOST_BYTES.get(media.kind, media.size):
        return {"problem": f"this {media.kind} is too large to show, but you can download it"}
    try:
        if media.kind == "image":
            data = media.read()
            return {"url": f"data:image/{image_type(data)};base64,{base64.b64encode(data).decode()}"}
        if media.kind == "histogram":
            return _bars(_histogram(media))
        return _text(media) if media.kind == "text" else {}
    except Damaged as error:
        return {"problem": str(error)}


def quantiles_of(media: StoredMedia) -> list[float] | None:
    """Those at `_SHARES`, as if each bin's numbers were spread evenly over it. None if it has none, or is damaged."""
    try:
        histogram = _histogram(media) if media.size <= _MOST_BYTES["histogram"] else None
    except Damaged:
        return None
    if histogram is None or not len(filled := np.flatnonzero(histogram.counts > 0)):
        return None
    counts = histogram.counts[filled] / histogram.counts.max()
    ends = np.cumsum(counts)
    wanted = np.multiply(_SHARES, ends[-1])
    at = np.searchsorted(ends, wanted)
    with np.errstate(all="ignore"):
        within = np.nan_to_num(1 - (ends[at] - wanted) / counts[at]).clip(0, 1)
    lows, highs = histogram.edges[filled[at]], histogram.edges[filled[at] + 1]
    return list((lows * (1 - within) + highs * within).tolist())


def _text(media: StoredMedia) -> dict[str, Any]:
    start, most_bytes = bytearray(), 4 * (_MOST_CHARACTERS + 1)
    for data in media.chunks():
        if len(start := start + data[:most_bytes]) >= most_bytes:
            break
    text = start.decode(errors="replace")
    return {"text": text[:_MOST_CHARACTERS], "is_cut": len(text) > _MOST_CHARACTERS}


def _histogram(media: StoredMedia) -> Histogram:
    try:
        if isinstance(histogram := media.value, Histogram) and len(histogram.counts):
            return histogram
    except (ValueError, TypeError, RecursionError):
        pass
    raise Damaged(f"the version of {media.name!r} at step {media.step:,} is not a valid histogram")


def _bars(histogram: Histogram) -> dict[str, Any]:
    """Without the empty bins at its ends, and with neighbours joined where there are too many."""
    filled = np.flatnonzero(histogram.counts)
    first, stop = (filled[0], filled[-1] + 1) if len(filled) else (0, 1)
    starts = np.arange(first, stop, -((first - stop) // _MOST_BARS))
    return {
        "counts": np.add.reduceat(histogram.counts[:stop].astype(np.float64), starts).tolist(),
        "edges": histogram.edges[[*starts, stop]].tolist(),
        "not_finite": histogram.not_finite,
    }
