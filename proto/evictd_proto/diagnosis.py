"""Why a coordinator cannot be reached.

Of most trouble with TLS, gRPC says only "Socket closed", or words that change between its releases. So the same
address is tried with the standard library. That probe always verifies, sends no token, and makes no call.
"""

import socket
import ssl
import threading
from contextlib import suppress
from typing import NamedTuple

from evictd_proto.channel import Credentials

PROBE_TIMEOUT = 2.0
NO_ANSWER = "it does not answer"
_WRONG_NAME = "its TLS certificate is for another name than the one in the address"

# OpenSSL's X509_V_ERR_ codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_NAMES = 9, 10, (62, 64)


class Diagnosis(NamedTuple):
    cause: str
    lasting: bool = False
    """Whether somebody has to mend it. A daemon that is merely not up yet needs no mending."""


def diagnose(address: str, credentials: Credentials, details: str, *, flags: bool = False) -> Diagnosis:
    """Explain the `details` of an UNAVAILABLE status, within PROBE_TIMEOUT.

    The advice names environment variables, or with `flags` the command line's options.
    """
    last_error = details.rpartition("last error: ")[2]
    lowered = last_error.lower()
    if "connection refused" in lowered or "no such file" in lowered:
        return Diagnosis("nothing listens there; is `evictd serve` running?")
    if any(words in lowered for words in ("resolving", "resolution", "dns server", "lookup failed")):
        return Diagnosis("that is not a known HOST:PORT")
    if "timed out" in lowered or "timeout" in lowered:
        return Diagnosis(NO_ANSWER)
    if "hostname verification" in lowered or "not in peer certificate" in lowered:
        return Diagnosis(_WRONG_NAME, lasting=True)
    found: list[Diagnosis] = []

    def probe() -> None:
        with suppress(OSError, ValueError):
            if cause := _tls_problem(address, credentials, flags=flags):
                found.append(Diagnosis(cause, lasting=True))

    # On a thread, since no timeout bounds the lookup of a name.
    thread = threading.Thread(target=probe, name="evictd-probe", daemon=True)
    thread.start()
    thread.join(PROBE_TIMEOUT)
    return found[0] if found else Diagnosis(last_error)


def _tls_problem(address: str, credentials: Credentials, *, flags: bool) -> str | None:
    def advice(*names: str) -> str:
        if flags:
            return "give " + " and ".join(f"--{name.replace('_', '-')}" for name in names)
        return "set " + " and ".join(f"EVICTD_{name.upper()}" for name in names)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # never blame a chain that gRPC may have accepted
    if problem := _load_files(context, credentials):
        return problem
    try:
        # A daemon that dies in mid-probe hangs up too, but it does not do so twice.
        if _is_greeted(address, context) or _is_greeted(address, context):
            return None
    except ssl.SSLCertVerificationError as error:
        if not credentials.tls_ca:
            return f"it uses TLS, and this client does not; {advice('tls_ca')}"
        return _certificate_problem(error, credentials)
    except ssl.SSLError as error:
        if credentials.tls_ca and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return f"it does not use TLS, but this client was given the authority {credentials.tls_ca}"
        return None
    if credentials.client_cert:
        return (
            f"it refuses the client certificate {credentials.client_cert}, "
            "which has expired or is not from its tls_client_ca"
        )
    return f"it needs a client certificate; {advice('client_cert', 'client_key')}"


def _load_files(context: ssl.SSLContext, credentials: Credentials) -> str | None:
    """Returns what is wrong with the client's own files, if anything."""
    try:
        if credentials.tls_ca:
            context.load_verify_locations(credentials.tls_ca)
    except ssl.SSLError:
        return f"{credentials.tls_ca} holds no PEM certificate"
    try:
        if credentials.client_cert:
            context.load_cert_chain(credentials.client_cert, credentials.client_key, password="")
    except ssl.SSLError:
        files = f"{credentials.client_cert} and {credentials.client_key}"
        return f"{files} are not a PEM certificate and its unencrypted key"
    return None


def _certificate_problem(error: ssl.SSLCertVerificationError, credentials: Credentials) -> str:
    if error.verify_code == _EXPIRED:
        return "its TLS certificate has expired, or that of its authority"
    if error.verify_code == _NOT_YET_VALID:
        return "its TLS certificate is not valid yet; check the clocks"
    if error.verify_code in _WRONG_NAMES:
        return _WRONG_NAME
    return (
        f"its TLS certificate is not trusted ({error.verify_message}); "
        f"check the certificates in {credentials.tls_ca}"
    )


def _is_greeted(address: str, context: ssl.SSLContext) -> bool:
    """Under TLS 1.3, a server judges the client's certificate only after the client's handshake has ended.

    Then it either sends HTTP/2's settings or hangs up.
    """
    host, _ = _host_and_port(address)
    with _connect(address) as plain, context.wrap_socket(plain, server_hostname=host) as secure:
        try:
            return bool(secure.recv(1))
        except (ssl.SSLError, ConnectionResetError):
            return False


def _connect(address: str) -> socket.socket:
    if not address.startswith("unix:"):
        return socket.create_connection(_host_and_port(address), PROBE_TIMEOUT)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PROBE_TIMEOUT)
        connection.connect(address.removeprefix("unix:").removeprefix("//"))
        return connection.dup()


def _host_and_port(address: str) -> tuple[str, int]:
    """As gRPC reads it. Raises ValueError for its rarer forms, which are better not probed than guessed at."""
    if address.startswith("unix:"):
        return "localhost", 0
    host, _, port = address.removeprefix("dns:///").rpartition(":")
    if not host or "/" in host or (":" in host and not host.startswith("[")):
        raise ValueError(address)
    return host.strip("[]"), int(port)
