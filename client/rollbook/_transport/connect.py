"""Chooses the transport for an address."""

from functools import cache
from typing import Any

from rollbook._base.errors import RollbookError
from rollbook._base.extras import NotInstalled, whole_needed
from rollbook._transport import channel
from rollbook._transport.address import Address
from rollbook._transport.interface import Transport


def connect(address: Address) -> Transport:
    """A transport to `address`. It does not wait for a server.

    Raises:
        RollbookError: The address is a bucket, or a folder that cannot be a store.
    """
    if address.bucket:
        raise RollbookError(f"a bucket takes runs only through a server; send to `rollbook serve --store {address}`")
    if address.folder is None:
        if channel.was_inherited():
            from rollbook._transport.relay import RelayTransport

            return RelayTransport(address)
        return channel.GrpcTransport(address)
    try:
        return _folder_transport()(address.folder)  # type: ignore[no-any-return]
    except OSError as error:
        raise RollbookError(f"cannot make a store at {address} ({error}); pass another url") from None


@cache
def _folder_transport() -> Any:
    from importlib.metadata import entry_points  # slow to import, and only a folder needs it

    for entry in entry_points(group="rollbook.transports", name="folder"):
        return entry.load()
    raise NotInstalled(f"{whole_needed('recording to a folder')}, or pass url='grpc://host:port' or mode='offline'")
