"""How a client, worker or operator, reaches a coordinator."""

import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import grpc

from evictd_core.errors import InputError
from evictd_proto import DEFAULT_ADDRESS as DEFAULT_ADDRESS
from evictd_proto import PROTOCOL as PROTOCOL

CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture even localhost
    ("grpc.use_local_subchannel_pool", 1),  # a new channel must not inherit an old one's backoff
    ("grpc.min_reconnect_backoff_ms", 3000),  # despite its name, how long one attempt to connect may take
    ("grpc.max_reconnect_backoff_ms", 3000),  # the default grows to two minutes
    ("grpc.keepalive_time_ms", 2000),  # with the timeout, notices a dead connection within 4 s
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.bdp_probe", 0),  # messages are small, and each would bring a ping to size the window
    ("grpc.max_receive_message_length", 256 * 2**20),
)


def read_secret(path: str | Path, what: str) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    if not content:  # as for a moment while it is rewritten; gRPC aborts the process on an empty key
        raise InputError(f"the {what} {path} is empty")
    return content


def read_tokens(path: str | Path) -> list[str]:
    """The token in a file, or the two during a rotation, less what an editor added."""
    raw = read_secret(path, "token file")
    encoding = "utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    lines = re.split(r"[\r\n]", raw.decode(encoding, errors="replace"))
    tokens = [token for line in lines if (token := line.strip())]
    if len(tokens) not in (1, 2) or not all(
        len(t) <= 4096 and t.isascii() and t.isprintable() for t in tokens
    ):
        raise InputError(
            f"the token file {path} must hold one line of 1 to 4,096 printable ASCII characters, "
            "or two such lines during a rotation"
        )
    # A comment or a title must never become a token that lets people in.
    if len(tokens) == 2 and any(" " in token or token.startswith("#") for token in tokens):
        raise InputError(
            f"the token file {path} has two lines, and one has a space or begins with #; it takes no comments"
        )
    return tokens


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """Files that prove who is who. They are read at each connection, so they can be rotated."""

    token_file: str | Path | None = None
    """Of two tokens, the first is presented."""
    tls_ca: str | Path | None = None
    """The authority that signed the daemon's certificate. Giving it turns TLS on."""
    client_cert: str | Path | None = None
    client_key: str | Path | None = None

    def __post_init__(self) -> None:
        if bool(self.client_cert) != bool(self.client_key) or (self.client_cert and not self.tls_ca):
            raise InputError("mutual TLS needs all three of tls_ca, client_cert and client_key")

    @classmethod
    def from_environment(cls) -> Self:
        """From EVICTD_TOKEN_FILE, EVICTD_TLS_CA, EVICTD_CLIENT_CERT and EVICTD_CLIENT_KEY."""
        return cls(**{f.name: os.environ.get(f"EVICTD_{f.name.upper()}") or None for f in fields(cls)})

    def check(self) -> None:
        """Raise InputError if a file cannot be read."""
        self.metadata()
        self._tls()

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {read_tokens(self.token_file)[0]}"),) if self.token_file else ()

    def open_channel(self, address: str) -> grpc.Channel:
        tls = self._tls()
        return (
            grpc.secure_channel(address, tls, CHANNEL_OPTIONS)
            if tls
            else grpc.insecure_channel(address, CHANNEL_OPTIONS)
        )

    def _tls(self) -> grpc.ChannelCredentials | None:
        if not self.tls_ca:
            return None
        return grpc.ssl_channel_credentials(
            read_secret(self.tls_ca, "certificate authority"),
            read_secret(self.client_key, "client key") if self.client_key else None,
            read_secret(self.client_cert, "client certificate") if self.client_cert else None,
        )
