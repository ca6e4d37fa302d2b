"""Looks through an env's wrappers, without stepping or changing them."""

import sys
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

RECORDER_ATTRIBUTE = "rollbook_recorder"  # where an adapter keeps its recorder
_INNER_ATTRIBUTES = ("_rollbook_env", "env", "venv", "aec_env", "par_env", "gym_env")
_SUB_ENV_ATTRIBUTES = ("envs", "vec_envs")


def own(layer: Any, name: str, default: Any = None) -> Any:
    """An attribute that this very layer holds: none that it passes on from beneath, and no property.

    It avoids `vars`. Once an object's `__dict__` has been read, CPython 3.11 and later are slower at each of its
    attributes, and so at each step of that env.
    """
    if isinstance(getattr(type(layer), name, None), property):
        return default
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return default


def layers(env: Any) -> Iterator[Any]:
    """`env`, and each env beneath it."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        held = [own(env, name) for name in _INNER_ATTRIBUTES]
        if is_torchrl(env):  # a `torch.nn.Module` keeps other modules apart from its attributes
            held += [own(env, "_modules", {}).get("base_env"), own(env, "_env")]
        elif isinstance(env, getattr(sys.modules.get("dm_env"), "Environment", ())):  # dm_control's and Acme's names
            held += [own(env, "_env"), own(env, "_environment")]
        env = next((inner for inner in held if hasattr(type(inner), "step")), None)


def innermost(env: Any) -> Any:
    """The last of its `layers`, or None if `env` is None."""
    return [None, *layers(env)][-1]


def is_named(layer: Any, names: Set[str]) -> bool:
    """Whether it is of a class with one of these names. Its library need not be imported to tell."""
    return any(kind.__name__ in names for kind in type(layer).__mro__)


def is_torchrl(layer: Any) -> bool:
    return isinstance(layer, getattr(sys.modules.get("torchrl.envs"), "EnvBase", ()))


def is_tianshou(layer: Any) -> bool:
    return isinstance(layer, getattr(sys.modules.get("tianshou.env"), "BaseVectorEnv", ()))


def classes_by_name(root: type) -> dict[str, list[type]]:
    """`root` and all its subclasses that this process has."""
    classes, waiting = dict[str, list[type]](), [root]
    while waiting:
        kind = waiting.pop()
        classes.setdefault(kind.__name__, []).append(kind)
        waiting += type.__subclasses__(kind)
    return classes


def stand_in(name: str, ancestors: Iterable[str], **attributes: Any) -> Any:
    """An object that has the class names and some attributes of a layer in another process."""
    return type(name, tuple(type(each, (), {}) for each in set(ancestors)), attributes)()


def own_recorder(layer: Any) -> Any:
    """The recorder that this very layer has, or None. Wrappers that pass attributes on would answer for another."""
    return own(layer, RECORDER_ATTRIBUTE)


def sub_envs(env: Any) -> Sequence[Any]:
    """The envs within a vector env, if it steps them in this process."""
    base = innermost(env)
    if is_tianshou(base):
        return [own(worker, "env") for worker in own(base, "workers", ()) if is_named(worker, {"DummyEnvWorker"})]
    held = (own(base, name) for name in (("_envs",) if is_torchrl(base) else _SUB_ENV_ATTRIBUTES))
    return next((envs for envs in held if isinstance(envs, (list, tuple))), ())


def stacks(env: Any) -> list[list[Any]]:
    """For each innermost env in this process, the layers from `env` down to it."""
    above = list(layers(env))
    inner = [sub_env for sub_env in sub_envs(env) if hasattr(type(sub_env), "step") and sub_env is not env]
    return [above + stack for sub_env in inner for stack in stacks(sub_env)] or [above]
