"""What the coordinator knows of one worker's allowance, on one stream."""

from dataclasses import dataclass
from typing import Self

from evictd.job.roster import Worker
from evictd.job.streams import Streams
from evictd_proto.v1 import coordinator_pb2 as pb

PATIENCE = 2.0
"""Seconds that a worker has to give bytes up, before the others plan without them."""


@dataclass(eq=False, slots=True)
class Account:
    worker: Worker
    _streams: Streams
    granted: int | None
    """The allowance that it was last told of."""
    booked: int
    """The most that it may hold, for all the coordinator knows."""
    demand: int
    needs: int
    restored: bool
    """It arrived with rows that no allowance had covered."""
    recycling: bool = False
    """It has evicted for room since its last command, so the room that it has was paid for with its rows."""
    needed: int = 0
    """What it has said it needs in its present step, even if that has been met."""
    firm: bool = False
    _binding: bool = False
    """Whether it is to come down to its allowance, if that is firm. One that was never above its holdings is not."""
    _step: int = -1
    _halt: str = ""
    _granted_at: float = 0.0
    _granted_room: int = 0
    _refused_step: int = -1
    _serial: int = 0
    _is_told: bool = False
    """Whether its last grant says all that it should know."""
    _unsent: pb.Grant | None = None

    @classmethod
    def opened(cls, worker: Worker, hello: pb.Report, streams: Streams, earlier: "Account | None") -> Self:
        granted = hello.allowance_bytes if hello.HasField("allowance_bytes") else None
        booked = max(granted or 0, worker.held)
        restored = any(hello.ids) if granted is None else bool(earlier and earlier.restored)
        account = cls(worker, streams, granted, booked, hello.demand_bytes, hello.needs_bytes, restored)
        account.recycling, account.needed = bool(earlier and earlier.recycling), account.needs
        account._granted_room, account._is_told = booked - worker.held, worker.protocol == 1
        return account

    @property
    def room(self) -> int:
        return max(0, (self.granted or 0) - self.worker.held)

    @property
    def returning(self) -> int:
        """The bytes that it was told to give up and has not confirmed."""
        return max(0, self.booked - max(self.granted or 0, self.worker.held))

    @property
    def is_short(self) -> bool:
        """Whether its new IDs are turned away, or cost it rows."""
        return self.needed > 0 or (self.recycling and self.demand > 0)

    @property
    def is_giving_way(self) -> bool:
        return self.firm and self._binding and (self.granted or 0) < self.worker.held

    def can_move(self, now: float) -> bool:
        """Whether its room can be planned with."""
        return self.worker.live and (
            self.needs > 0 or not self.returning or now - self._granted_at <= PATIENCE
        )

    def note(self, report: pb.Report) -> bool:
        """Take in a report. Returns whether the worker may need another grant."""
        self.demand, self.needs = report.demand_bytes, report.needs_bytes
        step, allowance = report.step, report.allowance_bytes
        if self.needs or step != self._step:
            self.needed, self._step = self.needs, step
        is_current, held, began_recycling = report.grant_serial == self._serial, self.worker.held, False
        if is_current and 0 < allowance < (self.granted or 0):
            self.granted = allowance  # the room that it freed was not its to keep after all
        if evictions := report.evictions:
            by_itself = any(eviction.command_id == 0 for eviction in evictions)
            began_recycling, self.recycling = by_itself and not self.recycling, by_itself
            if by_itself and is_current and self.granted is not None and not (self.firm and self._binding):
                # The worker keeps the room that it frees, even if it had been told to shrink. What it merely holds
                # is no allowance: sent back as one, it could be filled again after a command.
                self.granted = max(self.granted, allowance if allowance > held else 0)
        if self.recycling and self.room > held:
            self.recycling = False  # it has far more room than it can have made
        confirmed = max(allowance, held, self.granted or 0)
        self.booked = confirmed if is_current else max(self.booked, confirmed)
        running_low = 2 * (self.booked - held) < self._granted_room
        if running_low:
            self._granted_room = self.booked - held
        return running_low or began_recycling or self.needs > 0

    def grant(self, allowance: int, now: float) -> None:
        if not self.returning or allowance >= self.booked or self.needs:
            self._granted_at = now  # a second cut does not renew a slow worker's time for the first
        self._binding = allowance >= self.worker.held or (self._binding and allowance == self.granted)
        self.granted, self.booked = allowance, max(self.booked, allowance)
        self._granted_room = allowance - self.worker.held
        self._send(pb.Grant(allowance_bytes=allowance))

    def give_way(self, allowance: int, now: float) -> None:
        """Have it trim the tables that are over their parts, until it holds no more than this."""
        if allowance < (self.granted or 0) or not self.is_giving_way:
            self.grant(allowance, now)
            self.firm = self._binding = True

    def refuse(self, now: float) -> None:
        """Let a worker of protocol 1, which knows no firm grants, evict by itself once."""
        if self.granted is not None and self.worker.step > self._refused_step:
            self._refused_step = self.worker.step
            self.grant(self.granted, now)
            assert self._unsent is not None
            self._unsent.refused = True

    def answer(self, now: float, *, firm: bool, halt: str) -> None:
        """Say how things stand, if they have changed. A full worker that hears nothing takes the daemon for dead."""
        if self.granted is None:
            return
        has_news = not self._is_told or (firm, halt) != (self.firm, self._halt)
        self.firm, self._halt = firm, halt
        if has_news or (self.needs and now - self._granted_at >= 1):
            self.grant(self.granted, now)

    def stop(self, halt: str, now: float) -> None:
        """Admit nothing. Evicting would not help either."""
        if self.worker.live:
            if self.granted != 0:
                self.grant(0, now)
            self.answer(now, firm=False, halt=halt)

    def lift(self) -> None:
        """Say that there is no allowance."""
        if self.worker.stream and self._serial == 0:
            self._send(pb.Grant(unlimited=True))

    def retell(self) -> None:
        """Its parts have changed."""
        self._is_told = self.worker.protocol == 1

    def take_grant(self) -> pb.Grant | None:
        grant, self._unsent = self._unsent, None
        if grant is not None:
            grant.firm, grant.binding, grant.halt = self.firm, self.firm and self._binding, self._halt
        return grant

    def _send(self, grant: pb.Grant) -> None:
        self._serial += 1
        grant.serial, self._unsent, self._is_told = self._serial, grant, True
        self._streams.wake(self.worker.stream)
