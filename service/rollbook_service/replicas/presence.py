"""A server's life as a replica: where the others find it, how it calls them, and how it leaves."""

import asyncio
import contextlib
import ipaddress
import logging
import re
import socket
import threading
import time
from collections.abc import Callable

from rollbook._base.errors import RollbookError
from rollbook._transport.address import parse_address
from rollbook.v1.replicas_pb2 import Replica
from rollbook_service.ownership.membership import Membership
from rollbook_service.replicas.peers import Peers, Unreachable

_log = logging.getLogger("rollbook.service")

_REFRESH_SECONDS = 5.0
_AGAIN_SECONDS = 0.25


def advertised(given: str | None, host: str, port: int) -> str:
    """`--advertise` as host:port. By default it is where the server listens."""
    if given is None:
        return _target(socket.gethostname() if _is_everywhere(host) else host, port)
    address = given if re.search(r":\d+$", given) else f"{given}:{port}"
    with contextlib.suppress(ValueError):
        if not _is_everywhere((target := parse_address(f"grpc://{address}").target).rpartition(":")[0].strip("[]")):
            return target
    raise RollbookError(f"--advertise {given} is no address of one server; write it as host or host:port")


async def check_tls(peers: Peers, membership: Membership, host: str, port: int) -> None:
    """Call this server as the others will. They would otherwise find a mistake only when a writer needs them."""
    name = peers.name or membership.address.rpartition(":")[0].strip("[]")
    local = ("::1" if ":" in host else "127.0.0.1") if _is_everywhere(host) else host
    own = Replica(journal=membership.journal, address=_target(local, port))
    try:
        await asyncio.to_thread(list, Peers(peers.token, peers.trusted, name).call(own))
    except Unreachable as error:
        if error.is_mistake:
            raise RollbookError(f"other replicas could not call this one as {name}: {error.cause}") from None


def watch(membership: Membership, stopped: threading.Event, on_abandoned: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        while True:
            with contextlib.suppress(RollbookError, OSError):  # whoever needs the store reports on it
                membership.refresh()
            if membership.is_abandoned:
                on_abandoned()
                return
            if stopped.wait(_REFRESH_SECONDS):
                return

    thread = threading.Thread(target=run, name="rollbook-roster", daemon=True)
    thread.start()
    return thread


def leave(membership: Membership, deadline: float) -> bool:
    """Release the journal, once nothing can write. It tries again until `deadline`, on the monotonic clock."""
    while True:
        try:
            return membership.release()
        except (RollbookError, OSError) as error:
            if membership.is_abandoned or time.monotonic() >= deadline:
                _log.error("the journal %s is not released, so its writers wait for it: %s", membership.journal, error)
                return False
        time.sleep(_AGAIN_SECONDS)


def _is_everywhere(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return not host


def _target(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
