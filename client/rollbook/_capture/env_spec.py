"""The column `spec` of `streams`: how each lane's env was made. docs/tables.md has its form."""

import sys
from typing import Any

from rollbook._base import limits
from rollbook._capture.env_arguments import Arguments, copy_arguments
from rollbook._columns import codec
from rollbook._inspection.layers import is_named, layers, own, own_recorder
from rollbook._inspection.rewards import changes_rewards, is_monitor
from rollbook._inspection.workers import SubEnvs, answer

_MOST_BYTES = limits.CONFIG_BYTES // 4
# These change nothing that an episode has. A replay does its own resets, and takes its own frames.
_PASSIVE = {
    *("PassiveEnvChecker", "OrderEnforcing", "Autoreset", "AutoResetWrapper", "DictInfoToList", "VecCheckNan"),
    *("RecordVideo", "VecVideoRecorder", "RenderCollection", "HumanRendering"),
}
_OF_OBSERVATIONS = {
    *("ObservationWrapper", "FrameStackObservation", "FrameStack", "DelayObservation", "NormalizeObservation"),
    *("VectorObservationWrapper", "VecNormalize", "VecFrameStack", "VecTransposeImage", "VecExtractDictObs"),
}
_NORMALISERS = {"NormalizeObservation", "NormalizeReward"}


def spec_text(env: Any, lanes: int) -> str | None:
    """None unless each lane is a Gymnasium env of its own. It never raises."""
    text: str | None = None if env is None else answer(lambda env: _spec_text(env, lanes), env)
    return text if text is not None and len(text.encode()) <= _MOST_BYTES else None


def _spec_text(env: Any, lanes: int) -> str | None:
    *above, base = layers(env)
    if is_named(base, {"SyncVectorEnv", "AsyncVectorEnv", "DummyVecEnv", "SubprocVecEnv"}):
        made = SubEnvs(base).ask(_describe_env, range(lanes))
        shared = _describe_wrappers(above, is_vector=True)
    else:
        made, shared = [_describe_env(env)], []
    if None in made:
        return None
    texts = [codec.dumps(one, dtypes=True) for one in made]
    distinct = dict(zip(texts, made, strict=True))
    spec: dict[str, Any] = {"envs": [_without_secrets(one, shared) for one in distinct.values()]}
    if len(distinct) > 1:
        places = {text: place for place, text in enumerate(distinct)}
        spec["lanes"] = [places[text] for text in texts]
    return codec.dumps(spec, dtypes=True)


def _describe_env(env: Any) -> dict[str, Any] | None:
    """It reads no wrapper's `spec`, which makes a deep copy of all arguments."""
    *above, base = layers(env)
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium is None or not isinstance(base, gymnasium.Env) or is_named(base, {"VectorEnv"}):
        return None
    spec = own(base, "spec")
    env_id = spec.id if type(getattr(spec, "id", None)) is str else None
    registered = getattr(gymnasium.registry.get(env_id), "kwargs", {})
    given = {name: value for name, value in getattr(spec, "kwargs", {}).items() if name != "render_mode"}
    kwargs, left_out = copy_arguments(given)
    # The caller's registry will supply such a class or function again.
    left_out = [name for name in left_out if name not in registered or registered[name] is not given[name]]
    ale = own(base, "ale")
    return {
        "id": env_id,
        "kwargs": kwargs,
        "left_out": left_out,
        "needs_seed": ale is not None and bool(ale.getFloat("repeat_action_probability")),
        "wrappers": _describe_wrappers(above, is_vector=False),
    }


def _describe_wrappers(above: list[Any], is_vector: bool) -> list[dict[str, Any]]:
    """Innermost first."""
    active = (layer for layer in reversed(above) if not is_named(layer, _PASSIVE) and own_recorder(layer) is None)
    return [_describe_wrapper(layer, is_vector) for layer in active]


def _describe_wrapper(layer: Any, is_vector: bool) -> dict[str, Any]:
    if is_monitor(layer):
        return {"name": type(layer).__name__, "changes": []}
    if is_vector and isinstance(each := own(layer, "wrapper"), sys.modules["gymnasium"].Wrapper):
        layer, is_vector = each, False  # Gymnasium's vector wrapper applies this one to each lane
    changes = ["obs"] * is_named(layer, _OF_OBSERVATIONS) + ["reward"] * changes_rewards(layer)
    if own(layer, "norm_obs") is False:
        changes.remove("obs")
    described: dict[str, Any] = {"name": type(layer).__name__, "changes": changes or ["anything"]}
    if (is_vector and changes) or is_named(layer, _NORMALISERS):
        described["repeats"] = False
    elif not is_vector and type(layer).__module__.startswith("gymnasium.wrappers."):
        saved = own(layer, "_saved_kwargs")
        kwargs, left_out = copy_arguments(saved and {name: value for name, value in saved.items() if name != "env"})
        described |= {} if left_out else {"kwargs": kwargs}
    return described


def _without_secrets(env: dict[str, Any], shared: list[dict[str, Any]]) -> dict[str, Any]:
    kwargs, left_out = Arguments(env["kwargs"], env["left_out"]).without_secrets()
    wrappers = [dict(wrapper) for wrapper in (*env["wrappers"], *shared)]
    for wrapper in wrappers:
        if Arguments(wrapper.get("kwargs", {}), []).without_secrets().left_out:
            del wrapper["kwargs"]
    return env | {"kwargs": kwargs, "left_out": left_out, "wrappers": wrappers}
