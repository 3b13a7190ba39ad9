"""Incidents of real processes, files and TLS. Daemons are slow to start, so each goes through several."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import trustme
from prometheus_client.samples import Sample

from evictd_worker import Agent, Credentials
from tests.runbook.stage import Stage
from tests.support.daemon import EVICTD, Daemon
from tests.support.secrets import Secret, pair
from tests.support.waiting import wait_until

_IMPATIENT = (
    "from evictd.daemon import handshakes; handshakes.GRACE = 0.4; from evictd.cli.main import main; main()"
)


class Live(Stage):
    scrapes = 2

    def __init__(self, *flags, **options):
        super().__init__()
        self.daemon, self.recordings = self.enter_context(Daemon(*flags, **options)), []
        self.is_scraped = True

    now = property(lambda _: time.monotonic())

    def work(self):
        """The daemon needs no help to go on."""

    def samples(self):
        """As Prometheus would have them if its clock began now."""
        try:
            found = self.daemon.samples()
        except OSError:
            found = []
        found = [s._replace(value=s.value - time.time()) if "timestamp" in s.name else s for s in found]
        return [*found, Sample("up", {"app": "evictd"}, int(bool(found)))] * self.is_scraped

    @contextmanager
    def curing(self, alert, cure, trouble=None):
        """`trouble` keeps the incident going between two scrapes."""
        self.work = trouble or (lambda: None)
        self.recordings.append(self.record(alert, cure, cured=False))
        yield
        del self.work
        self.recordings.append(self.record(alert, cure, cured=True))

    def join(self, address=None, **options):
        return self.enter_context(Agent([], address or self.daemon.address, start_timeout=0, **options))

    def refusals(self, code):
        return self.daemon.metric("evictd_refused_streams_total", code=code) or 0

    def refusing(self, code):
        def wait():
            before = self.refusals(code)
            wait_until(lambda: self.refusals(code) > before, f"a refusal with {code}")

        return wait

    def reload(self, condition):
        self.daemon.process.send_signal(signal.SIGHUP)
        wait_until(condition, "the reload to take effect")


def without_tls(folder):
    own = Secret(folder / "daemon", config='memory_target = "1MiB"', token="right")
    theirs, state = Secret(folder / "worker", token="wrong"), folder / "state"
    flags = "--config", own.config, "--state-file", state, "--token-file", own.token
    with Live(*flags) as stage, socket.socket() as deaf:
        daemon, good = stage.daemon, Credentials(token_file=own.token)

        astray = stage.join(f"unix:{folder}/nobody", credentials=good)
        with stage.curing("EvictdNeverReached", "restart them with the right `EVICTD_ADDRESS`"):
            astray.close()
            first = stage.join(rank=0, world_size=2, credentials=good)
            wait_until(lambda: first.connected, "rank 0")

        second = stage.join(rank=1, world_size=2, credentials=Credentials(token_file=theirs.token))
        wait_until(lambda: stage.refusals("UNAUTHENTICATED"), "a refusal")
        with stage.curing("EvictdWorkersRefused", "mend the token file", stage.refusing("UNAUTHENTICATED")):
            theirs.update(token="right")
            wait_until(lambda: second.connected, "rank 1")

        own.update(config='memory_target = "lots"')
        stage.reload(lambda: daemon.events("config_refused"))
        with stage.curing("EvictdConfigReloadFailed", "mend the config"):
            own.update(config='memory_target = "2MiB"')
            stage.reload(lambda: daemon.events("config_reloaded"))

        own.update(token="")
        stage.reload(lambda: daemon.events("tokens_refused"))
        with stage.curing("EvictdConfigReloadFailed", "mend the credentials"):
            own.update(token="right")
            stage.reload(lambda: daemon.events("tokens_accepted"))

        deaf.bind(("127.0.0.1", 0))
        daemon.metrics_address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with stage.curing("EvictdCoordinatorDown", "point the scrape at `--metrics-listen`"):
            daemon.metrics_address = daemon.events("listening")[-1]["metrics"]

        def fail_to_start(limit="unlimited"):
            daemon.kill()
            daemon.metrics_address = f"127.0.0.1:{deaf.getsockname()[1]}"
            command = [
                *EVICTD,
                "serve",
                "--listen",
                daemon.address,
                "--metrics-listen",
                "127.0.0.1:0",
                *flags,
            ]
            limited = ["sh", "-c", f'ulimit -c 0; ulimit -d {limit}; exec "$@"', "sh", *command]
            failed = subprocess.run(limited, capture_output=True, text=True, timeout=60)
            assert failed.returncode
            return failed.stderr

        state.write_text("junk")
        assert f"{state} is damaged; remove it" in fail_to_start()
        with stage.curing("EvictdCoordinatorDown", "mend what its log names"):
            state.unlink()
            daemon.start()

        fail_to_start(limit=4096)
        with stage.curing("EvictdCoordinatorDown", "raise its memory limit"):
            daemon.start()
            wait_until(lambda: daemon.metric("evictd_workers", state="live") == 2, "both ranks to return")

        daemon.kill()
        daemon.metrics_address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with stage.curing("EvictdCoordinatorDown", "remove it from Prometheus"):
            stage.is_scraped = False
    return stage.recordings


def with_tls(folder):
    authority, soon = trustme.CA(), datetime.now(UTC) + timedelta(3)
    own = Secret(folder / "daemon", **pair(authority, "another-name"), ca=authority.cert_pem.bytes())
    theirs = Secret(folder / "worker", ca=trustme.CA().cert_pem.bytes())
    flags = "--memory-target", "1MiB", "--tls-cert", own.cert, "--tls-key", own.key
    with Live(*flags, command=[sys.executable, "-c", _IMPATIENT]) as stage:
        daemon, failing = stage.daemon, "EvictdHandshakesFail"

        def check_the_port():
            socket.create_connection(("127.0.0.1", int(daemon.address.rpartition(":")[2]))).close()
            wait_until(lambda: stage.refusals("UNAVAILABLE"), "the check to be counted")

        with stage.curing(failing, "point that check at `/healthz`", check_the_port):
            assert daemon.get("/healthz") == "OK\n"

        first = stage.join(rank=0, world_size=2, credentials=Credentials(tls_ca=own.ca))
        with stage.curing(failing, "replace the daemon's files", stage.refusing("UNAVAILABLE")):
            own.update(**pair(authority, not_after=soon))
            stage.reload(lambda: first.connected)
            with stage.join(rank=1, world_size=2, credentials=Credentials(tls_ca=own.ca)) as other:
                wait_until(lambda: other.connected, "rank 1")
            wait_until(lambda: daemon.metric("evictd_workers", state="left"), "its goodbye")

        with stage.curing("EvictdCertificateExpiring", "replace the certificate or the client authority"):
            own.update(**pair(authority))
            stage.reload(lambda: len(daemon.events("certificates_rotated")) == 2)

        first.close()
        wait_until(lambda: not daemon.metric("evictd_workers", state="live"), "the job to end")
        distrustful = stage.join(credentials=Credentials(tls_ca=theirs.ca))
        with stage.curing(failing, "replace the trainer's files", stage.refusing("UNAVAILABLE")):
            theirs.update(ca=authority.cert_pem.bytes())
            wait_until(lambda: distrustful.connected, "the trainer")
    return stage.recordings
