"""A Minari dataset in HDF5, written by Minari's own storage, with an episode for each life."""

import json
import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from rollbook import RollbookError
from rollbook._base.extras import require_extra
from rollbook._columns import codec
from rollbook._columns.strict_json import jsonable
from rollbook._reading.replay.spec import MAKE
from rollbook_service.cli.export.env_spec import env_spec_json
from rollbook_service.cli.export.job import Job, Plan, drafts
from rollbook_service.cli.export.selection import Advance
from rollbook_service.cli.export.spaces import Printed, parse_space, space_of
from rollbook_service.cli.export.trajectories import Trajectory, mismatch, trajectories
from rollbook_service.cli.output import print_line, printable

_EPISODES_AT_ONCE = 1024
_DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


def plan(job: Job) -> Plan:
    require_extra("--format minari", "minari", "minari", "h5py", "PIL")
    paths = [job.out / "data" / name for name in ("main_data.hdf5", "metadata.json")]

    def write(advance: Advance) -> str:
        with drafts(paths) as (draft, _):
            return job.selection.counted(_write(job, trajectories(job.selection, advance, "Minari"), draft.parent))

    return Plan(paths, write)


def _write(job: Job, lives: Iterator[Trajectory], folder: Path) -> int:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    first = next(lives)
    declared = _Declared(job.selection.streams, first)
    obs_space, action_space = map(space_of, _storable(first), declared.spaces)
    storage = MinariStorage.new(folder, obs_space, action_space, data_format="hdf5", jpeg_encoding=False)
    described: list[dict[str, Any]] = []

    def buffer(life: Trajectory) -> EpisodeBuffer:
        declared.check(life)
        described.append(_described(life) | {"transformed_reward": job.selection.is_transformed(life.rollout.stream)})
        observations, actions = _storable(life)
        columns: dict[str, Any] = {name: getattr(life, name) for name in ("rewards", "terminations", "truncations")}
        infos = _info_arrays(_with_extras(life))
        return EpisodeBuffer(seed=life.rollout.seed, observations=observations, actions=actions, infos=infos, **columns)

    buffers, count = map(buffer, chain([first], lives)), 0
    while True:
        storage.update_episodes(islice(buffers, _EPISODES_AT_ONCE))
        if not described:
            break
        storage.update_episode_metadata(described, range(count, count + len(described)))
        count += len(described)
        described.clear()
    runs = [
        {"project": run.project, "id": run.id, "name": run.name, "config": jsonable(run.config)}
        for run in job.selection.runs
    ]
    try:
        recoverable = {"env_spec": env_spec_json(declared.specs)}
    except RollbookError as error:
        recoverable = {}
        print_line(
            f"Minari's recover_environment will not work on this dataset: {str(error).removesuffix(f'; {MAKE}')}."
        )
    origin = {"runs": runs, "env_ids": sorted(declared.env_ids)}
    storage.update_metadata(
        {"dataset_id": _dataset_id(job.out), "minari_version": minari.__version__, "rollbook": origin}
    )
    _add_metadata(folder, recoverable)
    return count


def _add_metadata(folder: Path, entries: dict[str, str]) -> None:
    """Minari's own `update_metadata` refuses a spec, which is known only once all episodes are written."""
    path = folder / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


class _Declared:
    """The spaces that the first life's stream declares, which all others must declare too."""

    def __init__(self, streams: dict[str, dict[str, Any]], first: Trajectory) -> None:
        self._streams = streams
        self._first = str(first)
        self._checked: set[tuple[str, str]] = set()
        self.spaces = self._of(first)
        self.env_ids: set[str] = set()
        self.specs: set[str | None] = set()

    def check(self, life: Trajectory) -> None:
        if (owner := (life.rollout.stream, life.agent)) not in self._checked:
            if self._of(life) != self.spaces:
                raise mismatch(f"{self._first} was declared with one", f"{life} with another")
            self._checked.add(owner)
            self.specs.add(self._streams.get(owner[0], {}).get("spec"))
            if env_id := self._streams.get(owner[0], {}).get("env_id"):
                self.env_ids.add(env_id)

    def _of(self, life: Trajectory) -> list[Printed]:
        stream, agent = self._streams.get(life.rollout.stream, {}), codec.id_value(life.agent)
        return [parse_space(stream.get(name), agent) for name in ("observation_space", "action_space")]


def _dataset_id(out: Path) -> str:
    """Under Minari's own folder, the id by which `load_dataset` finds it. Any id must end in a version."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets").resolve()
    out = out.resolve()
    name = out.relative_to(root).as_posix() if out.is_relative_to(root) else out.name
    return name if _DATASET_ID.fullmatch(name) else re.sub(r"[^-\w]+", "-", out.name or "rollbook") + "-v0"


def _described(life: Trajectory) -> dict[str, Any]:
    texts = {"run": life.run.id, "stream": life.rollout.stream, "agent": life.agent}
    numbers = {"episode": life.rollout.episode, "life": life.life}
    with np.errstate(all="ignore"):
        rewards = {
            f"rewards_{name}": float(getattr(life.rewards, name)()) for name in ("sum", "mean", "std", "min", "max")
        }
    return {name: printable(text) for name, text in texts.items()} | numbers | rewards


def _storable(life: Trajectory) -> tuple[Any, Any]:
    """Its observations and actions, if Minari has spaces for them."""

    def check(arrays: Any, name: str) -> None:
        if isinstance(arrays, dict) and all(map(_is_name, arrays)):
            for key, part in arrays.items():
                check(part, f"{name}[{key!r}]")
        elif isinstance(arrays, tuple):
            for index, part in enumerate(arrays):
                check(part, f"{name}[{index}]")
        elif isinstance(arrays, dict):
            raise RollbookError(f"Minari takes keys that are text without '/', unlike {name} of {life}; try parquet")
        elif arrays.dtype == object and not all(map(_is_text, arrays)):
            raise RollbookError(f"Minari takes text and arrays of one shape, unlike {name} of {life}; try parquet")

    check(life.observations, "obs")
    check(life.actions, "action")
    return life.observations, life.actions


def _with_extras(life: Trajectory) -> list[dict[Any, Any]]:
    """Its infos. What was attached to a step lies under `extras`, beside the observation that the step acted on."""
    infos, key = life.infos(), "extras"
    if life.extras:
        while any(key in info for info in infos):
            key = f"~{key}"
        steps = zip(life.rollout.values("action"), life.rollout.values("extras"), strict=True)
        for info, extras in zip(infos[:-1], (extras for action, extras in steps if action is not None), strict=False):
            info[key] = extras
    return infos


def _info_arrays(infos: list[dict[Any, Any]]) -> dict[str, Any]:
    """An array for each key. As in Gymnasium's vector envs, one that is not always there has a mask `_<key>`.

    Values that fit no one array become JSON text, and a key that HDF5 cannot name starts with `~`.
    """
    arrays: dict[str, Any] = {}
    keys = dict.fromkeys(key for info in infos for key in info)
    taken = set(filter(_is_name, keys))

    def free(name: str) -> str:
        while name in taken:
            name = f"~{name}"
        taken.add(name)
        return name

    for key in keys:
        name = key if _is_name(key) else free("~" + printable(str(key)).replace("/", "%2F"))
        values = [info.get(key) for info in infos]
        is_present = np.array([value is not None for value in values])
        if is_present.any():
            arrays[name] = _info_array(values, is_present)
            if not is_present.all():
                arrays[free(f"_{name}")] = is_present
    return arrays


def _info_array(values: list[Any], is_present: Any) -> Any:
    present = [value for value in values if value is not None]
    if all(isinstance(value, dict) for value in present):
        return _info_arrays([value or {} for value in values])
    if all(map(_is_text, present)):
        return [value or "" for value in values]
    if (numbers := _exact_numbers(present)) is not None:
        array = np.zeros((len(values), *numbers.shape[1:]), numbers.dtype)
        array[is_present] = numbers
        return array
    return [json.dumps(jsonable(value)) for value in values]


def _exact_numbers(values: list[Any]) -> Any:
    """One array that holds all of `values` exactly, or None."""
    try:
        array = np.array(values)
    except (ValueError, OverflowError):
        return None
    if array.dtype.kind not in "biuf" or not array.size:
        return None
    may_be_rounded = array.dtype.kind == "f" and (np.abs(array.astype(float)) >= 2.0**53).any()
    return None if may_be_rounded and any(np.asarray(value).dtype.kind in "iu" for value in values) else array


def _is_text(value: Any) -> bool:
    """HDF5 holds neither a NUL nor a lone surrogate."""
    return isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value)


def _is_name(key: Any) -> bool:
    return _is_text(key) and "/" not in key and key not in ("", ".")
