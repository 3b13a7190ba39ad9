"""The daemon's TLS files: checking them, and handing gRPC new ones while it runs."""

import contextlib
import re
import ssl
import warnings
from collections import deque
from datetime import UTC, datetime
from typing import NamedTuple

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from evictd.job.refusals import Code, Refusal
from evictd_core.errors import InputError
from evictd_proto.channel import read_secret

_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")
_LONGEST_CHAIN = 10


class _Contents(NamedTuple):
    key: bytes
    chain: bytes
    authorities: bytes | None


class Certificates:
    def __init__(self, cert: str, key: str, client_ca: str | None) -> None:
        self.files = self._cert, self._key, self._client_ca = cert, key, client_ca
        self._unserved: deque[grpc.ServerCertificateConfiguration] = deque(maxlen=1)
        self._ever_trusted: set[x509.Certificate] = set()
        self.initial = self._adopt(self._checked())

    @property
    def expiry(self) -> datetime | None:
        """When connections begin to fail: with the first of the chain to expire, or the last client authority."""
        ends = [each.not_valid_after_utc for each in self._chain]
        if self._authorities:
            ends.append(max(each.not_valid_after_utc for each in self._authorities))
        return min(ends, default=None)

    @property
    def has_dropped_an_authority(self) -> bool:
        return len(self._ever_trusted) > len(self._authorities)

    def reload(self) -> dict[str, object]:
        """Returns what has changed, for the log. Raises InputError, and changes nothing, if the files are bad."""
        if (contents := self._checked()) == self._contents:
            return {}
        if contents.chain != self._contents.chain:
            _check_clients_can_accept(self._cert, _parsed(contents.chain))
        self._unserved.append(self._adopt(contents))
        return {
            "serial": f"{self._chain[0].serial_number:X}" if self._chain else None,
            "expires": self.expiry and self.expiry.isoformat(),
            "client_authorities": len(self._authorities),
        }

    def take_unserved(self) -> grpc.ServerCertificateConfiguration | None:
        """Runs on gRPC's threads, before each handshake. With None, gRPC keeps what it has."""
        try:
            return self._unserved.pop()
        except IndexError:
            return None

    def check_client(self, pem: bytes) -> None:
        """gRPC judges a client only at its handshake, and a connection can outlive its authority.

        `pem` is the client's certificate, followed by any that it sent along.
        """
        sent = _parsed(pem)
        reached = sent[:1]
        for _ in range(_LONGEST_CHAIN):
            if any(_is_issued_by(one, authority) for one in reached for authority in self._authorities):
                return
            reached = [other for other in sent if any(_is_issued_by(one, other) for one in reached)]
        raise Refusal(Code.UNAUTHENTICATED, "the authority of the client certificate is no longer trusted")

    def _adopt(self, contents: _Contents) -> grpc.ServerCertificateConfiguration:
        self._contents, self._chain = contents, _parsed(contents.chain)
        self._authorities = set(_parsed(contents.authorities or b""))
        self._ever_trusted |= self._authorities
        pair = contents.key, contents.chain
        return grpc.ssl_server_certificate_configuration([pair], contents.authorities)

    def _read(self) -> _Contents:
        authorities = read_secret(self._client_ca, "client authority") if self._client_ca else None
        return _Contents(
            read_secret(self._key, "TLS key"), read_secret(self._cert, "TLS certificate"), authorities
        )

    def _checked(self) -> _Contents:
        """gRPC would only fail to bind, or keep its old files without a word, so let the standard library judge."""
        contents, trial = self._read(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            trial.load_cert_chain(self._cert, self._key, password="")
        except OSError:
            raise InputError(
                f"{self._cert} and {self._key} are not a PEM certificate and its unencrypted key"
            ) from None
        try:
            if self._client_ca:
                trial.load_verify_locations(self._client_ca)
        except OSError:
            raise InputError(f"{self._client_ca} holds no PEM certificate, or half of one") from None
        if self._read() != contents:
            raise InputError("the TLS files changed while they were read")
        return contents


def _check_clients_can_accept(path: str, chain: list[x509.Certificate]) -> None:
    """A certificate that works is not given up for one that cannot."""
    now = datetime.now(UTC)
    for leaf in chain[:1]:
        if now > leaf.not_valid_after_utc:
            raise InputError(f"{path} expired at {leaf.not_valid_after_utc.isoformat()}")
        if now < leaf.not_valid_before_utc:
            raise InputError(f"{path} is not valid before {leaf.not_valid_before_utc.isoformat()}")
        with contextlib.suppress(UnsupportedAlgorithm, ValueError):
            key = leaf.public_key()
            curve = key.curve.name if isinstance(key, ec.EllipticCurvePublicKey) else ""
            if isinstance(key, rsa.RSAPublicKey) or curve in ("secp256r1", "secp384r1"):
                return
        raise InputError(f"{path} has a kind of key that gRPC's clients refuse; use RSA, P-256 or P-384")


def _parsed(pem: bytes) -> list[x509.Certificate]:
    """One by one, since a bundle may hold an old certificate that OpenSSL takes and this parser does not."""
    found = []
    for block in _PEM_CERTIFICATE.findall(pem):
        with contextlib.suppress(ValueError, x509.InvalidVersion), warnings.catch_warnings(action="ignore"):
            found.append(x509.load_pem_x509_certificate(block))
    return found


def _is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    with contextlib.suppress(ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        certificate.verify_directly_issued_by(issuer)
        return True
    return certificate == issuer
