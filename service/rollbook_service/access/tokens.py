"""A server's view of all tokens: those of its own flags, and those that the store keeps."""

import asyncio
import contextlib
import hmac
import threading
import time
from collections.abc import Iterator

from rollbook._base.errors import RollbookError
from rollbook._store.store import Store
from rollbook.v1.tokens_pb2 import Token
from rollbook_service.access import named_tokens
from rollbook_service.access.callers import ADMIN, METRICS, UNCHECKED, WRITE, Caller
from rollbook_service.access.named_tokens import digest

_NOTE = "tokens"  # an empty file in the journal's folder, once the bucket has had a named token
_REFRESH_SECONDS = 3.0
_SOONEST_SECONDS = 0.25  # between two looks at the store, however many unknown tokens come
_NEWS_SECONDS = 2.0  # the longest that an unknown token waits for the next look
_SAME_TICK_SECONDS = 5.0  # a file that is this new may change again, and still have its size and its time


class Unknown(Exception):
    """A caller has no valid token."""


class NotYetKnown(Exception):
    """The store does not answer, and may have the token."""


class Tokens:
    """It looks tokens up by their hashes, so the time taken tells nothing of a secret."""

    def __init__(
        self,
        token: str | None,
        admin_token: str | None,
        metrics_token: str | None = None,
        *,
        is_open: bool | None = None,
    ) -> None:
        """Without `token`, `is_open` says whether a caller needs none. With None, until some have names."""
        flags = ((metrics_token, METRICS), (token, WRITE), (admin_token, ADMIN))
        self._own = {digest(secret): Caller(role, digest=digest(secret)) for secret, role in flags if secret}
        self._key = digest(f"Signed by {token or admin_token or ''}").encode()
        self._is_open = False if token else is_open
        self._named: dict[str, Caller] = {}
        self._files: dict[str, tuple[object, float, Token | None]] = {}  # by key: its state, since when, and its token
        self._store: Store | None = None
        self._has_named = False
        self._refreshing = threading.Lock()
        self._woken = threading.Event()
        self._looked_at = 0.0  # when the last look that has ended began

    @property
    def has_named(self) -> bool:
        """Whether the store has ever had a named token. It holds through a restart while a bucket is away."""
        return self._has_named

    def identify(self, secret: str) -> Caller:
        """Raises `Unknown`."""
        return self.by_digest(digest(secret) if secret else "")

    async def identify_anew(self, secret: str) -> Caller:
        """As `identify`. Another replica may have made the token just now, so it looks before it refuses."""
        asked_at = time.monotonic()
        if secret.startswith(named_tokens.PREFIX) and self._store is not None:
            while digest(secret) not in self._own | self._named and self._looked_at < asked_at:
                if time.monotonic() > asked_at + _NEWS_SECONDS:
                    raise NotYetKnown("the store does not answer, so the token cannot be checked")
                self._woken.set()
                await asyncio.sleep(0.02)
        return self.identify(secret)

    def by_digest(self, known: str) -> Caller:
        if (caller := self._own.get(known) or self._named.get(known)) is not None:
            return caller
        # A named token that is mistyped or revoked must not pass for the shared one.
        if (self._is_open and not known) if self.has_named else self._is_open is not False:
            return UNCHECKED
        raise Unknown("the token is wrong, or has been revoked" if known else "the server wants a token")

    def signature(self, text: str, caller: Caller | None = None) -> str:
        """What only a server with these flags can say of `text`, and of that caller's token."""
        signed = f"{caller.digest if caller else ''} {text}"
        return hmac.new(self._key, signed.encode(errors="replace"), "sha256").hexdigest()

    def callers(self) -> list[Caller]:
        return [*self._own.values(), *self._named.values()]

    @contextlib.contextmanager
    def following(self, store: Store) -> Iterator[None]:
        """Keep up with the store's tokens. Entering and leaving may wait for a bucket."""
        self._store, stopped = store, threading.Event()

        def follow() -> None:
            while not stopped.wait(_SOONEST_SECONDS):
                self._woken.wait(_REFRESH_SECONDS - _SOONEST_SECONDS)
                self._woken.clear()
                if not stopped.is_set():
                    self.refresh()

        self._has_named = store.files.is_remote and (store.journal / _NOTE).exists()
        self.refresh()
        (thread := threading.Thread(target=follow, name="rollbook-tokens", daemon=True)).start()
        try:
            yield
        finally:
            stopped.set()
            self._woken.set()
            thread.join()

    def refresh(self) -> None:
        """While the store does not answer, the tokens stay as they were."""
        assert self._store is not None
        with self._refreshing, contextlib.suppress(RollbookError, OSError):
            began, files = time.monotonic(), {}
            for key, state in named_tokens.token_keys(self._store).items():
                known, since, token = self._files.get(key, (None, began, None))
                since = since if known == state else began
                if known != state or self._looked_at < since + _SAME_TICK_SECONDS:
                    token = named_tokens.read(self._store, key)
                files[key] = state, since, token
            is_first = bool(files) and not self._has_named
            self._has_named |= is_first  # before any caller can see the tokens
            self._named = {
                token.sha256: Caller(token.role, token.name, frozenset(token.projects) or None, token.sha256)
                for _, _, token in files.values()
                if token is not None and token.sha256 and not token.revoked_at_micros
            }
            self._files, self._looked_at = files, began
            if is_first and self._store.files.is_remote:
                self._store.disk.put(self._store.journal / _NOTE, b"")


def bearer(header: str | bytes) -> str:
    """The secret in an `authorization` header. Any other text stands for a wrong one."""
    text = header.decode(errors="replace") if isinstance(header, bytes) else header
    return text.removeprefix("Bearer ") if text.startswith("Bearer ") else text and f"\0{text}"
