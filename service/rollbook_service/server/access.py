"""Who may do what: the tokens, and what counts as this machine."""

import hashlib
import hmac
import ipaddress


class Tokens:
    """Judges `authorization` headers. It compares digests, so the time taken tells nothing of a token's length."""

    def __init__(self, token: str | None, admin_token: str | None) -> None:
        self._user, self._admin = (_digest(f"Bearer {text}") if text else b"" for text in (token, admin_token))

    @property
    def has_admin(self) -> bool:
        return bool(self._admin)

    def is_admin(self, header: str | bytes) -> bool:
        return hmac.compare_digest(_digest(header), self._admin)

    def refusal(self, header: str | bytes) -> str | None:
        """Why the header does not let its sender record and read, if it does not."""
        if hmac.compare_digest(_digest(header), self._user) | self.is_admin(header) or not self._user:
            return None
        return "the token is wrong" if header else "the server wants a token"

    def signature(self, text: str) -> str:
        """What only a holder of the token can say of `text`."""
        return hmac.new(self._user, text.encode(errors="replace"), "sha256").hexdigest()


def _digest(header: str | bytes) -> bytes:
    return hashlib.sha256(header.encode(errors="replace") if isinstance(header, str) else header).digest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
