"""When each of a run's writers lived, in the store's time, and so which of them a resumed attempt comes after."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rollbook._protocol.activity import Activity
from rollbook.v1 import runs_pb2

_SAME_SKEW_MICROS = 1_000_000


@dataclass(frozen=True)
class Lifetime:
    """One writer of a run. Its times are the writer's own plus `skew`, which a late sync does not change."""

    record: runs_pb2.WriterRecord
    skew: int
    activity: Activity  # of its `init` and all that one's workers
    # The checkpoint from which it resumes the run. An evaluator beside a learner resumes nothing, whatever it passed.
    resume_step: int | None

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
    def init(self) -> str:
        """The id of the writer that `init` made: this one, or the one whose worker it is."""
        return self.writer.parent or self.writer.id

    @property
    def first_step(self) -> int:
        return self.writer.first_step if self.writer.HasField("first_step") else self.writer.resume_step

    @property
    def has_moved(self) -> bool:
        """Whether its count of steps has left the place where it began."""
        return self.record.HasField("status") and self.record.status.clock != self.first_step


def lifetimes_of(records: Sequence[runs_pb2.WriterRecord]) -> list[Lifetime]:
    """In order of start.

    Each writer measures its skew for itself, a little differently. Those of one host share the first measure, because
    their own times order their steps far more finely than any measure could.
    """
    activities: dict[str, Activity] = {}
    for record in records:
        init = record.writer.parent or record.writer.id
        activities[init] = activities.get(init, Activity()) | Activity.of(record.writer, record.status)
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
        resume_step = writer.resume_step if writer.HasField("resume_step") else None
        by_id[writer.id] = Lifetime(record, skew, activities[writer.parent or writer.id], resume_step)
    lifetimes = sorted(by_id.values(), key=lambda lifetime: (lifetime.started, lifetime.writer.id))
    return [
        replace(lifetime, resume_step=None) if _only_names_a_checkpoint(lifetime, by_id) else lifetime
        for lifetime in lifetimes
    ]


def _only_names_a_checkpoint(lifetime: Lifetime, by_id: Mapping[str, Lifetime]) -> bool:
    """Whether it has a `resume_step`, never trains, and began while another attempt was in the middle of training."""
    if lifetime.resume_step is None or lifetime.activity.trained:
        return False
    for other in by_id.values():
        trained_at, init = other.record.status.trained_at_micros, by_id.get(other.init, other)
        if (
            trained_at
            and trained_at + other.skew < lifetime.started < init.last
            and init.resume_step != lifetime.resume_step
        ):
            return True
    return False


def resumers(lifetime: Lifetime, resumed: Sequence[Lifetime]) -> dict[str, int]:
    """The id and the `resume_step` of each of `resumed` that came later. The lowest supersedes what lies beyond it."""
    later = (other for other in resumed if other is not lifetime and other.started > lifetime.last_recorded)
    return {other.writer.id: other.writer.resume_step for other in later}
