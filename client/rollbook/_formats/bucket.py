"""An S3 bucket as the place that holds a store, through pyarrow. The usual `AWS_*` variables configure it."""

import contextlib
import errno
import inspect
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.fs

from rollbook._errors import RollbookError
from rollbook._formats.files import StoreUnavailable
from rollbook._formats.limits import MIB

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_AHEAD = 16  # requests at once; the AWS SDK keeps 25 connections
_AT_ONCE_BYTES = 4 * MIB  # below the size at which any pyarrow begins to upload in pieces
_CONNECT_SECONDS = 3.0
_STALL_SECONDS = 5.0  # without a byte, and not for a whole request
_CREDENTIALS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role, and what they may do"
_TRUST = "check the host name, and name its issuer's PEM file in AWS_CA_BUNDLE (with an old pyarrow, SSL_CERT_FILE)"
# pyarrow gives every failure as the same OSError, so only its text tells a wrong setting from an outage.
_REFUSALS = {
    r"curlCode: (60|77|83)\b": _TRUST,
    r"wrong version number|HTTP request to an HTTPS|Scheme \S+ not supported": "check the scheme of AWS_ENDPOINT_URL",
    r"NO_SUCH_BUCKET|NoSuchBucket|InvalidBucketName": "create the bucket, or check its name",
    r"PermanentRedirect|AuthorizationHeaderMalformed|HTTP status 301|region is": "set AWS_REGION to the bucket's",
    r"REQUEST_TIME_TOO_SKEWED": "set this machine's clock",
    r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|AUTHENTICATION|Token|HTTP status 40[13]": _CREDENTIALS,
    r"HTTP status 400": "check AWS_ENDPOINT_URL, AWS_REGION and the credentials",
}
_NOISE = re.compile(r"^.*?AWS Error |Unable to parse ExceptionName: | \(Request ID: \w+\)")


class BucketFiles:
    """`Files` in a bucket. It connects on first use, and anew in a process that inherited or unpickled it."""

    is_remote = True

    def __init__(self, url: str) -> None:
        """`url` is as `bucket_url` gives it."""
        self._root = url.removeprefix("s3://")
        self._bucket = self._root.partition("/")[0]
        self._options = _options()
        # By process, since a fork must leave its parent's sockets alone, and by `at_once`.
        self._systems: dict[tuple[int, bool], pa.fs.FileSystem] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_systems": {}}

    def url(self, key: str) -> str:
        return f"s3://{self._path(key)}"

    def arrow(self, key: str) -> tuple[pa.fs.FileSystem, str]:
        with self._asking("reach", ""):
            return self._system(), self._path(key)

    def check(self) -> None:
        # A listing, since the answer to a HEAD has no room for a cause. The folder is in no store.
        with contextlib.suppress(FileNotFoundError), self._asking("reach", ""):
            self._system().get_file_info(pa.fs.FileSelector(self._path("_check")))

    def read(self, key: str) -> bytes:
        with self.open(key) as file:
            return bytes(file.read())

    @contextlib.contextmanager
    def open(self, key: str) -> Iterator[pa.NativeFile]:
        with self._asking("read", key):
            file = self._system().open_input_file(self._path(key))
        try:
            with file:
                yield file
        except OSError as error:
            if "AWS Error" not in str(error):  # it is the caller's, about what the file holds
                raise
            with self._asking("read", key):
                raise

    def names(self, folder: str) -> list[str]:
        names = {info.base_name for info in self._list(folder, recursive=False)}
        return sorted(name for name in names if not name.startswith("."))

    def walk(self, folder: str) -> dict[str, int]:
        found = self._list(folder, recursive=True)
        return {info.path.removeprefix(f"{self._root}/"): info.size for info in found if info.is_file}

    def put(self, key: str, data: bytes | memoryview, *, shared: bool = False) -> None:
        with self._asking("write", key):
            # One buffer that owns its bytes: an upload in the background would otherwise call back into Python.
            own = pa.allocate_buffer(len(data))
            memoryview(own).cast("B")[:] = memoryview(data).cast("B")
            # Not a large file at once: if its upload in pieces cannot begin, pyarrow leaves an empty object.
            system = self._system(at_once=own.size <= _AT_ONCE_BYTES)
            with system.open_output_stream(self._path(key), compression=None) as stream:
                stream.write(own)

    def rename(self, key: str, target: str) -> None:
        with self._asking("rename", key):
            self._system().move(self._path(key), self._path(target))

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._asking("remove", key):
            self._system().delete_file(self._path(key))

    def sync(self, folder: str) -> None:
        pass

    def prune(self, folder: str) -> None:
        """pyarrow leaves an empty object to mark the folder, and cannot remove it without all that has come since."""

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        if isinstance(items, Sized) and len(items) <= 1:
            yield from map(work, items)
            return
        ahead: deque[Future[_Result]] = deque()
        threads = ThreadPoolExecutor(_AHEAD, "rollbook-bucket")
        try:
            for item in items:
                ahead.append(threads.submit(work, item))
                if len(ahead) == _AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def _list(self, folder: str, recursive: bool) -> list[pa.fs.FileInfo]:
        with self._asking("list", folder):
            selector = pa.fs.FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
            return list(self._system().get_file_info(selector))

    def _system(self, at_once: bool = False) -> pa.fs.FileSystem:
        """With `at_once` it writes a file in one request and not three, if this pyarrow can."""
        if (system := self._systems.get((os.getpid(), at_once))) is None:
            self._options["region"] = self._options["region"] or pa.fs.resolve_s3_region(self._bucket)
            system = self._systems[os.getpid(), at_once] = pa.fs.S3FileSystem(
                **self._options,
                **{"allow_delayed_open": True} if at_once and _takes("allow_delayed_open") else {},
                connect_timeout=_CONNECT_SECONDS,
                request_timeout=_STALL_SECONDS,
                retry_strategy=pa.fs.AwsStandardS3RetryStrategy(max_attempts=2),
            )
        return system

    @contextlib.contextmanager
    def _asking(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url(key)) from None
        except OSError as error:
            cause = _NOISE.sub("", " ".join(str(error).split())).rstrip(". ")
            remedy = next((text for pattern, text in _REFUSALS.items() if re.search(pattern, cause)), None)
            where = f" at {self._options['endpoint_override']}" if "endpoint_override" in self._options else ""
            advice = remedy or "try again, or check AWS_ENDPOINT_URL, its scheme too, and the network"
            raise StoreUnavailable(f"cannot {verb} {self.url(key)}{where} ({cause}); {advice}", bool(remedy)) from None


def _options() -> dict[str, Any]:
    """What `S3FileSystem` does not take from the environment by itself. It does find the credentials."""
    options: dict[str, Any] = {"region": _variable("AWS_REGION", "AWS_DEFAULT_REGION")}
    if endpoint := _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        if not re.fullmatch(r"https?://[^\s/@?#]+/?", endpoint):
            raise RollbookError("AWS_ENDPOINT_URL must be https://host[:port] or http://host[:port], and no more")
        parts = urlsplit(endpoint)
        options |= {"scheme": parts.scheme, "endpoint_override": parts.netloc}
        options["region"] = options["region"] or "us-east-1"
    if _takes("tls_ca_file_path") and (bundle := _variable("AWS_CA_BUNDLE")):
        if not os.path.isfile(bundle):
            raise RollbookError(f"AWS_CA_BUNDLE is {bundle}, which is no file; name a PEM file of certificates")
        options["tls_ca_file_path"] = os.path.abspath(bundle)
    return options


def _takes(option: str) -> bool:
    return option in (inspect.getdoc(pa.fs.S3FileSystem) or "")  # an extension type has no signature to ask


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
