"""When each of a run's writers lived, in the store's time, and so which of them a resumed attempt comes after."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollbook.v1 import runs_pb2

_SAME_SKEW_MICROS = 1_000_000


@dataclass(frozen=True)
class Lifetime:
    """Its times are the writer's own plus `skew`, which a late sync does not change."""

    record: runs_pb2.WriterRecord
    skew: int

    @property
    def writer(self) -> runs_pb2.Writer:
        return self.record.writer

    @property
    def started(self) -> int:
        return self.writer.started_at_micros + self.skew

    @property
    def last(self) -> int:
        """Its last sign of life."""
        sealed = self.record.status.time_micros
        return sealed + self.skew if sealed else self.record.heard_at_micros

    @property
    def last_recorded(self) -> int:
        recorded = self.record.status.recorded_at_micros
        return recorded + self.skew if recorded else self.last

    @property
    def resume_step(self) -> int | None:
        return self.writer.resume_step if self.writer.HasField("resume_step") else None

    @property
    def first_step(self) -> int:
        return self.writer.first_step if self.writer.HasField("first_step") else self.writer.resume_step

    @property
    def has_moved(self) -> bool:
        """Whether its count of steps has left the place where it began."""
        return self.record.HasField("status") and self.record.status.clock != self.first_step


def lifetimes(records: Sequence[runs_pb2.WriterRecord]) -> list[Lifetime]:
    """In order of start.

    Each writer measures its skew for itself, a little differently. Those of one host share the first measure, because
    their own times order their steps far more finely than any measure could.
    """
    by_host: dict[str, list[int]] = {}
    by_id: dict[str, Lifetime] = {}
    for record in sorted(records, key=lambda record: bool(record.writer.parent)):
        writer, skew = record.writer, record.status.skew_micros or record.writer.skew_micros
        if (original := by_id.get(writer.parent)) is not None and original.writer.host == writer.host:
            skew = original.skew
        elif skew:
            known = by_host.setdefault(writer.host, [])
            if not (near := [other for other in known if abs(other - skew) < _SAME_SKEW_MICROS]):
                known.append(skew)
            skew = near[0] if near else skew
        by_id[writer.id] = Lifetime(record, skew)
    return sorted(by_id.values(), key=lambda life: (life.started, life.writer.id))


def resumers(life: Lifetime, resumed: Sequence[Lifetime]) -> dict[str, int]:
    """The id and the `resume_step` of each of `resumed` that came later. The lowest supersedes what lies beyond it."""
    later = (other for other in resumed if other is not life and other.started > life.last_recorded)
    return {other.writer.id: other.writer.resume_step for other in later}
