"""The store's list of replicas' journals. An id is live, then released or abandoned, and never live again."""

import re
from collections.abc import Iterable

from rollbook._base.times import now_micros
from rollbook._store.store import Store
from rollbook.v1.replicas_pb2 import JOURNAL_STATE_LIVE, JournalState, Replica

JOURNAL_ID = re.compile(r"[0-9a-f]{16}")
_LIVE, _GONE = "_replicas/live", "_replicas/gone"


def is_live(replica: Replica | None) -> bool:
    return replica is not None and replica.state == JOURNAL_STATE_LIVE


def describe(replica: Replica) -> str:
    return f"the replica at {replica.address} (journal {replica.journal})"


class Roster:
    """It remembers what it has read, so that writers can be forwarded while a bucket is away."""

    def __init__(self, store: Store, remembered: Iterable[Replica] = ()) -> None:
        self._store = store
        self._seen = {replica.journal: replica for replica in remembered}

    def seen(self, journal: str) -> Replica | None:
        """As it was last read, if ever."""
        return self._seen.get(journal)

    def has_gone(self, journal: str) -> bool:
        if (gone := self._store.read_message(f"{_GONE}/{journal}.json", Replica())) is not None:
            self._seen[journal] = gone
        return gone is not None

    def recall(self, journal: str) -> Replica | None:
        """As `find`, but one that seems live may have moved or gone since."""
        return self._seen.get(journal) or self.find(journal)

    def find(self, journal: str) -> Replica | None:
        """None if this store never had that journal."""
        if not JOURNAL_ID.fullmatch(journal):
            return None
        # In the opposite order to that in which `retire` changes them, so that one of the two is found.
        live, gone = [self._store.read_message(f"{folder}/{journal}.json", Replica()) for folder in (_LIVE, _GONE)]
        if (found := gone or live) is not None:
            self._seen[journal] = found
        else:
            self._seen.pop(journal, None)
        return found

    def live(self) -> list[Replica]:
        """Every journal that may hold batches, in order of address."""
        listed = [name.removesuffix(".json") for name in self._store.files.names(_LIVE)]
        for journal, replica in list(self._seen.items()):
            if is_live(replica) and journal not in listed:
                self.find(journal)
        found = [replica for replica in map(self.recall, listed) if replica is not None and is_live(replica)]
        return sorted(found, key=lambda replica: (replica.address, replica.since_micros))

    def enter(self, journal: str, address: str) -> None:
        replica = Replica(journal=journal, address=address, state=JOURNAL_STATE_LIVE, since_micros=now_micros())
        self._store.write_message(f"{_LIVE}/{journal}.json", replica)
        self._seen[journal] = replica

    def retire(self, journal: str, state: JournalState) -> None:
        """From now on others may adopt its writers. It is safe to repeat, and the first state stands."""
        if (replica := self.find(journal)) is not None and is_live(replica):
            gone = Replica(journal=journal, address=replica.address, state=state, since_micros=now_micros())
            self._store.write_message(f"{_GONE}/{journal}.json", gone, shared=True)
            self._seen[journal] = gone
        self._store.files.remove(f"{_LIVE}/{journal}.json")
