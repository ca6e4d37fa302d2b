"""Writes and reads H.264 in MP4, which browsers play. It needs the `video` extra."""

from collections.abc import Iterable
from fractions import Fraction
from numbers import Real
from typing import IO, Any

import numpy as np

from rollbook._base.extras import require_extra
from rollbook._columns.column import Array

# Without B-frames and with frequent key frames, a player can go to any step at once.
_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0", "g": "30"}
_DEFAULT_FPS = 30.0


def require_video(feature: str) -> None:
    require_extra(feature, "video", "av")


def frame_rate(metadata: Any) -> float:
    """From an env's metadata."""
    fps = metadata.get("render_fps") if isinstance(metadata, dict) else None
    return float(fps) if isinstance(fps, Real) and 1 <= float(fps) <= 1000 else _DEFAULT_FPS


def encode_mp4(frames: Iterable[Array], fps: float, target: IO[bytes]) -> None:
    """`frames` are alike, and as `to_pixels` gives them. An odd height or width grows by one, as H.264 needs."""
    import av

    with av.open(target, "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=_OPTIONS)
        stream.pix_fmt, stream.thread_count = "yuv420p", 1  # the other cores are the trainer's
        for number, frame in enumerate(frames):
            rgb = frame[..., :3] if frame.ndim == 3 else np.repeat(frame[..., None], 3, axis=2)
            if any(extra := [(side % 2) for side in rgb.shape[:2]]):
                rgb = np.pad(rgb, ((0, extra[0]), (0, extra[1]), (0, 0)), "edge")
            if not number:
                stream.height, stream.width = rgb.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")))
        container.mux(stream.encode())


def decode_mp4(source: IO[bytes], height: int, width: int) -> Array:
    require_video("reading a video's frames")
    import av

    with av.open(source, "r", format="mp4") as container:
        return np.stack([frame.to_ndarray(format="rgb24")[:height, :width] for frame in container.decode(video=0)])
