"""What `Book.transitions` returns."""

import sys
from collections.abc import Iterator
from typing import Any

from rollbook._minibatches.buffer import one_pass
from rollbook._minibatches.plan import READERS, Chunk, Plan, share_of
from rollbook._reading.forked import usable_after_fork
from rollbook._reading.source import Source


class Transitions:
    """Each loop over it is one pass, in a new order. It can be pickled, with the token of its server."""

    def __init__(self, source: Source, plan: Plan) -> None:
        self._source = source
        self._plan = plan
        self._passes = 0

    def __repr__(self) -> str:
        samples, options = sum(chunk.size for chunk in self._plan.chunks), self._plan.options
        what = "transitions" if options.length is None else f"sequences of {options.length:,}"
        return f"<rollbook.Transitions: {samples:,} {what}, in batches of {options.batch_size:,}>"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        options, chunks, readers = self._plan.options, self._plan.chunks, READERS
        seeds = [options.seed, self._passes, *options.shard]
        self._passes += 1
        if (data := _torch_data()) is not None and (worker := data.get_worker_info()) is not None:
            chunks, readers = share_of(chunks, worker.id, worker.num_workers, mixes=options.shuffle), 1
            seeds.append(worker.seed)  # a worker has a copy of this object, whose count of passes is lost with it
        return self._pass(chunks, seeds, readers)

    def _pass(self, chunks: list[Chunk], seeds: list[int], readers: int) -> Iterator[dict[str, Any]]:
        with usable_after_fork(self._source) as source:
            yield from one_pass(source, self._plan, chunks, seeds, readers if source is self._source else 1)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this. So the class becomes an `IterableDataset` whenever the user imports torch."""
        if (data := _torch_data()) is not None:
            data.IterableDataset.register(Transitions)
        return type(self)


def _torch_data() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data if hasattr(data, "IterableDataset") else None
