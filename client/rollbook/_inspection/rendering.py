"""Finds how an env draws itself."""

from collections.abc import Callable
from typing import Any

from rollbook._inspection.layers import sub_envs
from rollbook._media.mp4 import frame_rate


def first_lane_renderer(env: Any, has_lanes: bool) -> Callable[[], Any]:
    """What gives one frame. Raises `ValueError` if `render` would open a window, print, or take the loop's frames."""
    if has_lanes and (inner := sub_envs(env)):
        return first_lane_renderer(inner[0], hasattr(inner[0], "num_envs"))
    if (mode := getattr(env, "render_mode", "rgb_array")) != "rgb_array":
        raise ValueError(f'its render_mode is {mode!r}; make it with render_mode="rgb_array"')
    if not callable(getattr(env, "render", None)):
        raise ValueError("it has no render()")
    if not has_lanes:
        return lambda: env.render()
    if hasattr(env, "env_method"):  # Stable-Baselines3's own `render` tiles all lanes
        return lambda: env.env_method("render", indices=[0])[0]
    return lambda: env.render()[0]


def frames_a_second(env: Any) -> float:
    metadata = env.get_attr("metadata", [0])[0] if hasattr(env, "env_method") else getattr(env, "metadata", None)
    return frame_rate(metadata)
