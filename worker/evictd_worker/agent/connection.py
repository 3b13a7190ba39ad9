"""The background thread that keeps a stream open, and carries the machine's messages over it."""

import logging
import math
import random
import threading
import time
from collections.abc import Iterator

import grpc

from evictd_core.errors import InputError, printable
from evictd_core.tables import check_name
from evictd_proto.channel import Credentials
from evictd_proto.diagnosis import NO_ANSWER, Diagnosis, diagnose
from evictd_proto.v1 import coordinator_pb2 as pb
from evictd_proto.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from evictd_worker.agent.copies import Copies
from evictd_worker.agent.machine import WorkerMachine
from evictd_worker.host_memory import read_host_memory

log = logging.getLogger("evictd")

GOODBYE_TIMEOUT = 1.0
_PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.UNKNOWN,
}
"""Statuses that are likely to be over soon, and so are worth waiting out at the start."""
_PROBE_INTERVAL = 10.0
_WAITING = "it has let this rank in, but is still waiting for other ranks"


class Connection:
    def __init__(
        self, machine: WorkerMachine, copies: Copies, address: str, credentials: Credentials
    ) -> None:
        for kind, name in (("job", machine.declaration.job), ("host", machine.declaration.host)):
            if name:  # on the thread, a hello that cannot be encoded would fail unseen and for ever
                check_name(kind, name)
        self._machine, self._copies = machine, copies
        self._address, self._credentials = address, credentials
        self.lock = threading.Lock()
        """Guards the machine and the fields below."""
        self._news = threading.Condition(self.lock)
        self._sender_wakes_at = math.inf
        self._attempt = 0
        self._problem = NO_ANSWER
        self._trouble: grpc.StatusCode | str = grpc.StatusCode.UNAVAILABLE
        self._warned_of: set[grpc.StatusCode | str] = set()
        self._halt = ""
        self._last_diagnosis = "", -math.inf, Diagnosis(NO_ANSWER)
        self._jitter = random.Random()  # the global generator is the trainer's, and may be seeded
        self._settled = threading.Event()
        self._closing = threading.Event()
        # Held here so that a forked child, where this thread is gone, does not finalise them.
        self._channel: grpc.Channel | None = None
        self._call: Iterator[pb.AttachResponse] | None = None
        self._thread = threading.Thread(target=self._run, name="evictd-agent", daemon=True)

    def open(self, timeout: float, *, required: bool = False) -> None:
        """Start the thread, and wait at most `timeout` seconds for the first allowance."""
        self._thread.start()
        in_time = self._settled.wait(min(timeout, threading.TIMEOUT_MAX))
        with self.lock:
            self._settled.set()
            if self._machine.has_grant:
                return
            self._warned_of.add(self._trouble)
            problem = _WAITING if self._machine.answered else self._problem
        if required:
            waited = "" if in_time else f" within the start_timeout of {timeout:g} s"
            raise InputError(
                f"evictd is required, but no allowance came from {self._address}{waited}: {problem}"
            )
        log.warning(
            "evictd: no allowance from %s (%s); training under the tables' own thresholds, and still trying",
            *(self._address, problem),
        )

    def nudge(self) -> None:
        """Wake the sender, but only if a report is now due sooner than it thinks."""
        if self._machine.next_due < self._sender_wakes_at:  # the sender looks for itself before it sleeps
            with self.lock:
                self._nudge()

    def close(self) -> None:
        with self.lock:
            self._closing.set()
            self._machine.leave()
            self._news.notify_all()
            answered = self._machine.answered
        if answered:
            self._thread.join(GOODBYE_TIMEOUT)
        with self.lock:
            call = self._call
        if isinstance(call, grpc.Call):
            call.cancel()
        self._thread.join(GOODBYE_TIMEOUT)

    def _nudge(self) -> None:
        if (due := self._machine.next_due) < self._sender_wakes_at:
            self._sender_wakes_at = due
            self._news.notify_all()

    def _run(self) -> None:
        delay = 0.05
        while not self._closing.is_set():
            code, problem = self._attach()
            with self.lock:
                answered = self._machine.answered
                self._machine.disconnect()
                self._attempt += 1
                self._news.notify_all()
            if self._closing.is_set():
                return
            # A rotation ends the streams of the old credentials, and the files may well hold new ones.
            if not (answered and code is grpc.StatusCode.UNAUTHENTICATED):
                self._note_failure(code, self._explain(code, problem, answered=answered))
            delay = 0.05 if answered and code in _PASSING else min(2 * delay, 1.0)
            self._closing.wait(delay * self._jitter.uniform(0.5, 1))

    def _attach(self) -> tuple[grpc.StatusCode, str]:
        """One stream, from start to end. Each gets a new channel, which looks up the address and the files anew."""
        try:
            metadata = self._credentials.metadata()
            with self._credentials.open_channel(self._address) as self._channel:
                with self.lock:
                    if self._closing.is_set():
                        return grpc.StatusCode.CANCELLED, "closed"
                    self._machine.connect()
                    stub = CoordinatorServiceStub(self._channel)
                    self._call = call = stub.Attach(self._requests(self._attempt), metadata=metadata)
                for response in call:
                    self._receive(response)
        except grpc.RpcError as error:
            return error.code(), error.details() or error.code().name
        except InputError as error:
            return grpc.StatusCode.UNAUTHENTICATED, str(error)
        except Exception as error:  # whatever went wrong, the next stream starts clean
            return grpc.StatusCode.INTERNAL, repr(error)
        return grpc.StatusCode.UNAVAILABLE, "the coordinator ended the stream"

    def _receive(self, response: pb.AttachResponse) -> None:
        with self.lock:
            self._machine.receive(response, time.monotonic())
            self._nudge()
            if not self._machine.has_grant:
                return
            recovered = bool(self._warned_of)
            self._warned_of.clear()
        if response.HasField("grant"):
            self._note_halt(response.grant.halt)
        self._settled.set()
        if recovered:
            log.info("evictd: connected to %s", self._address)

    def _note_halt(self, halt: str) -> None:
        if halt == self._halt:
            return
        self._halt = halt
        if halt:
            log.warning("evictd: growth is stopped: %s", printable(halt))
        else:
            log.info("evictd: growth is allowed again")

    def _requests(self, attempt: int) -> Iterator[pb.AttachRequest]:
        """Runs on a thread of gRPC's, which asks for the next message once the last is on its way."""
        while True:
            with self.lock:
                while (
                    attempt == self._attempt
                    and (request := self._machine.poll(now := time.monotonic())) is None
                ):
                    self._sender_wakes_at = self._machine.next_due
                    self._news.wait(min(self._sender_wakes_at - now, 60))
                if attempt != self._attempt:
                    return
                self._sender_wakes_at = -math.inf
            assert request is not None
            report = request.hello.report if request.HasField("hello") else request.report
            if memory := read_host_memory():
                self._copies.fill(report, memory, now)
            yield request

    def _explain(self, code: grpc.StatusCode, details: str, *, answered: bool) -> Diagnosis:
        """It may probe the address, so it runs without the lock."""
        if (
            code is grpc.StatusCode.UNAUTHENTICATED
            and "token" in details
            and not self._credentials.token_file
        ):
            details += "; set EVICTD_TOKEN_FILE"
        elif code is grpc.StatusCode.UNIMPLEMENTED and "protocol" not in details:
            details = "what answers there is no evictd"
        if code is not grpc.StatusCode.UNAVAILABLE or answered:
            return Diagnosis(details, lasting=code not in _PASSING)
        explained, at, diagnosis = self._last_diagnosis
        if details != explained or time.monotonic() > at + _PROBE_INTERVAL:
            diagnosis = diagnose(self._address, self._credentials, details)
            self._last_diagnosis = details, time.monotonic(), diagnosis
        return diagnosis

    def _note_failure(self, code: grpc.StatusCode, diagnosis: Diagnosis) -> None:
        """One warning for each kind of trouble, however often the attempt is repeated."""
        problem = printable(diagnosis.cause)
        # Each fault of TLS is a kind of its own, though they all share one status with a daemon that is down.
        trouble = problem if diagnosis.lasting and code is grpc.StatusCode.UNAVAILABLE else code
        with self.lock:
            if not self._settled.is_set():
                self._problem, self._trouble = problem, trouble
                if diagnosis.lasting:
                    self._warned_of.add(trouble)
                    self._settled.set()
                return
            if trouble in self._warned_of or (self._warned_of and trouble is grpc.StatusCode.UNAVAILABLE):
                return
            self._warned_of.add(trouble)
            state = "cut off from" if self._machine.has_grant else "no allowance from"
        if not self._closing.is_set():
            log.warning(
                "evictd: %s %s (%s); training goes on, and still trying", state, self._address, problem
            )
