"""An S3 bucket as the place that holds a store, through pyarrow. The usual `AWS_*` variables configure it."""

import contextlib
import enum
import errno
import inspect
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.fs

from rollbook._base.errors import RollbookError
from rollbook._base.limits import MIB
from rollbook._store.files import FileInfo, StoreUnavailable
from rollbook._store.prefetch import Prefetch
from rollbook._store.proxies import proxy_for

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_AT_ONCE_BYTES = 4 * MIB  # below the size at which any pyarrow begins to upload in pieces
_CONNECT_SECONDS = 3.0
_STALL_SECONDS = 5.0  # without a byte, and not for a whole request
_THROTTLED_SECONDS = 8.0  # about as long as it takes to give up on a bucket that hangs
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 1.6
_LONG_READ_RETRIES = 7  # the SDK's pauses between them add up to 3 seconds
_THROTTLED = re.compile(r"SLOW_DOWN|SlowDown|THROTTLING|SERVICE_UNAVAILABLE|TooManyRequests|HTTP status (429|503)")
_jitter = random.SystemRandom()  # not the global generator, which an experiment may have seeded
_CREDENTIALS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role, and what they may do"
_TRUST = "check the host name, and name its issuer's PEM file in AWS_CA_BUNDLE (with an old pyarrow, SSL_CERT_FILE)"
_CHECKSUMS = "if the server takes no trailing checksums, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
# pyarrow gives every failure as the same OSError, so only its text tells a wrong setting from an outage.
_REFUSALS = {
    r"curlCode: (60|77|83)\b": _TRUST,
    r"wrong version number|HTTP request to an HTTPS|Scheme \S+ not supported": "check the scheme of AWS_ENDPOINT_URL",
    r"NO_SUCH_BUCKET|NoSuchBucket|InvalidBucketName": "create the bucket, or check its name",
    r"PermanentRedirect|AuthorizationHeaderMalformed|HTTP status 301|region is": "set AWS_REGION to the bucket's",
    r"(?i)trail(er|ing)|aws-chunked|x-amz-(sdk-)?checksum|ContentSHA256Mismatch|MissingContentLength": _CHECKSUMS,
    r"REQUEST_TIME_TOO_SKEWED": "set this machine's clock",
    r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|AUTHENTICATION|Token|HTTP status 40[13]": _CREDENTIALS,
    r"HTTP status 400": "check AWS_ENDPOINT_URL, AWS_REGION and the credentials",
}
_NOISE = re.compile(r"^.*?AWS Error |Unable to parse ExceptionName: | \(Request ID: \w+\)")


class _Use(enum.Enum):
    """What a file system is set up for."""

    ANY = enum.auto()
    SMALL_WRITES = enum.auto()  # a file takes one request and not three, if this pyarrow can
    LONG_READS = enum.auto()  # pyarrow makes their requests by itself, so only the SDK can repeat one


class BucketFiles:
    """`Files` in a bucket. It connects on first use, and anew in a process that inherited or unpickled it."""

    is_remote = True

    def __init__(self, url: str) -> None:
        """`url` is as `bucket_url` gives it."""
        self._root = url.removeprefix("s3://")
        self._bucket = self._root.partition("/")[0]
        self._options = _options(self._bucket)
        # By process, since a fork must leave its parent's sockets alone.
        self._systems: dict[int, dict[_Use, pa.fs.FileSystem]] = {}
        self._connecting: dict[int, threading.Lock] = {}

    @property
    def endpoint(self) -> str:
        return str(self._options.get("endpoint_override", ""))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_systems": {}, "_connecting": {}}

    def url(self, key: str) -> str:
        return f"s3://{self._path(key)}"

    def arrow(self, key: str) -> tuple[pa.fs.FileSystem, str]:
        return self._ask("reach", "", lambda: self._system(_Use.LONG_READS)), self._path(key)

    def check(self) -> None:
        # A listing, since the answer to a HEAD has no room for a cause. The folder is in no store.
        with contextlib.suppress(FileNotFoundError):
            self._ask("reach", "", lambda: self._system().get_file_info(pa.fs.FileSelector(self._path("_check"))))

    def read(self, key: str) -> bytes:
        def read() -> bytes:
            with self._system().open_input_file(self._path(key)) as file:
                return bytes(file.read())

        return self._ask("read", key, read)

    @contextlib.contextmanager
    def open(self, key: str) -> Iterator[pa.NativeFile]:
        # The first request finds an outage soon, which one for long reads would not.
        self._ask("read", key, lambda: self._system().open_input_file(self._path(key)).close())
        file = self._ask("read", key, lambda: self._system(_Use.LONG_READS).open_input_file(self._path(key)))
        try:
            with file:
                yield file
        except OSError as error:
            if "AWS Error" not in str(error):  # it is the caller's, about what the file holds
                raise
            raise self._failure("read", key, error) from None

    def names(self, folder: str) -> list[str]:
        names = {info.base_name for info in self._list(folder, recursive=False)}
        return sorted(name for name in names if not name.startswith("."))

    def walk(self, folder: str) -> dict[str, FileInfo]:
        found = (info for info in self._list(folder, recursive=True) if info.is_file)
        return {info.path.removeprefix(f"{self._root}/"): FileInfo(info.size, info.mtime_ns) for info in found}

    def changed_nanos(self, folder: str) -> int | None:
        return None

    def touch(self, key: str) -> None:
        self.put(key, b"")

    def put(self, key: str, data: bytes | memoryview, *, shared: bool = False) -> None:
        # One buffer that owns its bytes: an upload in the background would otherwise call back into Python.
        own = pa.allocate_buffer(len(data))
        memoryview(own).cast("B")[:] = memoryview(data).cast("B")
        # Not a large file at once: if its upload in pieces cannot begin, pyarrow leaves an empty object.
        use = _Use.SMALL_WRITES if own.size <= _AT_ONCE_BYTES else _Use.ANY

        def write() -> None:
            with self._system(use).open_output_stream(self._path(key), compression=None) as stream:
                stream.write(own)

        self._ask("write", key, write)

    def rename(self, key: str, target: str) -> None:
        self._ask("rename", key, lambda: self._system().move(self._path(key), self._path(target)))

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ask("remove", key, lambda: self._system().delete_file(self._path(key)))

    def sync(self, folder: str) -> None:
        pass

    def prune(self, folder: str) -> None:
        """pyarrow leaves an empty object to mark the folder, and cannot remove it without all that has come since."""

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        listed = list(items)
        if len(listed) <= 1:
            yield from map(work, listed)
            return
        with contextlib.closing(Prefetch(work, listed)) as prefetch:
            yield from map(prefetch.result, range(len(listed)))

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def _list(self, folder: str, recursive: bool) -> list[pa.fs.FileInfo]:
        selector = pa.fs.FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
        return self._ask("list", folder, lambda: list(self._system().get_file_info(selector)))

    def _system(self, use: _Use = _Use.ANY) -> pa.fs.FileSystem:
        # pyarrow makes a file system only when no request is under way, and holds the GIL while it waits. So one
        # thread makes them all, before any thread has one to send a request with.
        if (pid := os.getpid()) not in self._systems:
            self._options["region"] = self._options["region"] or pa.fs.resolve_s3_region(self._bucket)
            with self._connecting.setdefault(pid, threading.Lock()):
                if pid not in self._systems:
                    self._systems[pid] = {each: self._new_system(each) for each in _Use}
        return self._systems[pid][use]

    def _new_system(self, use: _Use) -> pa.fs.FileSystem:
        options = self._options | {"retry_strategy": pa.fs.AwsStandardS3RetryStrategy(max_attempts=2)}
        if use is _Use.SMALL_WRITES and _takes("allow_delayed_open"):
            options["allow_delayed_open"] = True
        if use is _Use.LONG_READS:
            options["retry_strategy"] = pa.fs.AwsDefaultS3RetryStrategy(max_attempts=_LONG_READ_RETRIES)
        return pa.fs.S3FileSystem(**options, connect_timeout=_CONNECT_SECONDS, request_timeout=_STALL_SECONDS)

    def _ask(self, verb: str, key: str, request: Callable[[], _Result]) -> _Result:
        """Repeats `request` while the bucket says to slow down. The SDK's own retries would sit out an outage too."""
        deadline, pause = time.monotonic() + _THROTTLED_SECONDS, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return request()
            except OSError as error:
                if not _THROTTLED.search(_cause(error)) or time.monotonic() + pause > deadline:
                    raise self._failure(verb, key, error) from None
            time.sleep(_jitter.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _failure(self, verb: str, key: str, error: OSError) -> OSError:
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url(key))
        cause = _cause(error)
        remedy = next((text for pattern, text in _REFUSALS.items() if re.search(pattern, cause)), None)
        where = f" at {self._options['endpoint_override']}" if "endpoint_override" in self._options else ""
        advice = remedy or "try again, or check AWS_ENDPOINT_URL, its scheme too, and the network"
        if proxy := self._options.get("proxy_options"):
            if self._options["region"]:
                where += f" through the proxy {proxy['host']}:{proxy['port']}"
                advice += ". To go round the proxy, add the bucket's host to NO_PROXY"
            else:
                advice = "set AWS_REGION, since the search for a region cannot use a proxy"
        return StoreUnavailable(f"cannot {verb} {self.url(key)}{where} ({cause}); {advice}", bool(remedy))


def _cause(error: OSError) -> str:
    """Without the key, which is the user's text and may look like any cause."""
    return "" if isinstance(error, FileNotFoundError) else _NOISE.sub("", " ".join(str(error).split())).rstrip(". ")


def _options(bucket: str) -> dict[str, Any]:
    """What `S3FileSystem` does not take from the environment by itself. It does find the credentials."""
    options: dict[str, Any] = {"region": _variable("AWS_REGION", "AWS_DEFAULT_REGION")}
    if endpoint := _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        if not re.fullmatch(r"https?://[^\s/@?#]+/?", endpoint):
            raise RollbookError("AWS_ENDPOINT_URL must be https://host[:port] or http://host[:port], and no more")
        parts = urlsplit(endpoint)
        options |= {"scheme": parts.scheme, "endpoint_override": parts.netloc}
        options["region"] = options["region"] or "us-east-1"
    if proxy := proxy_for(endpoint or f"https://{bucket}.s3.{options['region'] or 'us-east-1'}.amazonaws.com"):
        options["proxy_options"] = proxy
    if _takes("tls_ca_file_path") and (bundle := _variable("AWS_CA_BUNDLE")):
        if not os.path.isfile(bundle):
            raise RollbookError(f"AWS_CA_BUNDLE is {bundle}, which is no file; name a PEM file of certificates")
        options["tls_ca_file_path"] = os.path.abspath(bundle)
    return options


def _takes(option: str) -> bool:
    return option in (inspect.getdoc(pa.fs.S3FileSystem) or "")  # an extension type has no signature to ask


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
