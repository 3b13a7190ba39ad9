"""Keeps the answers to operators from filling the daemon's memory, however many ask at once."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import chain, islice

from evictd.daemon.access import Context
from evictd.job.journal import Journal
from evictd.job.refusals import Code, Refusal
from evictd_proto.v1 import operator_pb2 as operator

_MOST_UNSENT_BYTES = 2 * 2**20
_PATIENCE = 4.0


class Outbox:
    """The answers of one kind that their callers have yet to take. While those are large, no more is made."""

    def __init__(self) -> None:
        self._unsent = 0
        self._turn, self._sent = asyncio.Lock(), asyncio.Event()

    async def send(self, context: Context, make: Callable[[], bytes]) -> bytes:
        try:
            async with asyncio.timeout(_PATIENCE), self._turn:
                while self._unsent > _MOST_UNSENT_BYTES:
                    self._sent.clear()
                    await self._sent.wait()
                answer = make()
        except TimeoutError:
            raise Refusal(
                Code.RESOURCE_EXHAUSTED, "other callers have yet to read their answers; try again"
            ) from None
        size = len(answer)
        self._unsent += size
        context.add_done_callback(lambda _: self._release(size))  # type: ignore[arg-type]
        return answer

    def _release(self, size: int) -> None:
        self._unsent -= size
        self._sent.set()


def history(
    journal: Journal, request: operator.GetHistoryRequest, unfinished: operator.DiskPeriod | None = None
) -> bytes:
    """An encoded GetHistoryResponse. As objects, its entries would take several times the memory."""
    decisions, changes = journal.decisions.encoded(request.id), journal.share_changes.encoded()
    periods: Iterator[bytes] = chain(
        [unfinished.SerializeToString()] if unfinished else [], journal.disk_periods.encoded()
    )
    if request.id:
        changes = periods = iter(())
    if table := request.table:
        decisions = (data for data in decisions if table in operator.Decision.FromString(data).victims)
        changes = (data for data in changes if table in operator.ShareChange.FromString(data).moves)
        periods = (data for data in periods if table in operator.DiskPeriod.FromString(data).tables)
    fields = operator.GetHistoryResponse.DESCRIPTOR.fields_by_name
    return b"".join(
        [
            *_repeated(fields["decisions"].number, decisions, request.limit),
            *_repeated(fields["share_changes"].number, changes, request.limit),
            *_repeated(fields["disk_periods"].number, periods, request.limit),
        ]
    )


def _repeated(field: int, newest_first: Iterator[bytes], limit: int) -> Iterator[bytes]:
    """On the wire, each message of a repeated field follows the field's tag and its own length."""
    for data in reversed(list(islice(newest_first, limit or None))):
        yield _varint(field << 3 | 2) + _varint(len(data))
        yield data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
