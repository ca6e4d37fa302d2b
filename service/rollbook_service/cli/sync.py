"""`rollbook sync`."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from rollbook import RollbookError
from rollbook._formats.locks import Locked, last_holder
from rollbook._formats.log import LOCK_NAME, segments
from rollbook._formats.store import Store
from rollbook._transport.address import Address
from rollbook._transport.connect import connect
from rollbook._transport.interface import CallFailed
from rollbook._transport.spool import read_target, spool_root
from rollbook._transport.sync import send_spool, spools
from rollbook_service.cli import output
from rollbook_service.cli.options import address_of, json_option
from rollbook_service.journals import GUEST, Journals
from rollbook_service.local import DEFAULT_FLUSH_SECONDS
from rollbook_service.observer import Observer

_SWEEP_SECONDS = 1.0


@dataclass(frozen=True)
class _Outcome:
    """What a sweep did with one spool or journal."""

    folder: str
    result: str  # "sent", "recovered", "skipped" or "failed"
    detail: str
    batches: int = 0


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--url", metavar="URL", help="Send everything here.  [default: where each run was meant to go]")
@click.option("--follow", is_flag=True, help="Keep sending what appears, until interrupted.")
@click.option("--recover", is_flag=True, help="Also take what other hosts left locked. Their jobs must have ended.")
@json_option
def command(folder: Path | None, url: str | None, follow: bool, recover: bool, as_json: bool) -> None:
    """Send what waits in the spool. It is safe to repeat, and beside live runs.

    DIR is a folder of spools, or one spool; by default ROLLBOOK_SPOOL, else the user's state folder.
    """
    if folder is not None and not folder.is_dir() and not follow:
        raise click.UsageError(f"there is no folder {folder}; leave it out to send from {spool_root()}")
    root = spool_root() if folder is None else folder.resolve()
    chosen = address_of(url) if url else None
    outcomes = _report(_sweep(root, chosen, recover), set(), as_json)
    if as_json and not outcomes and not follow:
        output.print_json([])
    elif not as_json and not outcomes:
        output.print_line(f"Nothing waits in {root}")
    while follow:
        time.sleep(_SWEEP_SECONDS)
        unchanged = {outcome for outcome in outcomes if outcome.result in ("skipped", "failed")}
        outcomes = _report(_sweep(root, chosen, recover), unchanged, as_json)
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


def _sweep(root: Path, chosen: Address | None, recover: bool) -> Iterator[_Outcome]:
    visited: set[Address] = set()
    unreachable: dict[Address, CallFailed] = {}  # each would cost a timeout for every one of its spools

    def visit(address: Address) -> Iterator[_Outcome]:
        if address.folder is not None and address not in visited:
            visited.add(address)
            yield from _finish_journals(Store(address.folder), recover)

    yield from visit(chosen or address_of(None))
    for folder in spools(root):
        try:
            if not recover and not last_holder(folder / LOCK_NAME)[1]:
                yield _skipped(folder, "another host has it; if that job has ended, pass --recover")
                continue
            address = chosen or _target(folder)
            yield from visit(address)
            if address in unreachable:
                raise unreachable[address]
            yield from _send(folder, address)
        except Locked:
            yield _skipped(folder, "a live process has it")
        except CallFailed as failure:
            if not failure.lasts:
                unreachable[address] = failure
            cause = f"{address} did not take {folder.name}: {failure}"
            yield _Outcome(str(folder), "failed", f"{cause}; it stays in the spool, so sync again or pass --url")
        except (RollbookError, OSError) as error:
            yield _Outcome(str(folder), "failed", f"{folder} stays unsent: {error}")


def _skipped(folder: Path, reason: str) -> _Outcome:
    return _Outcome(str(folder), "skipped", f"Left {folder.name}: {reason}")


def _target(folder: Path) -> Address:
    if not (url := read_target(folder)[1]):
        raise RollbookError("it does not say where it belongs; pass --url")
    return address_of(url)


def _send(folder: Path, address: Address) -> Iterator[_Outcome]:
    with contextlib.closing(connect(address)) as transport, output.progress(folder.name) as advance:
        sent = send_spool(folder, transport, advance)
    if sent.writer is not None and sent.batches:
        batches, name = output.counted(sent.batches, "batch", "batches"), sent.writer.name or sent.writer.run
        yield _Outcome(str(folder), "sent", f"Sent {batches} of {name} to {address}", sent.batches)
    yield from (_Outcome(str(folder), "failed", problem) for problem in sent.problems)


def _finish_journals(store: Store, other_hosts: bool) -> Iterator[_Outcome]:
    """Turn into Parquet what dead processes left in a folder store's journal."""
    waiting = list(store.journal.glob("*/*.seg")) if store.exists() else []
    if not waiting:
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
    for folder in sorted({path.parent for path in waiting}):
        if not segments(folder):
            yield _Outcome(str(folder), "recovered", f"Finished the journal {folder.name}")
        elif not other_hosts and not last_holder(folder / LOCK_NAME)[1]:
            yield _skipped(folder, "another host has this journal; if that job has ended, pass --recover")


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
