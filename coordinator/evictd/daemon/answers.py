"""Keeps the answers to operators from filling the daemon's memory, however many ask at once."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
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
    decisions = _decisions(journal, request)
    if request.id:
        return b"".join(repeated("decisions", decisions))
    changes, events = journal.share_changes.encoded(), journal.archive.events()
    periods: Iterator[bytes] = chain(
        [unfinished.SerializeToString()] if unfinished else [], journal.disk_periods.encoded()
    )
    if table := request.table:
        decisions = (data for data in decisions if _evicts_from(operator.Decision.FromString(data), table))
        changes = (data for data in changes if table in operator.ShareChange.FromString(data).moves)
        periods = (data for data in periods if table in operator.DiskPeriod.FromString(data).tables)
        events = iter(())
    fields = {"decisions": decisions, "share_changes": changes, "disk_periods": periods, "events": events}
    return b"".join(chain.from_iterable(repeated(*field, request.limit) for field in fields.items()))


def _decisions(journal: Journal, request: operator.GetHistoryRequest) -> Iterator[bytes]:
    """Newest first."""
    archived, latest = journal.archive.decisions(), set[int]() if request.folded else journal.decisions.keys()
    known = {*archived, *journal.pending, *latest}
    for key in sorted(known & {request.id} if request.id else known, reverse=True):
        if key in latest:
            yield from journal.decisions.encoded(key)
        else:
            yield archived.get(key) or journal.encoded(journal.pending[key])


def _evicts_from(decision: operator.Decision, table: str) -> bool:
    return table in decision.victims or table in decision.fold.freed


def repeated(field: str, newest_first: Iterable[bytes], limit: int = 0) -> Iterator[bytes]:
    """On the wire, each message of a repeated field follows the field's tag and its own length."""
    tag = _varint(operator.GetHistoryResponse.DESCRIPTOR.fields_by_name[field].number << 3 | 2)
    for data in reversed(list(islice(newest_first, limit or None))):
        yield tag + _varint(len(data))
        yield data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
