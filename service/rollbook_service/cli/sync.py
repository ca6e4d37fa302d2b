"""`rollbook sync`."""

import contextlib
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import click

from rollbook import RollbookError
from rollbook._log.locks import Locked, last_holder
from rollbook._log.segments import LOCK_NAME, segments
from rollbook._store.store import Store
from rollbook._transport.address import Address
from rollbook._transport.connect import connect
from rollbook._transport.forward import Forwarder
from rollbook._transport.interface import CallFailed, Transport
from rollbook._transport.spool import SENDER, read_target, spool_root
from rollbook._transport.sync import Sent, originals_first, send_spool, spools
from rollbook_service.cli import output
from rollbook_service.cli.options import address_of, json_option
from rollbook_service.ingest.journals import DEFAULT_FLUSH_SECONDS, GUEST, Journals
from rollbook_service.ingest.observer import Observer

_SPOOL_NAME = re.compile(r"[^.]+\.[^.]+\.[0-9a-f]{16}")
_OR_NO_LOCKS = "or its file system has no locks; if that job has ended, pass --recover"
_SWEEP_SECONDS = 1.0
_BUSY_SECONDS = 3.0  # another sync that is only looking for orphans lets go of a journal within this


@dataclass(frozen=True)
class _Outcome:
    """What a sweep did with one spool or journal."""

    folder: str
    result: str  # "sent", "forwarded", "discarded", "recovered", "skipped" or "failed"
    detail: str
    batches: int = field(default=0, compare=False)  # more of a live run is no news


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--url", metavar="URL", help="Send everything here.  [default: where each run was meant to go]")
@click.option("--follow", is_flag=True, help="Keep sending what appears, also of live runs, until interrupted.")
@click.option(
    "--recover", is_flag=True, help="Also end and remove what other hosts left locked. Their jobs must be over."
)
@json_option
def command(folder: Path | None, url: str | None, follow: bool, recover: bool, as_json: bool) -> None:
    """Send what waits in the spool. It is safe to repeat, and beside live runs.

    DIR is a folder of spools, or one spool; by default ROLLBOOK_SPOOL, else the user's state folder.
    """
    # Sending a spool removes it, and the command that a trainer printed for it must stay safe to repeat.
    is_gone = folder is not None and not folder.is_dir()
    was_spool = folder is not None and folder.parent.is_dir() and _SPOOL_NAME.fullmatch(folder.name)
    if is_gone and not was_spool and not follow:
        raise click.UsageError(f"there is no folder {folder}; leave it out to send from {spool_root()}")
    root = spool_root() if folder is None else folder.resolve()
    with contextlib.closing(_Sweeper(root, address_of(url) if url else None, recover)) as sweeper:
        outcomes = _report(sweeper.sweep(), set(), as_json)
        if as_json and not outcomes and not follow:
            output.print_json([])
        elif not as_json and not outcomes:
            reason = ": it was sent already, or is on another host" if is_gone and was_spool else ""
            output.print_line(f"Nothing waits in {root}{reason}")
        while follow:
            time.sleep(_SWEEP_SECONDS)
            unchanged = {outcome for outcome in outcomes if outcome.result in ("forwarded", "skipped", "failed")}
            outcomes = _report(sweeper.sweep(), unchanged, as_json)
    if any(outcome.result == "failed" for outcome in outcomes):
        raise click.exceptions.Exit(1)


def _report(sweep: Iterator[_Outcome], known: set[_Outcome], as_json: bool) -> list[_Outcome]:
    """Print the outcomes that are not `known`, and return all."""
    outcomes = []
    for outcome in sweep:
        outcomes.append(outcome)
        if outcome not in known and outcome.result == "failed":
            output.print_problem(outcome.detail)
        elif outcome not in known and not as_json:
            output.print_line(outcome.detail)
    if as_json and (news := [outcome for outcome in outcomes if outcome not in known]):
        output.print_json(news)
    return outcomes


class _Sweeper:
    """Its connections outlast a sweep: a folder store would otherwise get new Parquet parts at every one."""

    def __init__(self, root: Path, chosen: Address | None, recover: bool) -> None:
        self._root = root
        self._chosen = chosen
        self._recover = recover
        self._transports: dict[Address, Transport] = {}
        self._forwarders: dict[Path, Forwarder] = {}
        self._visited: set[Address] = set()  # in this sweep
        self._unreachable: dict[Address, CallFailed] = {}  # each would cost a timeout for every one of its spools

    def sweep(self) -> Iterator[_Outcome]:
        self._visited, self._unreachable = set(), {}
        yield from self._visit(self._chosen or address_of(None))
        folders = originals_first(spools(self._root))
        self._forwarders = {folder: self._forwarders.get(folder) or Forwarder(folder) for folder in folders}
        for folder in folders:
            try:
                address = self._chosen or _target(folder)
                yield from self._visit(address)
                if address in self._unreachable:
                    raise self._unreachable[address]
                yield from self._take(folder, address)
            except CallFailed as failure:
                if failure.is_busy:
                    yield _skipped(folder, "another process is storing it; if that was killed, pass --recover")
                    continue
                if not (failure.lasts or failure.waits_for_owner):
                    self._unreachable[address] = failure
                cause = f"{address} did not take {folder.name}: {failure}"
                yield _Outcome(str(folder), "failed", f"{cause}; it stays in the spool, so sync again or pass --url")
            except (RollbookError, OSError) as error:
                if segments(folder):  # or else another sync has just sent it
                    yield _Outcome(str(folder), "failed", f"{folder} stays unsent: {error}")

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def _visit(self, address: Address) -> Iterator[_Outcome]:
        if address.folder is not None and address not in self._visited:
            self._visited.add(address)
            yield from _finish_journals(Store(address.folder), self._recover)

    def _transport(self, address: Address) -> Transport:
        if address not in self._transports:
            self._transports[address] = connect(address)
        return self._transports[address]

    def _take(self, folder: Path, address: Address) -> list[_Outcome]:
        if self._recover or last_holder(folder / LOCK_NAME)[1]:
            with contextlib.suppress(Locked):
                return self._send(folder, address)
        role, here = last_holder(folder / LOCK_NAME)
        holder = "a live process has it" if here else f"another host has it, {_OR_NO_LOCKS}"
        # An online writer sends for itself, unless it is on a host that cannot reach the server.
        sends_itself = read_target(folder)[0] == "online" and (here or address.folder is not None)
        if sends_itself or (here and role == SENDER):
            return [_skipped(folder, holder)]
        return self._forward(folder, address, holder)

    def _send(self, folder: Path, address: Address) -> list[_Outcome]:
        deadline = time.monotonic() + _BUSY_SECONDS
        with output.progress(folder.name) as advance:
            while True:
                try:
                    sent = send_spool(folder, self._transport(address), advance)
                    break
                except CallFailed as failure:
                    if not failure.is_busy or time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
        outcomes = []
        if sent.writer is not None and sent.batches:
            batches = f"{output.counted(sent.batches, 'batch', 'batches')} of {sent.writer.name or sent.writer.run}"
            result, detail = "sent", f"Sent {batches} to {address}"
            if sent.turned_away:
                result, detail = "discarded", f"Discarded {batches}: {sent.turned_away.cause(address)}"
            outcomes.append(_Outcome(str(folder), result, detail, sent.batches))
        return outcomes + _failures(folder, sent)

    def _forward(self, folder: Path, address: Address, holder: str) -> list[_Outcome]:
        forwarder = self._forwarders[folder]
        sent = forwarder.forward(self._transport(address))
        if sent.writer is None:
            return [_skipped(folder, holder)]
        if sent.turned_away:
            return [_skipped(folder, f"{sent.turned_away.cause(address)}, and {holder}")]
        extent = "up to a batch that cannot be read" if forwarder.is_blocked else "so far"
        detail = f"Forwarded {sent.writer.name or sent.writer.run} {extent} to {address}. Its spool stays: {holder}"
        return [_Outcome(str(folder), "forwarded", detail, sent.batches), *_failures(folder, sent)]


def _skipped(folder: Path, reason: str) -> _Outcome:
    return _Outcome(str(folder), "skipped", f"Left {folder.name}: {reason}")


def _failures(folder: Path, sent: Sent) -> list[_Outcome]:
    return [_Outcome(str(folder), "failed", problem) for problem in sent.problems]


def _target(folder: Path) -> Address:
    if not (url := read_target(folder)[1]):
        raise RollbookError("it does not say where it belongs; pass --url")
    return address_of(url)


def _finish_journals(store: Store, other_hosts: bool) -> Iterator[_Outcome]:
    """Turn into Parquet what dead processes left in a folder store's journal."""
    waiting = list(spools(store.journal)) if store.exists() else []
    if not waiting and not (other_hosts and any(store.journal.glob(f"*/{LOCK_NAME}"))):
        return
    with _logged_errors() as errors, output.progress("recovering journals"):
        journals = Journals(
            store, store.journal, role=GUEST, flush_seconds=DEFAULT_FLUSH_SECONDS, workers=1, observer=Observer()
        )
        try:
            journals.recover(other_hosts=other_hosts)
        finally:
            journals.close()
    yield from (_Outcome(str(store.journal), "failed", error) for error in dict.fromkeys(errors))
    for folder in waiting:
        if not segments(folder):
            yield _Outcome(str(folder), "recovered", f"Finished the journal {folder.name}")
        elif not other_hosts and not last_holder(folder / LOCK_NAME)[1]:
            yield _skipped(folder, f"another host has this journal, {_OR_NO_LOCKS}")


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[str]]:
    """Journals are flushed on other threads, which tell of a failure only by logging it."""
    errors: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            errors.append(record.getMessage())

    logger, handler = logging.getLogger("rollbook.service"), Collector(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield errors
    finally:
        logger.removeHandler(handler)
