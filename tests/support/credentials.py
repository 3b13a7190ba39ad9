"""Certificates and tokens, good and bad."""

from datetime import datetime
from types import SimpleNamespace

import trustme

WORKER_TOKEN, OPERATOR_TOKEN = "worker-5ecret", "operator-5ecret"


def make_files(folder):
    """Each file's path as an attribute, and as `tls` the flags of a daemon that `ca` vouches for."""
    authority, stranger = trustme.CA(), trustme.CA()
    pems = {"ca": authority.cert_pem, "stranger_ca": stranger.cert_pem}
    for name, issued in {
        "server": authority.issue_cert("127.0.0.1", "localhost"),
        "client": authority.issue_cert("127.0.0.1"),
        "stranger": stranger.issue_cert("127.0.0.1"),
        "expired": authority.issue_cert("127.0.0.1", not_after=datetime(2020, 1, 1)),
        "misnamed": authority.issue_cert("another-name"),
    }.items():
        pems |= {f"{name}_cert": issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    contents = {name: pem.bytes() for name, pem in pems.items()}
    contents |= {
        "worker": f"{WORKER_TOKEN}\r\n".encode("utf-8-sig"),
        "operator": OPERATOR_TOKEN.encode(),
        "wrong": b"guess",
    }
    paths = SimpleNamespace()
    for name, content in contents.items():
        setattr(paths, name, folder / name)
        (folder / name).write_bytes(content)
    paths.tls = ("--tls-cert", paths.server_cert, "--tls-key", paths.server_key)
    return paths
