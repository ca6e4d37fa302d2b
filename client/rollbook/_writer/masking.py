"""Finds the secrets in a plain config, by their names and by their looks. docs/configs.md has the rules."""

import enum
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

MASK = "***"
Path = tuple[Any, ...]  # the keys and indices that lead to an entry


@dataclass(frozen=True)
class Interpolated:
    """A scalar that a config library computed from `source`, such as `${oc.env:HF_TOKEN}`."""

    value: Any
    source: str


class Secret:
    """Stands for a value that its own type declares to be secret."""


class _Secrecy(enum.IntEnum):
    """What a name says of the value under it."""

    ORDINARY = 0
    TOKEN = 1  # text is secret unless it looks like a tokenizer's; a mapping is judged by its own keys
    SECRET = 2  # all text is secret, at any depth
    PASSWORD = 3  # numbers too


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These make a credential of a `key`, a `pass` or `tokens`, which otherwise are none.
_SERVICES = _words(
    "access account admin anthropic anyscale api app auth aws azure bearer bot cerebras clearml client cohere comet "
    "consumer dashscope database databricks db decryption deepinfra deepseek deploy discord encryption fireworks ftp "
    "gcp gemini github gitlab google gpg grok groq hf hmac huggingface kaggle langsmith licence license mail master "
    "minio mistral mlflow mongo moonshot mysql neptune oauth openai openrouter pg postgres private proxy redis refresh "
    "replicate root rsa runpod s3 secret sentry service signing slack smtp ssh ssl storage subscription telegram tls "
    "together user wandb webhook xai"
)
# These make a piece of a model's vocabulary of a `token`, which otherwise is a credential.
_VOCABULARY = _words(
    "act action answer assistant audio begin blank boi bos class cls delimiter done empty end eod eoi eom eos eot eow "
    "false fill first goal image img initializer last mask negative newline next no noop null obs oov pad padding per "
    "placeholder positive prefix prompt query readout register return reward sentinel sep separator sink sos special "
    "split start state step stop suffix system target task think true turn unk unknown video vision yes"
)
# A name that ends in one of these says something about a secret, and does not hold it.
_ABOUT = _words("dim dir env field file filename header len length name path prompt required size type var variable")
# These say which of several credentials a name means, as in `token_prod`.
_WHICH = _words("backup ci dev development live new old personal prod production readonly ro rw staging write")
# With one of these, a number is a setting, as in `max_password_attempts`.
_COUNTING = _words("attempts count limit max min n no num per retries timeout tries use")
_JOINED = re.compile(r"(\w+?)(keys?|pass|pwd|pw|token)")
_WORD = re.compile(r"[A-Z]{2,}s\b|[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*")
_PASSWORD = re.compile(r"pass(word|wd|phrase|code)|api ?keys?\b|(secret|access|private) ?keys?\b")
_SECRET = re.compile(r"(secrets?|\bcredentials?|\bcreds|\bauthorization|\bcookies?|(api|auth|access) ?tokens?)$")
_VOCABULARY_TEXT = re.compile(r"\s*(<.*>|\[.*\])\s*|[\W_]*", re.DOTALL)
_REFERENCE = re.compile(r"\$\{\s*(?:[\w.]+:\s*)?['\"]?([\w./\[\]-]+)")

# Each pattern starts only at a word's edge, or is bounded, so that a long text costs no more than its length.
_USER_INFO = re.compile(r"(?<=://)([^\s/:?#]{0,256})(?::(?!\d+[/?])([^\s]{1,256}?))?@(?=[^\s@/]*(?:[/\s]|$))")
# In most URLs `host:8080/a@b` is a port and a path. A database's or a broker's path has no `@`, so there it is a login.
_LOGIN_LIKE_A_PORT = re.compile(
    r"\b((?:postgres|mysql|mariadb|mssql|oracle|mongodb|redis|clickhouse|snowflake|amqp|mqtt|nats|smtp)[\w+]{0,20}"
    r"://[^\s/:?#@]{0,256}:)\d+(?=[/?])(?:(?!\?\w+=)\S){1,256}?@(?=[^\s@/]*(?:[/\s]|$))"
)
_LOGIN_WITHOUT_SCHEME = re.compile(r"(?<![\w.-])([\w.-]{1,64}:)(?!//)\S{1,256}?@(?=(?:tcp[46]?|unix)\()")  # Go's MySQL
_ASSIGNED = re.compile(
    r"(?<![\w.-])(?:(?P<flag>--[\w.-]+) +(?=[^-\s])|(?P<name>[\w.-]+)(?:['\"]? *= *|['\"] *: *|: +))"
    r"(?:(?:Bearer|Basic|Token) +)?"
)
_VALUE = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^\s&;,'\")]+)")
_KNOWN_FORMS = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
    r"|(?<=\bBearer )(?=[\w.~+/-]*\d)[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
    r"|(?<![\w-])(?:sk-(?=[\w-]*[A-Za-z0-9]{20})[\w-]+|(?:hf|gh[pousr])_[A-Za-z0-9]{30,}"
    r"|(?:github_pat_|glpat-|wandb_v1_|xox[abeprs]-)[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
)
_SECRET_IN_A_QUERY = re.compile(r"(?i)key|sig|(?:[\w-]+-)?signature")


def masked(config: Any) -> tuple[Any, list[Path]]:
    """A copy of `config` with `MASK` for each secret, and where they were. It holds no `Interpolated` or `Secret`."""
    masker = _Masker()
    copy = masker.entry(config, (), _Secrecy.ORDINARY)
    if masker.found:  # an entry may repeat a secret that only a later one gave away
        copy = masker.entry(config, (), _Secrecy.ORDINARY)
    return copy, list(masker.paths)


class _Masker:
    def __init__(self) -> None:
        self.paths: dict[Path, None] = {}
        self.found: set[str] = set()

    @cached_property
    def _of_the_environment(self) -> set[str]:
        return {text for name, text in os.environ.items() if _is_secret(text, _judge(name)) and _is_distinctive(text)}

    def entry(self, value: Any, path: Path, name: _Secrecy) -> Any:
        if isinstance(value, dict):
            return self._mapping(value, path, name)
        if isinstance(value, (list, tuple)):
            items = [self.entry(item, (*path, at), max(name, _role(value, at, path))) for at, item in enumerate(value)]
            return items if isinstance(value, list) else tuple.__new__(type(value), items)
        if isinstance(value, (set, frozenset)):
            return type(value)(self.entry(item, path, name) for item in value)
        value, source = (value.value, value.source) if isinstance(value, Interpolated) else (value, "")
        if isinstance(value, Secret) or _is_secret(value, name):
            return self._hide(value, path)
        if source:
            return self._interpolated(value, source, path)
        return self._scalar(value, path)

    def _scalar(self, value: Any, path: Path) -> Any:
        """The same value, or a copy of it without the secrets that it holds as text, bytes or an array of them."""
        if isinstance(value, np.ndarray) and value.dtype.kind in "SU":
            items = value.ravel().tolist()
            shown = [self._scalar(item, path) for item in items]
            return value if shown == items else np.array(shown).reshape(value.shape)
        if not isinstance(text := _decoded(value), str) or (rest := self._text(text, path, ())) == text:
            return value
        return rest if isinstance(value, str) else rest.encode(errors="surrogateescape")

    def _mapping(self, mapping: dict[Any, Any], path: Path, name: _Secrecy) -> dict[Any, Any]:
        inherited = _Secrecy.SECRET if name >= _Secrecy.SECRET else _Secrecy.ORDINARY
        parent = path[-1] if path and isinstance(path[-1], str) else ""
        copy: dict[Any, Any] = {}
        for key, item in mapping.items():
            own = _judge(text, parent) if isinstance(text := _decoded(key), str) else _Secrecy.ORDINARY
            if key == "value" and isinstance(label := mapping.get("name"), str):  # as Kubernetes lists variables
                own = _judge(label)
            if (shown := self._scalar(key, path)) is not key:
                key = shown
                while key in copy or key in mapping:
                    key += "*" if isinstance(key, str) else b"*"
            copy[key] = self.entry(item, (*path, key), max(own, inherited))
        return copy

    def _interpolated(self, value: Any, source: str, path: Path) -> Any:
        names = [name for name in _REFERENCE.findall(source) if _is_secret(value, _judge(name))]
        self.found.update(filter(None, map(os.environ.get, names)))
        text = self._text(value, path, self.found) if isinstance(value, str) else value
        return self._hide(value, path) if names and text == value else text

    def _text(self, text: str, path: Path, however_short: Iterable[str]) -> str:
        """`text` without the secrets inside it."""
        shown = text
        if len(text) >= 6:
            if "@" in shown:
                shown = _USER_INFO.sub(_without_password, shown)
                for login in (_LOGIN_LIKE_A_PORT, _LOGIN_WITHOUT_SCHEME):
                    shown = login.sub(rf"\1{MASK}@", shown)
            shown = _KNOWN_FORMS.sub(MASK, _without_assigned(shown))
        if len(text) >= 8:
            for secret in sorted(filter(_is_distinctive, self._of_the_environment | self.found), key=len, reverse=True):
                shown = shown.replace(secret, MASK)
        for secret in sorted(however_short, key=len, reverse=True):
            shown = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, shown)
        if shown != text:
            self.paths[path] = None
        return shown

    def _hide(self, value: Any, path: Path) -> str:
        if isinstance(text := _decoded(value), str):
            self.found.add(text)
        self.paths[path] = None
        return MASK


def _decoded(value: Any) -> Any:
    """Bytes as a text that encodes to them again, and anything else as it is."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


@lru_cache(maxsize=4096)
def _judge(name: str, parent: str = "") -> _Secrecy:
    """`parent` is the name of the mapping that holds it, which tells `wandb: {key: ...}` from `sort: {key: ...}`."""
    words = _words_of(name)
    while len(words) > 1 and words[-1] in _WHICH:
        words.pop()
    if not words or words[-1] in _ABOUT:
        return _Secrecy.ORDINARY
    last = words[-1].rstrip("0123456789")
    before = (words[:-1] or _words_of(parent) or [""])[-1]
    phrase = " ".join([*words[:-1], last])
    if _PASSWORD.search(phrase) or (last in ("pass", "pwd", "pw") and before in _SERVICES):
        return _Secrecy.PASSWORD if _COUNTING.isdisjoint(words) else _Secrecy.SECRET
    if _SECRET.search(phrase):
        return _Secrecy.SECRET
    if last in ("key", "keys", "tokens", "pat") and before in _SERVICES:
        return _Secrecy.TOKEN
    if last == "token" or phrase in ("auth", "basic auth", "pass", "pwd", "bearer", "jwt"):
        # The second form is that of `end_of_text_token`. PWD is the working directory.
        is_vocabulary = len(words) > 1 and (before in _VOCABULARY or (words[0] in _VOCABULARY and words[1] == "of"))
        return _Secrecy.ORDINARY if name == "PWD" or is_vocabulary else _Secrecy.TOKEN
    return _Secrecy.ORDINARY


def _words_of(name: str) -> list[str]:
    """The words of a name in small letters. A service and a credential that are written as one, `dbpass`, are two."""
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name[-200:])):
        joined = _JOINED.fullmatch(word)
        words += joined.groups() if joined and joined[1] in _SERVICES else [word]
    return words


def _role(items: Any, at: int, path: Path) -> _Secrecy:
    """What names an item: a named tuple's field, the flag before it, or the first of a pair in a list of pairs."""
    if fields := getattr(items, "_fields", None):
        return _judge(fields[at])
    if at and isinstance(before := items[at - 1], str):
        is_flags_value = before.startswith("--") and "=" not in before and not str(items[at]).startswith("--")
        if is_flags_value or (len(items) == 2 and path and type(path[-1]) is int and " " not in before):
            return _judge(before)
    return _Secrecy.ORDINARY


def _is_secret(value: Any, name: _Secrecy) -> bool:
    if name == _Secrecy.ORDINARY or value is None or isinstance(value, (bool, np.bool_)):
        return False
    if isinstance(value, str):
        return value not in ("", MASK) and not (name == _Secrecy.TOKEN and _VOCABULARY_TEXT.fullmatch(value))
    is_text = isinstance(value, bytes) or (isinstance(value, np.ndarray) and value.dtype.kind in "SU")
    return is_text or name == _Secrecy.PASSWORD


def _is_distinctive(secret: str) -> bool:
    """Whether it can be told in other text. The password `postgres` cannot, and neither can a credentials file."""
    return len(secret) >= (16 if secret.isalpha() else 8) and not secret.startswith(("/", "~/", "./"))


def _without_password(match: "re.Match[str]") -> str:
    user, password = match.groups()
    is_token = len(user) >= 20 and user.replace("_", "").isalnum()  # as in https://TOKEN@host
    return f"{MASK if is_token else user}{f':{MASK}' if password else ''}@"


def _without_assigned(text: str) -> str:
    """For `token=x` in a query or a connection string, `--token x` in a command, and `"token": "x"` in JSON."""
    kept, end = [], 0
    for match in _ASSIGNED.finditer(text):
        label = match["flag"] or match["name"]
        in_query = text[max(match.start() - 1, 0) : match.start()] in ("?", "&")
        name = _Secrecy.SECRET if in_query and _SECRET_IN_A_QUERY.fullmatch(label) else _judge(label)
        if name and match.start() >= end and (value := _VALUE.match(text, match.end())):
            group = value.lastindex or 0
            is_bare_setting = group == 3 and value[3].lower() in ("true", "false", "none", "null")
            if _is_secret(value[group], name) and not is_bare_setting:
                kept += [text[end : value.start(group)], MASK]
                end = value.end(group)
    return "".join([*kept, text[end:]])
