"""Tokens and certificates change under a running job."""

import signal
import ssl
from datetime import UTC, datetime, timedelta

import grpc
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from evictd.daemon.certificates import Certificates
from evictd_core.errors import InputError
from evictd_proto.channel import Credentials, read_tokens
from evictd_proto.v1 import operator_pb2 as operator
from evictd_proto.v1.operator_pb2_grpc import OperatorServiceStub
from evictd_worker import Agent
from tests.end_to_end.test_access import CHANGE, READ, may
from tests.support.daemon import Daemon
from tests.support.secrets import Secret, pair
from tests.support.waiting import wait_until

EXPIRY = "evictd_certificate_expiry_timestamp_seconds"


def logged(daemon, event, change, *, hang_up=True, saying=""):
    """The line that a change to the files brings."""
    earlier = len(daemon.events(event))
    change()
    if hang_up:
        daemon.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: [e for e in daemon.events(event)[earlier:] if saying in str(e)], event)[0]


def test_tokens_overlap_and_a_removed_one_ends_its_streams(tmp_path, caplog):
    own = Secret(tmp_path / "daemon", token="old-5ecret", operator="first-5ecret")
    theirs = Secret(tmp_path / "workers", stale="old-5ecret", fresh="old-5ecret", operator="first-5ecret")
    flags = "--memory-target", "1MiB", "--token-file", own.token, "--operator-token-file", own.operator

    def join(rank, file):
        return Agent(
            [],
            daemon.address,
            rank=rank,
            world_size=3,
            credentials=Credentials(token_file=file),
            start_timeout=0,
        )

    with (
        Daemon(*flags, credentials=Credentials(token_file=theirs.operator)) as daemon,
        daemon.client() as watching,
        join(0, theirs.stale) as stale,
        join(1, theirs.fresh),
    ):
        wait_until(lambda: watching.status().ranks["live"] == 2, "both ranks")
        both = logged(
            daemon, "tokens_rotated", lambda: own.update(token="new-5ecret\r\nold-5ecret\r\n"), hang_up=False
        )
        assert (both["workers"], both["streams_ended"]) == ({"valid": 2, "added": 1, "removed": 0}, 0)
        assert may(daemon, READ, token_file=theirs.stale) is True
        with join(2, own.token) as late:
            wait_until(lambda: late.connected, "the rank with the new token")

            assert "is empty" in logged(daemon, "tokens_refused", lambda: own.update(token=""))["cause"]
            assert "the old ones hold" in watching.status().warnings[0]

            theirs.update(fresh="new-5ecret", operator="second-5ecret")
            last = logged(
                daemon, "tokens_rotated", lambda: own.update(token="new-5ecret", operator="second-5ecret")
            )
            assert (last["workers"]["removed"], last["streams_ended"]) == (1, 2)
            wait_until(lambda: daemon.events("worker_returned") and daemon.events("refused"), "both to call")
            assert [event["rank"] for event in daemon.events("worker_returned")] == [1]
            assert (stale.connected, late.connected) == (False, True)
            wait_until(lambda: "the token is wrong" in caplog.text, "the stale rank's warning")
            assert caplog.text.count("cut off from") == 1, "the rank with the new token says nothing"
            watching.call(CHANGE)  # it began with the first of the operator's tokens
            assert not any("refused" in warning for warning in watching.status().warnings)
        assert "5ecret" not in "".join(daemon.lines) + str(watching.call(operator.GetHistoryRequest()))


def test_a_new_certificate_is_served_and_a_bad_one_is_not(tmp_path):
    authority, now = trustme.CA(), datetime.now(UTC).replace(microsecond=0)
    first, second, third = (pair(authority, not_after=now + timedelta(days)) for days in (1, 2, 3))
    own = Secret(tmp_path, **first, ca=authority.cert_pem.bytes())
    trusting = Credentials(tls_ca=own.ca)

    def served():
        host, port = daemon.address.split(":")
        return ssl.get_server_certificate((host, int(port))).encode()

    flags = "--memory-target", "1MiB", "--tls-cert", own.cert, "--tls-key", own.key
    with (
        Daemon(*flags, credentials=trusting) as daemon,
        Agent([], daemon.address, credentials=trusting) as agent,
    ):
        assert daemon.metric(EXPIRY) == (now + timedelta(1)).timestamp()
        line = logged(daemon, "certificates_rotated", lambda: own.update(**second))
        assert (line["expires"], line["streams_ended"]) == ((now + timedelta(2)).isoformat(), 0)
        assert served() == served() == second["cert"]

        for bad, cause in [
            (third | {"key": second["key"]}, "its unencrypted key"),
            (pair(authority, not_after=datetime(2020, 1, 1)), "expired at 2020"),
            (third | {"cert": third["cert"] + authority.cert_pem.bytes()[:200]}, "not a PEM certificate"),
            (pair(authority, not_before=now + timedelta(1)), "is not valid before"),
            (third | {"key": b""}, "is empty"),
        ]:
            logged(daemon, "certificates_refused", lambda bad=bad: own.update(**bad), saying=cause)
            assert (served(), daemon.metric(EXPIRY)) == (second["cert"], (now + timedelta(2)).timestamp())
        assert "certificates were refused" in daemon.status().warnings[0]

        logged(daemon, "certificates_rotated", lambda: own.update(**third), hang_up=False)
        assert (served(), daemon.metric(EXPIRY)) == (third["cert"], (now + timedelta(3)).timestamp())
        assert (agent.connected, daemon.events("worker_returned"), daemon.status().warnings) == (True, [], [])


def test_authorities_overlap_and_a_removed_one_loses_its_streams_and_connections(tmp_path):
    old, new = trustme.CA(), trustme.CA()
    old_pem, new_pem = old.cert_pem.bytes(), new.cert_pem.bytes()
    own = Secret(tmp_path / "daemon", **pair(old), ca=old_pem)
    early = Secret(tmp_path / "early", **pair(old), ca=old_pem)
    late = Secret(tmp_path / "late", **pair(new.create_child_ca()), ca=old_pem + new_pem)
    of_early, of_late = (
        Credentials(tls_ca=s.ca, client_cert=s.cert, client_key=s.key) for s in (early, late)
    )
    flags = "--memory-target", "1MiB", "--tls-cert", own.cert, "--tls-key", own.key, "--tls-client-ca", own.ca

    def join(rank, credentials):
        return Agent([], daemon.address, rank=rank, world_size=2, credentials=credentials, start_timeout=0)

    with (
        Daemon(*flags, credentials=of_early) as daemon,
        daemon.client() as watching,
        of_early.open_channel(daemon.address) as lingering,
        join(0, of_early) as first,
    ):
        both = logged(daemon, "certificates_rotated", lambda: own.update(ca=old_pem + new_pem))
        assert (both["client_authorities"], both["streams_ended"]) == (2, 0)
        with join(1, of_late) as second:
            wait_until(lambda: watching.status().ranks["live"] == 2, "a rank of each authority")
            OperatorServiceStub(lingering).GetStatus(READ)
            half = old_pem + new_pem[:200]
            assert (
                "half of one" in logged(daemon, "certificates_refused", lambda: own.update(ca=half))["cause"]
            )

            last = logged(daemon, "certificates_rotated", lambda: own.update(**pair(new), ca=new_pem))
            assert (last["client_authorities"], last["streams_ended"]) == (1, 1)
            with pytest.raises(grpc.RpcError, match="no longer trusted"):
                OperatorServiceStub(lingering).GetStatus(READ)
            wait_until(lambda: not first.connected, "the stream to end")

            early.update(**pair(new), ca=new_pem)
            wait_until(lambda: watching.status().ranks["live"] == 2, "the rank with its new files")
            assert ([event["rank"] for event in daemon.events("worker_returned")], second.connected) == (
                [0],
                True,
            )


def test_a_kind_of_key_that_clients_refuse_does_not_replace_one_that_works(tmp_path):
    own = Secret(tmp_path, **pair(trustme.CA()))
    certificates = Certificates(own.cert, own.key, None)
    key, name, now = (
        ed25519.Ed25519PrivateKey.generate(),
        x509.Name.from_rfc4514_string("CN=e"),
        datetime.now(),
    )
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    pem = serialization.Encoding.PEM
    own.update(
        cert=made.sign(key, None).public_bytes(pem),
        key=key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
    with pytest.raises(InputError, match="use RSA, P-256 or P-384"):
        certificates.reload()
    assert certificates.take_unserved() is None


def test_a_client_key_that_is_empty_for_a_moment_never_reaches_grpc(tmp_path):
    own = Secret(tmp_path, **pair(trustme.CA()) | {"key": b""})
    with pytest.raises(InputError, match=r"the client key .* is empty"):
        Credentials(tls_ca=own.cert, client_cert=own.cert, client_key=own.key).open_channel(
            f"unix:{tmp_path}/s"
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_token_files(tmp_path, encoding):
    def read(text):
        (tmp_path / "token").write_bytes(text.encode(encoding))
        return read_tokens(tmp_path / "token")

    assert read("a pass phrase\n") == ["a pass phrase"]
    assert read("new\nold") == read("\n new \r\n\r\nold\r\n") == read("new\rold\r") == ["new", "old"]
    for text in ("a\nb\nc", " \n", "é", "x" * 4097, "#workers\nsecret", "The token\nsecret"):
        with pytest.raises(InputError, match="the token file"):
            read(text)
