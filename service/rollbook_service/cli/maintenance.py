"""Verifying and deleting, in a folder or a bucket, or through a server."""

from collections.abc import Iterator

from rollbook._reading.remote import RemoteSource
from rollbook._store.store import Store
from rollbook._transport.address import Address
from rollbook.v1 import service_pb2
from rollbook_service.maintenance import deletion, verification


def verify(address: Address, run: service_pb2.RunKey) -> Iterator[service_pb2.VerifyResponse]:
    if address.store is not None:
        return verification.verify(Store(address.store), run)
    return RemoteSource(address).call("Verify", service_pb2.VerifyRequest(run=run))


def delete(address: Address, request: service_pb2.DeleteRequest) -> service_pb2.DeleteResponse:
    if address.store is not None:
        return deletion.delete(Store(address.store), request)
    responses = list(RemoteSource(address).call("Delete", request))
    counts = service_pb2.DeleteResponse.DESCRIPTOR.fields_by_name
    return service_pb2.DeleteResponse(**{name: sum(getattr(part, name) for part in responses) for name in counts})
