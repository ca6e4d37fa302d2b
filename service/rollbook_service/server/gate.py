"""Stands before every gRPC method, so that a new one is for admins until it is given a role."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from rollbook._base.errors import Forbidden
from rollbook._transport.portions import STAGE
from rollbook.v1 import service_pb2
from rollbook_service.access.callers import ADMIN, READ, WRITE, Caller, role_name
from rollbook_service.access.tokens import NotYetKnown, Tokens, Unknown, bearer
from rollbook_service.replicas.peers import MEANT_FOR

SERVICE_NAME = service_pb2.DESCRIPTOR.services_by_name["RollbookService"].full_name
# The role that a method takes, and what for. Each checks the projects and the runs of its request itself.
_ROLES = {
    f"/{SERVICE_NAME}/{method}": need
    for method, need in {
        "Record": (WRITE, "record"),
        "ListRuns": (READ, "list runs"),
        "Scan": (READ, "read runs"),
        "Verify": (READ, "verify runs"),
        "ReadJournal": (READ, "read a journal"),
        "ListReplicas": (READ, "list replicas"),
        "Edit": (WRITE, "edit runs"),
        "Delete": (WRITE, "delete runs"),
        "Abandon": (ADMIN, "abandon a journal"),
    }.items()
} | {
    STAGE: (WRITE, "record"),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": (READ, "describe the service"),
}
_Context = grpc.aio.ServicerContext[Any, Any]


class Gate(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the role it needs, and one from a replica that meant to reach another journal."""

    def __init__(self, tokens: Tokens) -> None:
        self.journal = ""  # this server's, if it is a replica
        self._tokens = tokens

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        metadata, method = dict(details.invocation_metadata), details.method
        if not method.startswith("/grpc.health.v1.Health/"):
            role, to = _ROLES.get(method, (ADMIN, "manage tokens" if "Token" in method else "call that method"))
            try:
                caller = await self._tokens.identify_anew(bearer(metadata.get("authorization", "")))
                caller.need(role, to)
                if role == ADMIN:
                    caller.need_project("", ADMIN)
            except Unknown as error:
                remedy = f"pass token= or set ROLLBOOK_TOKEN, with the role {role_name(role)}"
                return _refusing(grpc.StatusCode.UNAUTHENTICATED, f"{error}; {remedy}")
            except NotYetKnown as error:
                return _refusing(grpc.StatusCode.UNAVAILABLE, str(error))
            except Forbidden as error:
                return _refusing(grpc.StatusCode.PERMISSION_DENIED, str(error))
        if metadata.get(MEANT_FOR, self.journal) != self.journal:
            return _refusing(grpc.StatusCode.UNAVAILABLE, "the server at that address has another journal")
        return await continuation(details)


def secret_of(context: _Context) -> str:
    return bearer(dict(context.invocation_metadata() or ()).get("authorization", ""))


async def caller_of(tokens: Tokens, context: _Context) -> Caller:
    """Of a call that has passed the gate."""
    try:
        return tokens.identify(secret_of(context))
    except Unknown as error:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))


def _refusing(code: grpc.StatusCode, cause: str) -> Any:
    async def refuse(_: object, context: _Context) -> None:
        await context.abort(code, cause[:2000])

    return grpc.stream_stream_rpc_method_handler(refuse)
