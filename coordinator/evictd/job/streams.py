"""Workers' connections, as the state machine sees them."""

from dataclasses import dataclass
from itertools import islice

from evictd.job.checks import RateLimit
from evictd.job.refusals import Refusal


@dataclass(eq=False, slots=True)
class Stream:
    rate: RateLimit
    ended: Refusal | None = None
    """Set when the coordinator ends the stream from its side."""


class Streams:
    """The streams that have something to send, or have ended."""

    def __init__(self) -> None:
        self.woken: dict[Stream, None] = {}

    def wake(self, stream: Stream | None) -> None:
        if stream:
            self.woken[stream] = None

    def end(self, stream: Stream, refusal: Refusal) -> None:
        stream.ended = refusal.with_traceback(None)
        self.woken[stream] = None

    def take_woken(self, most: int | None = None) -> list[Stream]:
        woken = list(islice(self.woken, most))
        for stream in woken:
            del self.woken[stream]
        return woken
