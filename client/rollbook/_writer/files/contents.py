"""The bytes of a version, from the call that saves it until they are sent."""

import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from rollbook._columns.column import Array
from rollbook._media.mp4 import encode_mp4, require_video
from rollbook._media.png import encode_png
from rollbook._media.values import Histogram, Image, Media, Text


@dataclass
class Content:
    kind: str
    open: Callable[[], IO[bytes]]  # called once, in the background. The file is at its start.
    is_slow: bool = False  # so `open` gets a thread of its own
    memory_bytes: int = 0
    disk_bytes: int = 0  # in a scratch file
    details: dict[str, Any] = field(default_factory=dict)
    is_complete: bool = True  # false for the video of an episode that goes on
    takes_room: bool = True  # false if its bytes stay in a file of the user's until they are sent


def of_bytes(data: bytes, kind: str = "file") -> Content:
    return Content(kind, partial(io.BytesIO, data), memory_bytes=len(data))


def of_media(value: Media, folder: Path) -> Content:
    """Raises `ValueError` if the value was made of something wrong, and `NotInstalled` for a video without PyAV."""
    if isinstance(value, Text):
        return of_bytes(value.encode(errors="backslashreplace"), "text")
    if isinstance(value, Histogram):
        return of_bytes(value.to_json().encode(), "histogram")
    if isinstance(value, Image):
        pixels = value.array
        return Content("image", lambda: io.BytesIO(encode_png(pixels)), True, pixels.nbytes)
    require_video("a Video")
    frames, fps = value.frames, value.fps
    details = video_details(len(frames), frames[0], fps)
    return Content("video", partial(encoded_video, frames, fps, folder), True, frames.nbytes, details=details)


def video_details(count: int, frame: Array, fps: float) -> dict[str, Any]:
    return {"fps": fps, "frames": count, "height": frame.shape[0], "width": frame.shape[1]}


def encoded_video(frames: Any, fps: float, folder: Path) -> IO[bytes]:
    target = scratch_file(folder)
    try:
        encode_mp4(frames, fps, target)
        target.seek(0)
    except BaseException:
        target.close()
        raise
    return target


def scratch_file(folder: Path) -> IO[bytes]:
    """It has no name, so it goes with the process. It has no buffer either, which a forked child would write again."""
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder, buffering=0)
