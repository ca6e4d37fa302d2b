"""The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for a bucket. pyarrow reads none of them."""

import contextlib
import ipaddress
import os
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from rollbook._base.errors import RollbookError


def proxy_for(url: str) -> dict[str, Any] | None:
    """As `S3FileSystem` takes `proxy_options`. None to connect directly."""
    target = urlsplit(url)
    name = f"{target.scheme}_proxy"
    if not (text := _variable(name)) or any(_covers(one, target) for one in _variable("no_proxy").split(",")):
        return None
    with contextlib.suppress(ValueError):
        proxy = urlsplit(text if "://" in text else f"http://{text}")
        if proxy.scheme in ("http", "https") and proxy.hostname:
            return {
                "scheme": proxy.scheme,
                "host": f"[{proxy.hostname}]" if ":" in proxy.hostname else proxy.hostname,
                "port": proxy.port or (443 if proxy.scheme == "https" else 80),
                "username": unquote(proxy.username or ""),
                "password": unquote(proxy.password or ""),
            }
    # It may hold a password, so it is not repeated.
    raise RollbookError(
        f"{name.upper()} must be http://[user:password@]host[:port], or the same with https; "
        f"correct it, or add {target.hostname} to NO_PROXY"
    )


def _covers(exception: str, target: SplitResult) -> bool:
    """Whether one item of `NO_PROXY` does. urllib's reading of it knows no networks, which clusters list."""
    exception, host = exception.strip().lower(), target.hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(exception.strip("[]"), strict=False)
    domain = exception.lstrip("*.")
    return exception == "*" or any(f".{one}".endswith(f".{domain}") for one in (host, target.netloc.lower()))


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper(), "")).strip()
