"""The addresses that a server listens on, in IPv4 and IPv6."""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Iterator

from rollbook._base.errors import RollbookError

_NO_SUCH_ADDRESS = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


def bare_host(host: str) -> str:
    """`--host` as a socket takes it."""
    return host.removeprefix("[").removesuffix("]") or "0.0.0.0"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bracketed(host: str) -> str:
    """A host as a URL has it. Anything but a bare IPv6 address stays as it is."""
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return host
    return f"[{host}]"


def advertised_in_brackets(given: str, port: int) -> str:
    """`--advertise` may be made of a pod's address, which comes without brackets, and perhaps this server's port."""
    host = given.removesuffix(f":{port}")
    return f"{bracketed(host)}:{port}" if bracketed(host) != host else bracketed(given)


@contextlib.contextmanager
def listening(host: str, port: int, flag: str) -> Iterator[list[socket.socket]]:
    """Sockets on one port, wherever gRPC would listen: on each address of a name, and in both families for a wildcard.

    Raises:
        RollbookError: It names `flag`.
    """
    sockets: list[socket.socket] = []
    with contextlib.ExitStack() as stack:
        try:
            addresses = _addresses(host)
            for family, address in addresses:
                both = family == socket.AF_INET6 and address[0] == "::"
                place = (address[0], sockets[0].getsockname()[1] if sockets else port, *address[2:])
                try:
                    sockets.append(stack.enter_context(socket.create_server(place, family=family, dualstack_ipv6=both)))
                except OSError as error:
                    # localhost often stands for ::1 too on a machine without IPv6.
                    if error.errno not in _NO_SUCH_ADDRESS or (not sockets and (family, address) == addresses[-1]):
                        raise
        except (OSError, UnicodeError) as error:
            cause = (getattr(error, "strerror", None) or str(error)).partition(" (")[0].lower()
            where = f"{bracketed(host)}:{port}"
            raise RollbookError(f"cannot listen on {where}: {cause}; choose another {flag} or --host") from None
        yield sockets


def _addresses(host: str) -> list[tuple[socket.AddressFamily, tuple[object, ...]]]:
    found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    if found[0][4][0] in ("0.0.0.0", "::"):
        return [(socket.AF_INET6, ("::", 0))] if socket.has_dualstack_ipv6() else [(socket.AF_INET, ("0.0.0.0", 0))]
    return list(dict.fromkeys((family, address) for family, _, _, _, address in found))
