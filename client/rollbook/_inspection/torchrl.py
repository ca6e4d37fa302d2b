"""What the transforms of a TorchRL env, and the wrappers beneath them, do to its rewards."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook._inspection.layers import classes_by_name, is_named, is_torchrl, layers, stand_in
from rollbook._inspection.rewards import RewardPath, changes_rewards, is_envpool, reward_path

REWARD_SUM = "episode_reward"  # where `RewardSum` writes
RECORDED = "Recorded("  # how a recorded env begins to print itself

# TorchRL's transforms that name the reward, and leave its value as it is.
_HARMLESS = {"RewardSum", "TargetReturn", "DoubleToFloat", "DTypeCastTransform", "DeviceCastTransform"}
_RUN_USER_CODE = {"_CallableTransform", "ModuleTransform"}
_STEP_AGAIN = {"FrameSkipTransform", "MultiAction"}  # a `RewardSum` beneath them may miss some of those steps
_PRINTED_TRANSFORM = re.compile(r"^\s*(?:transform=)?(\w+)\((.*)$", re.MULTILINE)
_PRINTED_ID = re.compile(r"\(env=([\w/.:-]+)(?:, task=(\w+))?, batch_size|<\w+<([^<>\s]+)>>")


@dataclass(frozen=True)
class _Layer:
    name: str
    may_change: bool = False  # the reward
    adds_up: bool = False  # it is a `RewardSum` of the reward
    spoils_sum: bool = False  # of a `RewardSum` beneath


@dataclass(frozen=True)
class Findings:
    env_id: str | None
    wrappers: tuple[str, ...]  # innermost first
    path: RewardPath
    has_raw_sum: bool  # the rewards may be changed, and `REWARD_SUM` adds up the unchanged ones
    is_recorded_in_workers: bool


def transforms(env: Any) -> list[Any]:
    """Those in this process, innermost first. It is quick enough for each step."""
    found: list[Any] = []
    while "base_env" in (modules := env._modules) and "_transform" in modules:
        found[:0] = _flattened(modules["_transform"])
        env = modules["base_env"]
    return found


def inspect(env: Any) -> Findings:
    """It starts no workers. A batched env keeps the printed form of its workers' envs, and that is read instead."""
    base = [layer for layer in layers(env) if is_torchrl(layer)][-1]
    above = list(map(_of_transform, transforms(env)))
    if is_named(base, {"BatchedEnvBase"}):
        metadata = base.meta_data if isinstance(base.meta_data, list) else [base.meta_data]
        texts = list(dict.fromkeys(each.env_str for each in metadata))
        lanes = [_of_text(text) + above for text in texts]
    else:
        texts = [str(base)] if type(base).__module__.startswith("torchrl.") else []
        lanes = [_of_foreign(list(layers(base))[1:]) + above]
    ids = {"/".join(filter(None, found.groups())) for text in texts if (found := _PRINTED_ID.search(text))}
    changer = next((layer.name for lane in lanes for layer in lane if layer.may_change), None)
    doubt = (
        f"{changer} may change the rewards, so this stream has a transformed reward and no score. Put a RewardSum "
        "beneath it and none above it before you wrap the env, or name the key of the unchanged reward with raw_reward="
    )
    return Findings(
        " + ".join(sorted(ids)) or None,
        tuple(layer.name for layer in lanes[0]),
        RewardPath(doubt=doubt if changer else None),
        has_raw_sum=bool(changer) and all(map(_has_raw_sum, lanes)),
        is_recorded_in_workers=is_named(base, {"BatchedEnvBase"})
        and any(RECORDED in text or "<Recorded" in text for text in texts),
    )


def _has_raw_sum(lane: Sequence[_Layer]) -> bool:
    is_changed = is_raw = False
    for layer in lane:
        is_changed |= layer.may_change
        is_raw = not (is_changed or is_raw) if layer.adds_up else is_raw and not layer.spoils_sum
    return is_raw


def _flattened(transform: Any) -> Iterator[Any]:
    for part in transform._modules.get("transforms", ()):
        yield from _flattened(part)
    if type(transform).__name__ != "Compose":  # a subclass may do more than its parts
        yield transform


def _of_transform(transform: Any) -> _Layer:
    if is_named(transform, {"RewardSum"}):
        read, written = transform.in_keys, transform.out_keys
        adds_up = ("reward", REWARD_SUM) in zip(read, written, strict=False)
        return _Layer(type(transform).__name__, _is_opaque(type(transform)), adds_up, REWARD_SUM in written)
    return _of_kind(type(transform), transform.out_keys)


def _of_kind(kind: type, written: Sequence[Any]) -> _Layer:
    names = {ancestor.__name__ for ancestor in kind.__mro__}
    if names & _HARMLESS:
        return _Layer(kind.__name__, _is_opaque(kind))
    may_change = "reward" in written or _is_opaque(kind) or (not written and "reward" in kind.__name__.lower())
    return _Layer(kind.__name__, may_change, spoils_sum=REWARD_SUM in written or bool(names & _STEP_AGAIN))


def _is_opaque(kind: type) -> bool:
    """Whether it hands the whole result of a step to the user's code, so that its keys say nothing for certain."""
    owners = (getattr(kind, method).__module__ for method in ("_step", "_call"))
    return kind.__name__ in _RUN_USER_CODE or not all(owner.startswith("torchrl.") for owner in owners)


def _of_foreign(stack: Sequence[Any]) -> list[_Layer]:
    """For the layers of another library's env, outermost first. Their monitors' infos do not reach a TensorDict."""
    if not stack:
        return []
    base, path = stack[-1], reward_path(stack)
    clips = path.is_clipped or path.may_be_clipped or (is_envpool(base) and base.config.get("reward_clip"))
    found = [_Layer(type(base).__name__, may_change=True)] if clips or path.doubt else []
    return found + [_Layer(type(layer).__name__, changes_rewards(layer)) for layer in reversed(stack[:-1])]


def _of_text(text: str) -> list[_Layer]:
    """For a printed env. Most transforms print only the keys that they read, so they are taken to write those."""
    envs = sys.modules["torchrl.envs"]
    wrappers = classes_by_name(sys.modules["gymnasium"].Wrapper) if "gymnasium" in sys.modules else {}
    found = []
    for name in reversed(re.findall(r"<(\w+)(?=<\w+[< ])", text)):
        ancestors = (ancestor.__name__ for kind in wrappers.get(name, ()) for ancestor in kind.__mro__)
        found.append(_Layer(name, changes_rewards(stand_in(name, ancestors))))
    if text == "TransformedEnv()":  # what TorchRL keeps of one that failed to print itself
        return [_Layer("TransformedEnv", may_change=True)]
    kinds = classes_by_name(envs.Transform)
    for name, rest in _PRINTED_TRANSFORM.findall(text.partition("transform=")[2]):
        keys = re.findall(r"'(\w+)'", rest)
        if name == "RewardSum":
            found.append(_Layer(name, adds_up=keys == ["reward"], spoils_sum=True))
        elif name not in kinds:
            found.append(_Layer(name, may_change=True))
        elif name != "Compose":
            found.append(_of_kind(kinds[name][0], () if name in ("SelectTransform", "ExcludeTransform") else keys))
    return found
