"""The address that the daemon listens on, and whether it is safe to."""

import errno
import ipaddress
import socket
from pathlib import Path

import grpc

from evictd.config import Config
from evictd_core.errors import InputError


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


def listen(server: grpc.aio.Server, config: Config, credentials: grpc.ServerCredentials | None) -> str:
    """Open the gRPC port. Returns its address, with the port that it got."""
    address = config.listen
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
