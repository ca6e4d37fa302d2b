"""Reads a journal's segments into a writer's record: the one meaning of a journal, for a flush and for a reader."""

from collections.abc import Iterator

from rollbook._log.frames import Frame, FrameKind, SegmentReader
from rollbook.v1 import runs_pb2, service_pb2

REFUSED = "batches refused"
DAMAGED = "batches damaged"
MISSING = "batches missing"


def replay(segment: SegmentReader, record: runs_pb2.WriterRecord, *, rows: bool = True) -> Iterator[service_pb2.Batch]:
    """The segment's batches beyond `record.flushed`. `record` advances past each, with its status and any loss.

    Without `rows`, only the last batch is read, and the one that it names for config updates. Those are all that the
    record needs but for its streams.
    """
    frames = [frame for frame in segment.frames() if frame.kind != FrameKind.HELLO]
    last = max((frame.offset for frame in frames if frame.kind == FrameKind.BATCH), default=0)
    skipped: dict[int, Frame] = {}
    for frame in frames:
        if frame.number <= record.flushed:
            continue
        if not rows and frame.kind == FrameKind.BATCH and frame.offset != last:
            skipped[frame.number] = frame
            _advance(record, frame, segment)
        elif (payload := segment.payload(frame)) is not None:
            _advance(record, frame, segment)
            if frame.kind == FrameKind.REFUSAL:
                add_loss(record, frame.number, frame.number, REFUSED, payload.decode(errors="replace"))
            elif frame.kind == FrameKind.LOSS:
                record.losses.add().ParseFromString(payload)
            else:
                batch = service_pb2.RecordRequest.FromString(payload).batch
                if batch.HasField("status"):
                    set_status(record, batch.status)
                if (named := skipped.get(batch.status.config_batch)) is not None:
                    _note_config(record, service_pb2.RecordRequest.FromString(segment.payload(named) or b"").batch)
                _note_config(record, batch)
                if rows:
                    note_streams(record, batch)
                yield batch
    tail = [str(damage) for damage in segment.damage if not frames or damage.offset >= frames[-1].offset]
    if tail and not any(tail[0] in loss.detail for loss in record.losses):
        # Whether the damage held an acknowledged batch is unknown. If its number comes again, the loss is withdrawn.
        add_loss(record, record.flushed + 1, record.flushed + 1, DAMAGED, tail[0])


def set_status(record: runs_pb2.WriterRecord, status: runs_pb2.WriterStatus) -> None:
    record.status.CopyFrom(status)
    record.status.skew_micros = status.skew_micros or record.writer.skew_micros


def note_streams(record: runs_pb2.WriterRecord, batch: service_pb2.Batch) -> None:
    """Note which streams a batch declares, or that it stands for a lost one, which may have declared any."""
    if batch.streams:
        record.streams.extend(stream.id for stream in batch.streams)
    elif not batch.HasField("status") and len(batch.ListFields()) <= 1:
        record.has_placeholder = True


def add_loss(record: runs_pb2.WriterRecord, first: int, last: int, reason: str, detail: str) -> None:
    record.losses.add(first=first, last=last, reason=reason, detail=detail)


def write_off(record: runs_pb2.WriterRecord, last: int, detail: str) -> None:
    """Advance `record` past batches up to `last`, which were acknowledged and are gone."""
    if last > record.flushed:
        suspected = list(_withdraw_suspected(record))
        reason = DAMAGED if any(loss.reason == DAMAGED for loss in suspected) else MISSING
        add_loss(record, record.flushed + 1, last, reason, "; ".join(loss.detail for loss in suspected) or detail)
        record.flushed = last


def _note_config(record: runs_pb2.WriterRecord, batch: service_pb2.Batch) -> None:
    if batch.HasField("config_updates"):
        del record.config_updates[:]
        record.config_updates.extend(batch.config_updates.updates)


def _withdraw_suspected(record: runs_pb2.WriterRecord) -> Iterator[runs_pb2.Loss]:
    while record.losses and record.losses[-1].first > record.flushed:
        yield record.losses.pop()


def _advance(record: runs_pb2.WriterRecord, frame: Frame, segment: SegmentReader) -> None:
    details = [str(damage) for damage in segment.damage if damage.offset < frame.offset]
    reason = DAMAGED if details else MISSING
    for suspected in _withdraw_suspected(record):
        details.append(suspected.detail)
        reason = DAMAGED if suspected.reason == DAMAGED else reason
    if frame.number > record.flushed + 1:
        detail = "; ".join(details) or f"they were acknowledged, and {segment.path.parent} does not have them"
        add_loss(record, record.flushed + 1, frame.number - 1, reason, detail)
    record.flushed = frame.number
    record.heard_at_micros = frame.time_micros
