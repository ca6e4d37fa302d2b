"""Reads the certificates that a server presents to its clients, and those that it trusts in other replicas."""

import ssl
from pathlib import Path

import grpc

from rollbook._base.errors import RollbookError
from rollbook_service.replicas.peers import Peers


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


def peers_of(token: str | None, tls_cert: Path | None, peer_ca: Path | None, peer_name: str | None) -> Peers:
    """Return the client with which this server calls the other replicas."""
    if tls_cert is None:
        if peer_ca or peer_name:
            raise RollbookError("--peer-ca and --peer-name are for TLS; pass --tls-cert and --tls-key too, or neither")
        return Peers(token)
    trusted = _read_authorities(peer_ca, "--peer-ca") if peer_ca else _read_authorities(tls_cert, "--tls-cert")
    return Peers(token, trusted, peer_name)


def _read_authorities(path: Path, flag: str) -> str:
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
