"""A TLS daemon notices the clients that never get as far as a call, and no others."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from evictd_worker import Agent, Credentials
from tests.support.credentials import make_files
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path)


def test_only_connections_without_a_call_are_counted_even_while_an_operator_polls(files):
    good = Credentials(tls_ca=files.ca, client_cert=files.client_cert, client_key=files.client_key)
    flags = ("--memory-target", "1MiB", *files.tls, "--tls-client-ca", files.ca)
    with Daemon(*flags, credentials=good) as daemon:
        for _ in range(3):
            Agent([], daemon.address, credentials=good, required=True, start_timeout=60).close()
            daemon.status()
        with good.open_channel(daemon.address) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
        with good.open_channel(daemon.address) as channel:
            request = reflection_pb2.ServerReflectionRequest(list_services="")
            assert list(
                reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([request]))
            )

        with daemon.client() as watching:
            watching.status()
            for bad in (Credentials(), Credentials(tls_ca=files.stranger_ca), Credentials(tls_ca=files.ca)):
                with bad.open_channel(daemon.address) as channel, pytest.raises(grpc.RpcError):
                    health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())

            def counted():
                watching.status()
                return daemon.metric("evictd_refused_streams_total", code="UNAVAILABLE") or 0

            wait_until(lambda: counted() >= 3, "all three")
            (refusal,) = watching.status().refusals
        assert refusal.attempts == 3
        assert all(cause in refusal.cause for cause in ("distrust", "client certificate", "plaintext"))
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0
