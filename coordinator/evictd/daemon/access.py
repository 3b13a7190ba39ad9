"""Who may call: a client's token and certificate, against those that the daemon takes now."""

from typing import TYPE_CHECKING, Any

import grpc

from evictd.config import Config
from evictd.daemon.tokens import Tokens, token_of
from evictd_core.errors import InputError

if TYPE_CHECKING:
    from evictd.daemon.certificates import Certificates

Context = grpc.aio.ServicerContext[Any, Any]


class Access:
    def __init__(self, config: Config) -> None:
        self.tokens, self.certificates = Tokens(config), _certificates(config)

    def check(self, context: Context, *, changes: bool) -> None:
        """Raises a Refusal."""
        if self.certificates and self.certificates.has_dropped_an_authority:
            shown = context.auth_context()
            pems = *shown.get("x509_pem_cert", ()), *shown.get("x509_pem_cert_chain", ())
            self.certificates.check_client(b"".join(pems))
        self.tokens.check(token_of(context), changes=changes)


def _certificates(config: Config) -> "Certificates | None":
    if not (config.tls_cert or config.tls_key or config.tls_client_ca):
        return None
    if not (config.tls_cert and config.tls_key):
        raise InputError("TLS needs both tls_cert and tls_key")
    from evictd.daemon.certificates import Certificates  # its library costs memory that only TLS should pay

    return Certificates(config.tls_cert, config.tls_key, config.tls_client_ca)
