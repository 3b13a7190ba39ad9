"""The worker's half of promise 4: each command is carried out at most once, and always answered."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from evictd_proto.v1 import coordinator_pb2 as pb

LOCAL = 0
"""Stands in for the command ID of an eviction that the worker decided by itself."""


class Outcome(NamedTuple):
    command_id: int
    freed: int
    left: int
    error: str = ""
    declined: bool = False


class _Queued(NamedTuple):
    command_id: int
    keep: int
    while_free_below: int

    def holds(self, free_bytes: int | None) -> bool:
        return not self.while_free_below or (free_bytes is not None and free_bytes < self.while_free_below)


class Evictions:
    """Commands and their outcomes, by table number."""

    def __init__(self) -> None:
        self.highest_id = 0
        self._queued: dict[int, _Queued] = {}
        self._last: dict[int, Outcome] = {}
        self._unsent: list[tuple[int, Outcome]] = []
        self._unsent_local: dict[int, Outcome] = {}

    @property
    def any_queued(self) -> bool:
        return bool(self._queued)

    @property
    def any_unsent(self) -> bool:
        return bool(self._unsent or self._unsent_local)

    @property
    def any_unanswered(self) -> bool:
        return bool(self._unsent)

    @property
    def any_conditional(self) -> bool:
        return any(queued.while_free_below for queued in self._queued.values())

    def receive(self, command_id: int, table: int, keep: int, while_free_below: int = 0) -> None:
        self.highest_id = max(self.highest_id, command_id)
        last = self._last.get(table)
        if last is None or command_id > last.command_id:
            self._queued[table] = _Queued(command_id, keep, while_free_below)
        elif command_id == last.command_id:
            self._unsent.append((table, last))
        else:
            self._unsent.append((table, Outcome(command_id, 0, min(keep, last.left))))

    def forget_stream(self) -> None:
        """The coordinator sends again what it still wants, and a restarted one would judge afresh."""
        self._queued.clear()
        self._unsent.clear()

    def oldest(self, tables: Iterable[int], free_bytes: int | None) -> int | None:
        queued = [self._queued[table] for table in tables if table in self._queued] if self._queued else []
        return min((command.command_id for command in queued if command.holds(free_bytes)), default=None)

    def keeps(self, free_bytes: int | None, command_id: int | None = None) -> dict[int, int]:
        """What one command asks, or all of them."""
        return {
            table: queued.keep
            for table, queued in self._queued.items()
            if queued.holds(free_bytes) and command_id in (None, queued.command_id)
        }

    def decline(self, free_bytes: int, ids: Sequence[int]) -> None:
        """Answer the commands whose cause has passed."""
        for table, queued in list(self._queued.items()):
            if not queued.holds(free_bytes):
                self.carried_out(table, Outcome(queued.command_id, 0, ids[table], declined=True))

    def carried_out(self, table: int, outcome: Outcome) -> None:
        """Also for a command that reached only another copy: when it arrives here, it is already done."""
        if outcome.command_id == LOCAL:
            earlier = self._unsent_local.get(table)
            self._unsent_local[table] = outcome._replace(
                freed=outcome.freed + (earlier.freed if earlier else 0)
            )
            return
        self.highest_id = max(self.highest_id, outcome.command_id)
        self._last[table] = outcome
        if queued := self._queued.pop(table, None):
            self.receive(queued.command_id, table, queued.keep, queued.while_free_below)

    def take_unsent(self) -> list[pb.Eviction]:
        by_command: dict[int, dict[int, Outcome]] = {}
        for table, outcome in (*self._unsent_local.items(), *self._unsent):
            by_command.setdefault(outcome.command_id, {})[table] = outcome
        self._unsent, self._unsent_local = [], {}
        return [_as_message(command_id, outcomes) for command_id, outcomes in by_command.items()]


def _as_message(command_id: int, outcomes: Mapping[int, Outcome]) -> pb.Eviction:
    return pb.Eviction(
        command_id=command_id,
        tables=outcomes,
        freed_ids=[outcome.freed for outcome in outcomes.values()],
        left_ids=[outcome.left for outcome in outcomes.values()],
        error=next((outcome.error for outcome in outcomes.values() if outcome.error), ""),
        declined=any(outcome.declined for outcome in outcomes.values()),
    )
