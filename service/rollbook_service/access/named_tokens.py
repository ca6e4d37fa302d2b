"""The tokens that a store keeps: a file for each, with the hash of its secret and never the secret."""

import hashlib
import secrets
from collections.abc import Iterator

from rollbook._base import limits
from rollbook._base.errors import BadQuery, Damaged
from rollbook._base.times import now_micros
from rollbook._reading.stored_run import listed
from rollbook._store.store import Store, path_name
from rollbook.v1.tokens_pb2 import Token
from rollbook_service.access.callers import ROLES

FOLDER = "_tokens"
PREFIX = "rb_"  # of each secret
_MOST_PROJECTS = 1000


def digest(secret: str) -> str:
    """A secret is random and long, so a quick hash guards it."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def token_keys(store: Store) -> dict[str, object]:
    """Each with something that changes when its file does."""
    return {key: info for key, info in store.files.walk(FOLDER).items() if key.endswith(".json") and "/." not in key}


def create(store: Store, wanted: Token) -> str:
    """Returns the secret. A name that was revoked can be used again, and is then the same user."""
    names = [wanted.name, *wanted.projects]
    if not all(0 < len(name.encode()) <= limits.NAME_BYTES for name in names) or len(wanted.projects) > _MOST_PROJECTS:
        raise BadQuery(
            f"a name must have 1 to {limits.NAME_BYTES:,} bytes, and a token at most {_MOST_PROJECTS:,} projects"
        )
    if wanted.name != wanted.name.strip() or not wanted.name.isprintable():
        raise BadQuery(
            f"{wanted.name!r} would pass for another name; leave out outer spaces and unprintable characters"
        )
    if wanted.role not in ROLES.values():
        raise BadQuery(f"a token's role must be one of {', '.join(ROLES)}")
    if any(token.name == wanted.name for token in valid(store)):
        raise BadQuery(f"there is a token {wanted.name!r} already; to replace it, revoke it first")
    secret = f"{PREFIX}{secrets.token_hex(24)}"
    token = Token(name=wanted.name, role=wanted.role, projects=sorted(set(wanted.projects)), sha256=digest(secret))
    token.created_at_micros = now_micros()
    store.upgrade()
    store.write_message(_key(token.name), token, shared=True)
    return secret


def valid(store: Store) -> Iterator[Token]:
    """In order of name, and without their hashes."""
    found = filter(None, store.files.map(lambda key: read(store, key), token_keys(store)))
    for token in sorted(found, key=lambda token: token.name):
        if not token.revoked_at_micros:
            token.ClearField("sha256")
            yield token


def revoke(store: Store, name: str) -> None:
    """Its file stays, so that a store whose last token is revoked is not open to everybody."""
    if (token := read(store, _key(name))) is None or token.revoked_at_micros:
        names = [token.name for token in valid(store)]
        raise BadQuery(f"there is no token {name!r}; there {f'are {listed(names)}' if names else 'is none'}")
    token.revoked_at_micros = now_micros()
    store.write_message(_key(name), token, shared=True)


def read(store: Store, key: str) -> Token | None:
    """None for one that is gone or damaged, which admits nobody and can be created again."""
    try:
        token = store.read_message(key, Token())
    except Damaged:
        return None
    return token if token is not None and token.name and token.role in ROLES.values() else None


def _key(name: str) -> str:
    return f"{FOLDER}/{path_name(name)}.json"
