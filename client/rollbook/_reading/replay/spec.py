"""Builds an env from the column `spec` of `streams`.

A store may come from anyone. So an id is only looked up in the caller's registry, a wrapper only among those that are
listed here, and nothing that is recorded is imported or evaluated.
"""

from dataclasses import dataclass, replace
from typing import Any

from rollbook._base.errors import RollbookError
from rollbook._columns import codec

# Those of Gymnasium's wrappers, in any release, that take plain arguments, write no file and open no window.
_WRAPPERS = {
    *("TimeLimit", "AtariPreprocessing", "MaxAndSkipObservation", "StickyAction", "RepeatAction"),
    *("ClipAction", "RescaleAction", "DiscretizeAction", "ClipReward", "AddWhiteNoise", "ObstructView"),
    *("FilterObservation", "FlattenObservation", "GrayscaleObservation", "GrayScaleObservation", "ResizeObservation"),
    *("ReshapeObservation", "RescaleObservation", "DiscretizeObservation", "AddRenderObservation"),
    *("DelayObservation", "TimeAwareObservation", "FrameStackObservation", "FrameStack"),
}
_IMPORTING_IDS = ("GymV21Environment", "GymV26Environment")  # these import what their argument `env_id` names
MAKE = "pass make=, a function that returns the env"


@dataclass(frozen=True)
class Wrapper:
    name: str
    changes: frozenset[str]  # "obs", "reward" or "anything"; nothing for a monitor
    kwargs: dict[str, Any] | None
    repeats: bool  # false if what it does depends on all that came before, or on the other lanes

    @property
    def can_be_built(self) -> bool:
        return self.kwargs is not None and self.name in _WRAPPERS


@dataclass(frozen=True)
class Spec:
    """One lane's env."""

    id: str | None
    kwargs: dict[str, Any]
    left_out: tuple[str, ...]
    needs_seed: bool
    wrappers: tuple[Wrapper, ...]  # innermost first

    def split_wrappers(self) -> tuple[list[Wrapper], list[Wrapper]]:
        """Those that `build` puts around the env, and those that it must leave out."""
        built, left_out = list[Wrapper](), list[Wrapper]()
        for wrapper in self.wrappers:
            lacks_input = any(wrapper.changes & other.changes - {"anything"} for other in left_out)
            is_built = not wrapper.changes or (wrapper.can_be_built and not lacks_input)
            (built if is_built else left_out).append(wrapper)
        return built, left_out

    def registered(self) -> Any:
        """Gymnasium's `EnvSpec` of the bare env, with the recorded arguments."""
        import gymnasium

        if self.id is None:
            raise RollbookError(f"its env was not made by gymnasium.make, so it has no id; {MAKE}")
        if (found := gymnasium.registry.get(self.id)) is None:
            raise RollbookError(
                f"its env {self.id!r} is not installed, or not registered in this process; "
                f"import the package that registers it first, or {MAKE}"
            )
        if found.name in _IMPORTING_IDS:
            raise RollbookError(f"its env {self.id!r} would import what the record names; {MAKE}")
        if self.left_out:
            raise RollbookError(
                f"its env's arguments {list(self.left_out)} are not on record, being secret, too large or no plain "
                f"values; {MAKE}"
            )
        return replace(found, kwargs=found.kwargs | self.kwargs, max_episode_steps=None, additional_wrappers=())

    def build(self) -> Any:
        import gymnasium

        bare = replace(self.registered(), order_enforce=False, disable_env_checker=True)
        env = gymnasium.make(bare, render_mode="rgb_array")
        wrappers, has_monitor = self.split_wrappers()[0], False
        for wrapper in self._beyond(env, wrappers):
            if wrapper.changes:
                env = getattr(gymnasium.wrappers, wrapper.name)(env, **wrapper.kwargs or {})
            elif not has_monitor:  # one will do, and a second would refuse to replace its figures
                env, has_monitor = gymnasium.wrappers.RecordEpisodeStatistics(env), True
        return env

    @staticmethod
    def _beyond(env: Any, wrappers: list[Wrapper]) -> list[Wrapper]:
        """Without those that the env's own entry point has put around it."""
        names = []
        while env is not env.unwrapped:
            names.append(type(env).__name__)
            env = env.env
        for name in reversed(names):
            if wrappers and wrappers[0].name == name:
                wrappers = wrappers[1:]
        return wrappers


def specs_of(text: str | None) -> tuple[list[Spec], list[int]]:
    """The stream's distinct envs, and which of them each lane has if there are several."""
    if text is None:
        return [], []
    try:
        whole = codec.loads(text)
        specs = [_spec(one) for one in whole["envs"]]
        return specs, [range(len(specs))[place] for place in whole.get("lanes", ())]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise RollbookError(f"its stream's spec cannot be read ({error!r}); {MAKE}") from None


def lane_spec(text: str | None, lane: int) -> Spec | None:
    specs, places = specs_of(text)
    return specs[places[lane]] if lane < len(places) else specs[0] if len(specs) == 1 else None


def _spec(one: dict[str, Any]) -> Spec:
    wrappers = tuple(
        Wrapper(
            str(each["name"]),
            frozenset(each["changes"]),
            dict(each["kwargs"]) if "kwargs" in each else None,
            bool(each.get("repeats", True)),
        )
        for each in one["wrappers"]
    )
    env_id = None if one["id"] is None else str(one["id"])
    kwargs = {name: value for name, value in one["kwargs"].items() if name != "render_mode"}
    return Spec(env_id, kwargs, tuple(one["left_out"]), bool(one["needs_seed"]), wrappers)
