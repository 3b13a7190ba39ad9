"""Who may connect: the address that the daemon listens on, TLS and tokens."""

import errno
import hmac
import ipaddress
import socket
import ssl
from pathlib import Path
from typing import Any

import grpc

from evictd.config import Config
from evictd.daemon.handshakes import Handshakes
from evictd.job.refusals import Code, Refusal
from evictd_core.errors import InputError
from evictd_proto.channel import read_secret, read_token

Context = grpc.aio.ServicerContext[Any, Any]


class Tokens:
    """Once the daemon asks anything of its clients, calls that change the job need the operator's token."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.reload()

    def reload(self) -> None:
        files = self._config.token_file, self._config.operator_token_file
        worker, operator = (f"Bearer {read_token(file)}".encode() if file else None for file in files)
        if worker and worker == operator:
            raise InputError(
                "token_file and operator_token_file hold the same token; give operators their own"
            )
        self._worker, self._operator = worker, operator

    def check(self, context: Context, *, changes: bool) -> None:
        if not (self._worker or (changes and (self._operator or self._config.tls_client_ca))):
            return
        given = next(
            (value for key, value in context.invocation_metadata() or () if key == "authorization"), ""
        )
        given = given.encode() if isinstance(given, str) else given
        if self._operator and hmac.compare_digest(given, self._operator):
            return
        if self._worker and not hmac.compare_digest(given, self._worker):
            raise Refusal(Code.UNAUTHENTICATED, "the token is wrong" if given else "a token is needed")
        if changes:
            lack = "" if self._operator else ", and the daemon has no operator_token_file"
            raise Refusal(Code.PERMISSION_DENIED, f"this call needs the operator's token{lack}")


def split_address(key: str, address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise InputError(f"{key}: {address!r} is not an address; write HOST:PORT, such as 127.0.0.1:7451")
    return host.strip("[]") or "0.0.0.0", int(port)


def cannot_listen(key: str, address: str, error: OSError) -> InputError:
    if error.errno == errno.EADDRINUSE:
        flag = key.replace("_", "-")
        return InputError(
            f"{address} is in use, perhaps by another evictd; stop that, or choose another --{flag}"
        )
    return InputError(f"{key}: cannot listen on {address}: {error.strerror or error}")


def listen(server: grpc.aio.Server, config: Config, handshakes: Handshakes) -> str:
    """Open the gRPC port. Returns its address, with the port that it got."""
    address, credentials = config.listen, _server_credentials(config, handshakes)
    try:
        if address.startswith("unix:"):
            _check_socket_is_free(Path(address.removeprefix("unix:").removeprefix("//")))
        else:
            host, port = split_address("listen", address)
            _check_port(host, port, config)
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        port = (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
    except OSError as error:
        raise cannot_listen("listen", address, error) from None
    except RuntimeError:
        raise InputError(f"listen: cannot listen on {address}") from None
    return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


def _check_port(host: str, port: int, config: Config) -> None:
    """gRPC gives no reason when it cannot bind, and is content with one address of several; so try them first."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    loopback = all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
    protected = config.tls_cert and (config.token_file or config.tls_client_ca)
    if not (loopback or protected or config.insecure):
        raise InputError(
            f"listen: {config.listen} can be reached from other hosts; protect it with --tls-cert and --tls-key, "
            "plus --token-file or --tls-client-ca, or pass --insecure"
        )
    for family, kind, _, _, address in found:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE or len(found) == 1:
                raise


def _check_socket_is_free(path: Path) -> None:
    """gRPC would unlink a live daemon's socket and take its place."""
    if not path.parent.is_dir():
        raise OSError(errno.ENOENT, f"there is no folder {path.parent}")
    if path.exists() and not path.is_socket():
        raise OSError(errno.EEXIST, "a file that is no socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise OSError(errno.EADDRINUSE, "in use")


def _server_credentials(config: Config, handshakes: Handshakes) -> grpc.ServerCredentials | None:
    if not (config.tls_cert or config.tls_key or config.tls_client_ca):
        return None
    if not (config.tls_cert and config.tls_key):
        raise InputError("TLS needs both tls_cert and tls_key")
    pair = read_secret(config.tls_key, "TLS key"), read_secret(config.tls_cert, "TLS certificate")
    client_ca = read_secret(config.tls_client_ca, "client authority") if config.tls_client_ca else None
    # gRPC would only fail to bind, so let the standard library find what is wrong with the files.
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        trial.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{config.tls_cert} and {config.tls_key} are not a PEM certificate and its unencrypted key"
        ) from None
    try:
        if config.tls_client_ca:
            trial.load_verify_locations(config.tls_client_ca)
    except ssl.SSLError:
        raise InputError(f"{config.tls_client_ca} holds no PEM certificate") from None
    certificate = grpc.ssl_server_certificate_configuration([pair], client_ca)
    return handshakes.credentials(certificate, mutual=client_ca is not None)
