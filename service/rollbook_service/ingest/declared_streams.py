"""Whether the rows of a batch belong to streams that their writer has declared."""

from collections.abc import Collection, Sequence

from rollbook._log.replay import REFUSED
from rollbook._protocol.wire import Malformed
from rollbook._store.pages import flushed_rows
from rollbook.v1 import runs_pb2

MOST_IN_A_RECORD = 1000


def lost_declarations(
    streams: Collection[str], record: runs_pb2.WriterRecord, unflushed: Sequence[runs_pb2.WriterRecord]
) -> list[str] | None:
    """Those of `streams` whose declaration the store has lost. None if it cannot tell what was declared.

    `unflushed` sums up the writer's batches beyond `record`, with a loss for any that are missing.

    Raises:
        Malformed: One of them was never declared.
    """
    if len(record.streams) != flushed_rows(record, "streams"):
        return None
    known = (record, *unflushed)
    lacking = sorted(set(streams).difference(*(some.streams for some in known)))
    losses = [*record.losses, *(loss for some in unflushed for loss in some.losses if loss.last > record.flushed)]
    if any(some.has_placeholder for some in known) or any(loss.reason != REFUSED for loss in losses):
        return lacking
    refused = {stream for loss in losses for stream in loss.streams}
    for stream in () if "" in refused else lacking:
        if stream not in refused:
            raise Malformed(f"it has rows of the stream {stream!r}, which is not declared; send its Stream first")
    return lacking
