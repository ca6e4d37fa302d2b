"""One pass: fills a buffer with chunks from all over the store, draws batches until it is empty, and repeats."""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from rollbook._columns.column import Array, Column, bounds, ranges
from rollbook._columns.combine import concat
from rollbook._minibatches.loading import load
from rollbook._minibatches.plan import Chunk, Plan
from rollbook._minibatches.samples import Samples
from rollbook._reading.source import Source
from rollbook._reading.transitions import stacked
from rollbook._store.prefetch import Prefetch

Batch = dict[str, Any]
_KEYS = ("obs", "action", "reward", "next_obs", "next_obs_valid", "terminated", "truncated", "discount")


@dataclass
class _Waiting:
    samples: Samples
    drawn: int = 0

    @property
    def left(self) -> int:
        return len(self.samples) - self.drawn

    def draw(self, count: int) -> tuple[Samples, int, int]:
        self.drawn += count
        return self.samples, self.drawn - count, self.drawn


def one_pass(source: Source, plan: Plan, chunks: Sequence[Chunk], seeds: list[int], readers: int) -> Iterator[Batch]:
    """`readers` threads read the chunks. The order of the samples depends on `seeds` alone."""
    budget, random = plan.budget, np.random.default_rng(seeds) if plan.options.shuffle else None
    buffer, jobs = _Buffer(plan, random), list[tuple[Chunk, int]]()
    with contextlib.closing(Prefetch(lambda job: load(source, job[0], plan, job[1]), jobs, readers)) as loaded:
        for filling in ([chunk] for chunk in chunks) if random is None else _fillings(chunks, plan, random):
            jobs += [(chunk, 0 if random is None else int(random.integers(2**63))) for chunk in filling]
            for at in range(len(jobs) - len(filling), len(jobs)):
                if buffer.nbytes > budget.buffer_rows * budget.row_bytes:
                    yield from buffer.drain()  # values that vary in size have been larger than expected
                buffer.add(loaded.result(at))
            yield from buffer.drain()
    yield from buffer.drain(is_last=True)


def _fillings(chunks: Sequence[Chunk], plan: Plan, random: np.random.Generator) -> list[list[Chunk]]:
    """Groups that fit in the buffer. Neighbours go to different ones, so that each has its part of every stretch."""
    rows = list(map(_rows, chunks))
    count = 1
    if sum(rows) > plan.budget.buffer_rows:  # the groups come out even to within a chunk
        count = min(len(chunks), -(-sum(rows) // max(1, plan.budget.buffer_rows - max(rows))))
    fillings: list[list[Chunk]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for at in np.lexsort((random.random(len(chunks)), np.arange(len(chunks)) // count)).tolist():
        held, lightest = loads[0]
        heapq.heapreplace(loads, (held + rows[at], lightest))
        fillings[lightest].append(chunks[at])
    return [fillings[number] for number in random.permutation(count)]


def _rows(chunk: Chunk) -> int:
    """Those that it takes in the buffer, where each life has one more observation than transitions."""
    return -(-(chunk.rows + len(chunk.lives)) * chunk.size // chunk.samples)


class _Buffer:
    """With `random`, each batch draws on all the chunks that it holds. Otherwise their samples keep their order."""

    def __init__(self, plan: Plan, random: np.random.Generator | None) -> None:
        self.nbytes = 0
        self._plan = plan
        self._random = random
        self._waiting: list[_Waiting] = []
        self._order = np.arange(0)

    def add(self, samples: Samples | None) -> None:
        if samples is not None and len(samples):
            self._waiting.append(_Waiting(samples))
            self.nbytes += samples.nbytes

    def drain(self, *, is_last: bool = False) -> Iterator[Batch]:
        """Whole batches. What is left stays for the next, unless there is none."""
        size = self._plan.options.batch_size
        left = sum(one.left for one in self._waiting)
        while count := min(self._plan.budget.block_samples, left if is_last else left - left % size):
            left -= count
            yield from _batches(self._block(count), count, size)
        rest = [one.samples.only(np.arange(one.drawn, len(one.samples))) for one in self._waiting if one.left]
        self._waiting = list(map(_Waiting, rest))
        self.nbytes = sum(samples.nbytes for samples in rest)

    def _block(self, count: int) -> Batch:
        """The next `count` samples. Drawing many batches at once spares each the work for every chunk."""
        sizes = np.array([one.left for one in self._waiting])
        if self._random is None:
            shares, order = np.diff(bounds(sizes).clip(max=count)), np.arange(count)
        else:
            if len(self._order) != count:  # each chunk is shuffled already, so one order will do to interleave them
                self._order = self._random.permutation(count)
            shares = self._random.multivariate_hypergeometric(sizes, count)
            order = np.roll(self._order, self._random.integers(count))
        drawn = [one.draw(share) for one, share in zip(self._waiting, shares.tolist(), strict=True) if share]
        mask = None
        if (length := self._plan.options.length) is not None:
            edges = (own.edges[start : stop + 1] for own, start, stop in drawn if own.edges is not None)
            lengths = np.concatenate(list(map(np.diff, edges)))
            mask = np.arange(length) < lengths[order, None]
            order = ranges(bounds(lengths)[order], lengths[order])
        block: Batch = dict.fromkeys(_KEYS)
        for key in drawn[0][0].columns:
            block[key] = _padded(stacked(_joined([own.column(key, *span) for own, *span in drawn]).take(order)), mask)
        return block if mask is None else block | {"mask": mask}


def _joined(columns: list[Column]) -> Column:
    joined = concat(columns[0].layout, columns)
    columns.clear()  # so that no more than two copies exist at once
    return joined


def _batches(block: Batch, count: int, size: int) -> Iterator[Batch]:
    parts = [_cut(values, count, size) for values in block.values()]
    return (dict(zip(block, values, strict=True)) for values in zip(*parts, strict=True))


def _cut(values: Any, count: int, size: int) -> list[Any]:
    """Each batch's part of `count` values."""
    if not isinstance(values, np.ndarray):
        return [_mapped(itemgetter(slice(start, start + size)), values) for start in range(0, count, size)]
    whole = count - count % size
    return [*values[:whole].reshape(whole // size, size, *values.shape[1:]), *[values[whole:]] * (whole < count)]


def _padded(values: Any, mask: Array | None) -> Any:
    def spread(array: Array) -> Array:
        assert mask is not None
        full = (np.empty if array.dtype == object else np.zeros)((*mask.shape, *array.shape[1:]), array.dtype)
        full[mask] = array
        return full

    return values if mask is None else _mapped(spread, values)


def _mapped(function: Callable[[Array], Array], values: Any) -> Any:
    """The same dicts and tuples, with `function` of each array in them."""
    if isinstance(values, dict):
        return {key: _mapped(function, value) for key, value in values.items()}
    if isinstance(values, tuple):
        return getattr(values, "_make", tuple)(_mapped(function, value) for value in values)
    return None if values is None else function(values)
