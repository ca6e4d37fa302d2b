"""The arguments of `Book.transitions`, checked."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from rollbook._base.arguments import check_count, check_flag, parse_size


@dataclass(frozen=True)
class Options:
    batch_size: int
    n_step: int
    gamma: float
    length: int | None
    shuffle: bool
    seed: int
    shard: tuple[int, int]
    memory: int

    @property
    def span(self) -> int:
        """The most transitions in a sample, which is one entry of a batch: a transition, or a sequence."""
        return self.length or 1


def check_options(
    batch_size: Any, n_step: Any, gamma: Any, length: Any, shuffle: Any, seed: Any, shard: Any, memory: Any
) -> Options:
    if isinstance(gamma, bool) or not isinstance(gamma, Real):
        raise TypeError(f"gamma must be a number, not {gamma!r}")
    if not 0 <= float(gamma) <= 1:
        raise ValueError(f"gamma must be from 0 to 1, not {gamma!r}")
    return Options(
        batch_size=check_count(batch_size, "batch_size", 1),
        n_step=check_count(n_step, "n_step", 1),
        gamma=float(gamma),
        length=None if length is None else check_count(length, "length", 1),
        shuffle=check_flag(shuffle, "shuffle"),
        seed=check_count(seed, "seed"),
        shard=(0, 1) if shard is None else _check_shard(shard),
        memory=parse_size(memory) if isinstance(memory, str) else check_count(memory, "memory", 1),
    )


def _check_shard(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise TypeError(f"shard must be a pair (i, n), for the ith of n shares, not {shard!r}")
    index, count = check_count(shard[0], "a shard's index"), check_count(shard[1], "the number of shards", 1)
    if index >= count:
        raise ValueError(f"shards are numbered from 0, so there is no shard {index} of {count}")
    return index, count
