"""What the holder of a token may do."""

from collections.abc import Iterable
from dataclasses import dataclass

from rollbook._base.errors import Forbidden
from rollbook._reading.stored_run import listed
from rollbook.v1 import service_pb2, tokens_pb2

METRICS, READ, WRITE, ADMIN = (
    tokens_pb2.ROLE_METRICS,
    tokens_pb2.ROLE_READ,
    tokens_pb2.ROLE_WRITE,
    tokens_pb2.ROLE_ADMIN,
)
ROLES = {"metrics": METRICS, "read": READ, "write": WRITE, "admin": ADMIN}  # each may do what those before it may


def role_name(role: int) -> str:
    return next(name for name, value in ROLES.items() if value == role)


@dataclass(frozen=True)
class Caller:
    role: int
    name: str = ""  # empty for a token of the server's own flags, and for no token
    projects: frozenset[str] | None = None  # None for all
    digest: str = ""  # of its token. Empty if the server wants none

    def need(self, role: int, to: str) -> None:
        """`to` completes "needs ... to". Raises `Forbidden`, as the other checks do."""
        if self.role < role:
            has = f"{self._token} has the role {role_name(self.role)}" if self.digest else "none that has was given"
            remedy = (
                "; set ROLLBOOK_ADMIN_TOKEN. If the server has none, start it with --admin-token"
                if role == ADMIN
                else ""
            )
            raise Forbidden(f"it takes a token with the role {role_name(role)} to {to}, and {has}{remedy}")

    def need_project(self, project: str, role: int) -> None:
        """An empty `project` stands for all."""
        if self.projects is not None and project not in self.projects:
            which = f"the project {project!r}" if project else "all projects"
            has = f"{self._token} is only for {listed(sorted(self.projects))}"
            raise Forbidden(f"it takes a token with the role {role_name(role)} for {which}, and {has}")

    def need_to_read(self, runs: Iterable[service_pb2.RunKey]) -> None:
        for run in runs:
            self.need_project(run.project, READ)

    @property
    def _token(self) -> str:
        return f"the token {self.name!r}" if self.name else "this one"


UNCHECKED = Caller(WRITE)  # whoever reaches a server that wants no token, or writes to the folder itself
