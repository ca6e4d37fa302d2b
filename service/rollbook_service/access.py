"""Who may do what: the tokens, the certificate, and what counts as this machine."""

import hashlib
import hmac
import ipaddress
import ssl
from pathlib import Path

import grpc

from rollbook._base.errors import RollbookError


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


def tls_credentials(cert: Path | None, key: Path | None) -> grpc.ServerCredentials | None:
    """None if there is neither file.

    Raises:
        RollbookError: The files cannot serve, which gRPC would report only as a failure to listen.
    """
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise RollbookError("TLS needs both --tls-cert and --tls-key; pass both, or neither")
    chain, secret = _read_pem(cert, "--tls-cert", "CERTIFICATE"), _read_pem(key, "--tls-key", "PRIVATE KEY")

    def no_password() -> str:
        raise RollbookError(f"--tls-key {key} is encrypted; pass a key that needs no password")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, no_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise RollbookError(
                f"--tls-key {key} is not the key of {cert}; pass a pair that belongs together"
            ) from None
        cause = (error.reason or "damaged PEM").lower().replace("_", " ")
        raise RollbookError(f"--tls-cert {cert} and --tls-key {key} cannot be used ({cause}); replace them") from None
    return grpc.ssl_server_credentials([(secret, chain)])


def read_authorities(path: Path, flag: str) -> str:
    """The certificates in a PEM file, to trust."""
    text = _read_pem(path, flag, "CERTIFICATE").decode("ascii", "ignore")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise RollbookError(f"{flag} {path} holds a damaged certificate; replace it") from None
    return text


def _read_pem(path: Path, flag: str, label: str) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise RollbookError(f"{flag} {path} cannot be read ({error.strerror}); check the path") from None
    if f"{label}-----".encode() not in data:
        raise RollbookError(f"{flag} {path} holds no {label.lower()}; pass a PEM file that does")
    return data


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
