"""Where a store is: a folder, a server or a bucket."""

import contextlib
import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

DEFAULT_FOLDER = "rollbook-data"
DEFAULT_PORT = 7655
_HOST = r"(?P<host>[A-Za-z0-9_][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:.]+\])"
_FORMS = "a folder, grpc://host:port, grpcs://host:port or host:port"


@dataclass(frozen=True)
class Address:
    folder: Path | None = None  # absolute, so that it outlasts a change of directory
    target: str = ""  # host:port
    tls: bool = False
    token: str | None = field(default=None, repr=False, compare=False)
    trusted: str | None = field(default=None, repr=False, compare=False)  # PEM to trust, not Python's roots
    bucket: str = ""  # s3://bucket[/prefix]

    def __str__(self) -> str:
        return str(self.store or f"{'grpcs' if self.tls else 'grpc'}://{self.target}")

    @property
    def store(self) -> Path | str | None:
        """The root of a store that this process opens by itself. None for a server."""
        return self.bucket or self.folder


def parse_address(url: "str | os.PathLike[str] | None", token: str | None = None, *, buckets: bool = False) -> Address:
    """`url` and `token`, or their environment variables, or the default folder. Only readers take `buckets`.

    Raises:
        TypeError, ValueError: Naming the forms that are understood.
    """
    if token is not None and not isinstance(token, str):
        raise TypeError(f"token must be text, not {type(token).__name__}")
    token = (token or os.environ.get("ROLLBOOK_TOKEN", "")).strip() or None
    if token is not None and not (token.isascii() and token.isprintable()):
        raise ValueError("the token must be printable ASCII")
    if isinstance(url, os.PathLike):
        return _folder(os.fspath(url))
    if url is not None and not isinstance(url, str):
        raise TypeError(f"url must be {_FORMS}, not {type(url).__name__}")
    url = url or os.environ.get("ROLLBOOK_URL", "").strip() or DEFAULT_FOLDER
    scheme, separator, rest = url.partition("://")
    if not separator:
        is_server = re.fullmatch(rf"{_HOST}:\d+", url) or _is_ipv6(url)
        return _server(url, url, False, token) if is_server else _folder(url)
    if scheme.lower() == "file":
        return _folder(unquote(rest))
    if scheme.lower() == "s3":
        bucket = bucket_url(url)
        if not buckets:
            raise ValueError(f"a bucket takes runs only through a server; record to `rollbook serve --store {bucket}`")
        return Address(bucket=bucket)
    if scheme.lower() not in ("grpc", "grpcs"):
        forms = f"{_FORMS}, or s3://bucket/prefix" if buckets else _FORMS
        raise ValueError(f"url {url!r} has a scheme that Rollbook does not know; use {forms}")
    return _server(url, rest.rstrip("/"), scheme.lower() == "grpcs", token)


def bucket_url(url: str) -> str:
    """An s3 URL in its one spelling. Raises `ValueError`."""
    bucket, _, prefix = url.partition("://")[2].partition("/")
    if "@" in url or "?" in url:  # it may hold a secret, so it is not repeated
        raise ValueError("an s3 url takes no credentials or options; set AWS_ACCESS_KEY_ID, AWS_ENDPOINT_URL and so on")
    names = [name for name in prefix.split("/") if name]
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{2,254}", bucket, re.ASCII) or {".", ".."} & set(names):
        raise ValueError(f"url {url!r} has no valid bucket and prefix; write it as s3://bucket or s3://bucket/prefix")
    return "/".join((f"s3://{bucket}", *names))


def _folder(path: str) -> Address:
    return Address(folder=Path(path).expanduser().resolve())


def _server(url: str, authority: str, tls: bool, token: str | None) -> Address:
    match = re.fullmatch(rf"{_HOST}(:(?P<port>\d+))?", authority)
    if match is None and _is_ipv6(authority):
        raise ValueError(f"url {url!r} has an IPv6 address without brackets; write it as grpc://[::1]:{DEFAULT_PORT}")
    if match is None or not 0 < int(match["port"] or DEFAULT_PORT) < 65536:
        raise ValueError(f"url {url!r} has no valid host and port; write it as grpc://host:{DEFAULT_PORT}")
    return Address(
        target=f"{match['host']}:{match['port'] or DEFAULT_PORT}",
        tls=tls,
        token=token,
        trusted=_trusted() if tls else None,
    )


def _is_ipv6(authority: str) -> bool:
    """With or without brackets and a port. Nobody means a folder by that."""
    for host in (authority.strip("[]"), authority.rpartition(":")[0]):
        with contextlib.suppress(ValueError):
            return bool(ipaddress.IPv6Address(host))
    return False


def _trusted() -> str | None:
    """Read now, so that a mistake shows at once, and a change of directory does no harm."""
    if not (path := os.environ.get("ROLLBOOK_CA_CERT", "").strip()):
        return None
    import ssl

    try:
        text = Path(path).expanduser().read_bytes().decode("ascii", "ignore")
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise ValueError(f"ROLLBOOK_CA_CERT is {path}, which holds no certificate; name a PEM file that does") from None
    except OSError as error:
        raise ValueError(
            f"ROLLBOOK_CA_CERT is {path}, which cannot be read ({error.strerror}); check the path"
        ) from None
    return text
