"""One pass: fills a buffer with chunks from all over the store, draws batches until it is empty, and repeats."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from rollbook._columns.column import Array, bounds, ranges
from rollbook._columns.combine import concat
from rollbook._minibatches.plan import Chunk, Plan
from rollbook._minibatches.samples import POINTERS, Samples, load
from rollbook._reading.source import Source
from rollbook._reading.transitions import stacked

Batch = dict[str, Any]
_KEYS = ("obs", "action", "reward", "next_obs", "next_obs_valid", "terminated", "truncated", "discount")


@dataclass
class _Waiting:
    samples: Samples
    order: Array  # of those that have not been drawn

    def draw(self, count: int) -> Array:
        drawn, self.order = self.order[:count], self.order[count:]
        return drawn


def one_pass(source: Source, plan: Plan, chunks: Sequence[Chunk], random: np.random.Generator) -> Iterator[Batch]:
    buffer, budget = _Buffer(plan, random if plan.options.shuffle else None), plan.budget
    for filling in _fillings(chunks, plan, random) if plan.options.shuffle else ([chunk] for chunk in chunks):
        for chunk in filling:
            if buffer.nbytes + _rows(chunk) * budget.row_bytes > 1.1 * budget.buffer_rows * budget.row_bytes:
                yield from buffer.drain()  # values that vary in size have been larger than expected
            buffer.add(load(source, chunk, plan))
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
    """With `random`, every order of the samples that it holds is equally likely. Otherwise they keep theirs."""

    def __init__(self, plan: Plan, random: np.random.Generator | None) -> None:
        self.nbytes = 0
        self._plan = plan
        self._random = random
        self._waiting: list[_Waiting] = []

    def add(self, samples: Samples | None) -> None:
        if samples is not None and len(samples):
            order = np.arange(len(samples)) if self._random is None else self._random.permutation(len(samples))
            self._waiting.append(_Waiting(samples, order.astype(np.int32)))
            self.nbytes += samples.nbytes

    def drain(self, *, is_last: bool = False) -> Iterator[Batch]:
        """Whole batches. What is left stays for the next, unless there is none."""
        size = self._plan.options.batch_size
        left = sum(len(one.order) for one in self._waiting)
        while count := min(self._plan.budget.block_samples, left if is_last else left - left % size):
            left -= count
            yield from _batches(self._block(count), count, size)
        rest = [one.samples.only(one.order) for one in self._waiting if len(one.order)]
        self._waiting = [_Waiting(samples, np.arange(len(samples))) for samples in rest]
        self.nbytes = sum(samples.nbytes for samples in rest)

    def _block(self, count: int) -> Batch:
        """The next `count` samples. Drawing many batches at once spares each the work for every chunk."""
        sizes = np.array([len(one.order) for one in self._waiting])
        if self._random is None:
            shares, order = np.diff(bounds(sizes).clip(max=count)), np.arange(count)
        else:
            shares, order = self._random.multivariate_hypergeometric(sizes, count), self._random.permutation(count)
        giving = [(one, share) for one, share in zip(self._waiting, shares.tolist(), strict=True) if share]
        drawn = [(one.samples, *one.samples.records_of(one.draw(share))) for one, share in giving]
        mask = None
        if (length := self._plan.options.length) is not None:
            lengths = np.concatenate([own for _, _, own in drawn if own is not None])
            mask = np.arange(length) < lengths[order, None]
            order = ranges(bounds(lengths)[order], lengths[order])
        records = _joined([own for _, own, _ in drawn]).take(order)
        block: Batch = dict.fromkeys(_KEYS)
        block |= {key: records[key].copy() for key in ("reward", "terminated", "truncated", "discount")}
        block["next_obs_valid"] = records["next_obs"] >= 0
        block = _padded(block, mask)
        for key, name in POINTERS.items():
            if (layout := self._plan.types.layouts.get(name)) is not None:
                column = concat(layout, [samples.column(key, own) for samples, own, _ in drawn]).take(order)
                block[key] = _padded(stacked(column), mask)
        return block if mask is None else block | {"mask": mask}


def _joined(records: Sequence[Array]) -> Array:
    """NumPy would copy them field by field."""
    return np.concatenate([own.view(np.uint8) for own in records]).view(records[0].dtype)


def _batches(block: Batch, count: int, size: int) -> Iterator[Batch]:
    if count <= size:
        yield block
        return
    # Copies, so that a batch that is kept does not keep its whole block.
    for start in range(0, count, size):
        cut = itemgetter(slice(start, start + size))
        yield {
            key: cut(value).copy() if type(value) is np.ndarray else _mapped(np.array, _mapped(cut, value))
            for key, value in block.items()
        }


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
