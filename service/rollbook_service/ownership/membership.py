"""A journal folder's id, from joining a store to leaving it."""

import logging
import secrets
import shutil
from pathlib import Path

from rollbook._base.errors import RollbookError
from rollbook._log.segments import segments
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import JOURNAL_ID_NAME, Store
from rollbook.v1.replicas_pb2 import JOURNAL_STATE_LIVE, JOURNAL_STATE_RELEASED, Replica
from rollbook_service.ownership.roster import JOURNAL_ID, Roster, is_live

_log = logging.getLogger("rollbook.service")

SCRATCH = "reads"  # a folder in the journal's, for copies of other replicas' segments
_OTHERS_NAME = "peers"  # a file there: where the others were, to forward to them after a start during an outage
_JOINING = "joining"  # after the id in its file: the store may not know it yet
_RELEASED = "released"  # or: it takes no more batches


def refuse_if_replicas(folder: Path) -> None:
    """For a server that is no replica, and would leave the others waiting for this journal."""
    if (file := folder / JOURNAL_ID_NAME).is_file() and _RELEASED.encode() not in file.read_bytes():
        raise RollbookError(f"the journal {folder} is a replica's, and was not drained; pass --advertise as before")


class Membership:
    """Hold the journal folder's lock while using it."""

    def __init__(self, store: Store, address: str) -> None:
        """Take up the folder's id, or a new one if that has gone.

        Raises:
            RollbookError, OSError: The server must not start.
        """
        self.address = address
        self.is_abandoned = False
        self._store = store
        self._file = store.journal / JOURNAL_ID_NAME
        self._is_entered = False
        self._others = self._read_others()
        self.roster = Roster(store, self._others)
        shutil.rmtree(store.journal / SCRATCH, ignore_errors=True)
        self.journal, state = self._read()
        if state == _RELEASED:
            self.roster.retire(self.journal, JOURNAL_STATE_RELEASED)  # in case that was cut short
        elif self.journal:
            try:
                if self._resume():
                    if state:
                        self._note("")
                    return
            except StoreUnavailable as error:
                if error.is_refusal or state:
                    raise
                return  # the store knows the id, and `refresh` does the rest
        self.journal = secrets.token_hex(8)
        self._note(_JOINING)
        self._enter()
        self._note("")

    def refresh(self) -> None:
        """Learn of other replicas, and whether this one was given up."""
        if not self._file.exists():  # the folder was removed, and the next start would leave this id's writers waiting
            self._note("")
        live = self.roster.live()
        others = [replica for replica in live if replica.journal != self.journal]
        if len(others) == len(live) or not self._is_entered:
            self.confirm()
            self._enter()
        if others != self._others:
            lines = "".join(f"{replica.journal} {replica.address}\n" for replica in others)
            self._store.disk.put(self._store.journal / _OTHERS_NAME, lines.encode())
            self._others = others

    def confirm(self) -> None:
        """Raises `RollbookError` if this journal must write no more to the store."""
        if self.roster.has_gone(self.journal):
            self.is_abandoned = True
            raise RollbookError(f"the journal {self.journal} was abandoned; start the server again for a new one")

    def release(self) -> bool:
        """Let others adopt its writers, unless it holds batches. Call it when nothing can write any more."""
        if self._holds_batches():
            return False
        self.confirm()  # also so that an outage leaves the id usable, and the server able to start
        # Here first: a write to the store that seemed to fail may still land after the next start.
        self._note(_RELEASED)
        self.roster.retire(self.journal, JOURNAL_STATE_RELEASED)
        return True

    def _read(self) -> tuple[str, str]:
        try:
            journal, _, state = self._file.read_text(errors="replace").strip().partition(" ")
        except FileNotFoundError:
            return "", ""
        if not JOURNAL_ID.fullmatch(journal):
            raise RollbookError(f"{self._file} is damaged; write the journal's id in it, from `rollbook replicas`")
        return journal, state

    def _read_others(self) -> list[Replica]:
        try:
            text = (self._store.journal / _OTHERS_NAME).read_text(errors="replace")
        except FileNotFoundError:
            return []
        lines = (line.partition(" ") for line in text.splitlines())
        return [Replica(journal=journal, address=address, state=JOURNAL_STATE_LIVE) for journal, _, address in lines]

    def _note(self, state: str) -> None:
        self._store.disk.put(self._file, f"{self.journal} {state}".strip().encode())

    def _resume(self) -> bool:
        """False if the id has gone."""
        known, folder = self.roster.find(self.journal), self._store.journal
        if known is None and self._holds_batches():
            raise RollbookError(
                f"the journal {folder} holds batches for another store than {self._store.url}; "
                "pass that --store, or another --journal"
            )
        if known is None or is_live(known):
            self._enter()
            return True
        if self._holds_batches():
            self._set_aside(folder / f"abandoned-{self.journal}")
        return False

    def _set_aside(self, target: Path) -> None:
        """Its writers have other owners by now, so flushing these batches could store them twice."""
        disk = self._store.disk
        disk.make_folders(target)
        for folder in self._writers_folders():
            disk.rename(folder, target / folder.name)
        disk.sync_path(target)
        disk.sync_path(self._store.journal)
        _log.warning("the journal %s had been given up, so what it held is set aside in %s", self.journal, target)

    def _enter(self) -> None:
        self.roster.enter(self.journal, self.address)
        self._is_entered = True

    def _holds_batches(self) -> bool:
        return any(map(segments, self._writers_folders()))

    def _writers_folders(self) -> list[Path]:
        return [path for path in self._store.journal.glob("[!.]*.*.*") if path.is_dir()]
