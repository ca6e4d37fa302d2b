"""The column `spec` of `streams`: how each lane's env was made. docs/tables.md has its form."""

import sys
from types import CodeType, FunctionType
from typing import Any

from rollbook._base import limits
from rollbook._capture.env_arguments import Arguments, copy_arguments
from rollbook._columns import codec
from rollbook._inspection.layers import is_named, layers, own, own_recorder
from rollbook._inspection.rewards import changes_rewards, is_monitor
from rollbook._inspection.workers import answer, ask, has_sub_envs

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
    """None unless each lane is a Gymnasium env, or `make_vec` made the whole. It never raises."""
    text: str | None = None if env is None else answer(lambda env: _spec_text(env, lanes), env)
    return text if text is not None and len(text.encode()) <= _MOST_BYTES else None


def _spec_text(env: Any, lanes: int) -> str | None:
    *above, base = layers(env)
    if has_sub_envs(base):
        made, shared = ask(base, _describe_env, range(lanes)), _describe_wrappers(above, is_vector=True)
    elif is_named(base, {"VectorEnv"}):
        made, shared = [_describe_whole(base)], _describe_wrappers(above, is_vector=True)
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
    ale = own(base, "ale")
    return _describe_call(own(base, "spec"), {"render_mode"}) | {
        "needs_seed": ale is not None and bool(ale.getFloat("repeat_action_probability")),
        "wrappers": _describe_wrappers(above, is_vector=False),
    }


def _describe_whole(base: Any) -> dict[str, Any] | None:
    """A vector env from its id's vector entry point. Its time limit is noted as that of a single env is.

    ale-py's draws nothing.
    """
    given = getattr(spec := own(base, "spec"), "kwargs", {})
    if given.get("vectorization_mode") != "vector_entry_point" or is_named(base, {"AtariVectorEnv"}):
        return None
    described = _describe_call(spec, {"render_mode", "num_envs", "vectorization_mode"})
    limit = described["kwargs"].pop("max_episode_steps", None)
    wrapper = {"name": "TimeLimit", "changes": ["anything"], "kwargs": {"max_episode_steps": limit}}
    return described | {"needs_seed": False, "is_vector": True, "wrappers": [wrapper] if limit else []}


def _describe_call(spec: Any, ignored: set[str]) -> dict[str, Any]:
    env_id = spec.id if type(getattr(spec, "id", None)) is str else None
    registered = getattr(sys.modules["gymnasium"].registry.get(env_id), "kwargs", {})
    given = {name: value for name, value in getattr(spec, "kwargs", {}).items() if name not in ignored}
    kwargs, left_out = copy_arguments(given)
    # The caller's registry will supply such a class or function again.
    left_out = [name for name in left_out if name not in registered or registered[name] is not given[name]]
    return {"id": env_id, "kwargs": kwargs, "left_out": left_out}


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
    if is_vector and not changes:
        described["is_vector"] = True
    elif is_vector or is_named(layer, _NORMALISERS):
        described["repeats"] = False
    elif type(layer).__module__.startswith("gymnasium.wrappers."):
        saved = own(layer, "_saved_kwargs")
        kwargs, left_out = copy_arguments(saved and {name: value for name, value in saved.items() if name != "env"})
        described |= {} if left_out else {"kwargs": kwargs}
    if changes and described.keys() == {"name", "changes"} and _may_do_more(layer):
        changes.append("anything")
    return described


def _may_do_more(layer: Any) -> bool:
    """Whether a wrapper of observations or rewards has its own `step` or `reset`, or names the env's generator.

    A replay without it would then be another episode, which the rewards and the flags alone may not show.
    """
    kinds = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith("gymnasium.")]
    methods = {(name, value) for kind in kinds for name, value in vars(kind).items() if type(value) is FunctionType}
    functions = [*(method for _, method in methods), own(layer, "func"), own(layer, "f")]
    return any(name in ("step", "reset") for name, _ in methods) or any(
        _names_generator(function.__code__) for function in functions if hasattr(function, "__code__")
    )


def _names_generator(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if type(constant) is CodeType)
    return any(name.endswith("np_random") for name in code.co_names) or any(map(_names_generator, inner))


def _without_secrets(env: dict[str, Any], shared: list[dict[str, Any]]) -> dict[str, Any]:
    kwargs, left_out = Arguments(env["kwargs"], env["left_out"]).without_secrets()
    wrappers = [dict(wrapper) for wrapper in (*env["wrappers"], *shared)]
    for wrapper in wrappers:
        if Arguments(wrapper.get("kwargs", {}), []).without_secrets().left_out:
            del wrapper["kwargs"]
    return env | {"kwargs": kwargs, "left_out": left_out, "wrappers": wrappers}
