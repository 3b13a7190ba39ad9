"""A coordinator joined to workers with no network and a clock that is turned by hand."""

from typing import Protocol

from evictd.config import Config
from evictd.job.journal import Log
from evictd.job.machine import CoordinatorMachine
from evictd.job.refusals import Code
from evictd.job.streams import Stream
from evictd_core.errors import InputError
from evictd_proto.v1 import coordinator_pb2 as pb

_MOMENT = 0.001


class Peer(Protocol):
    """The side of the worker's state machine that faces the coordinator."""

    @property
    def next_due(self) -> float: ...
    def connect(self) -> None: ...
    def poll(self, now: float) -> pb.AttachRequest | None: ...
    def receive(self, response: pb.AttachResponse, now: float) -> None: ...


class InMemoryJob:
    def __init__(self, config: Config, log: Log = lambda *_: None) -> None:
        self.now = 0.0
        self.coordinator = CoordinatorMachine(config, self.now, log=log)
        self.peers: dict[Stream, Peer] = {}

    def attach(self, peer: Peer) -> Stream:
        stream = self.coordinator.open(self.now)
        self.peers[stream] = peer
        peer.connect()
        return stream

    def exchange(self, seconds: float = 0.0) -> None:
        """Let time pass, and carry messages until both ends are quiet. Raises InputError if a peer is refused."""
        self.now += seconds
        coordinator = self.coordinator
        while True:
            for stream, peer in self.peers.items():
                if (request := peer.poll(self.now)) is not None:
                    coordinator.receive(stream, request, self.now)
            if coordinator.next_due <= self.now:
                coordinator.advance(self.now)
            for stream in coordinator.take_woken():
                while (response := coordinator.next_message(stream)) is not None:
                    self.peers[stream].receive(response, self.now)
                if stream.ended:
                    self.peers.pop(stream, None)
                    if stream.ended.code not in (Code.OK, Code.ABORTED):
                        raise InputError(str(stream.ended))
            due = min([coordinator.next_due, *(peer.next_due for peer in self.peers.values())])
            if due > self.now + 2 * _MOMENT:
                return
            self.now = max(self.now, due)
