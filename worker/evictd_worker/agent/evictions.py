"""The worker's half of promise 4: each command is carried out at most once, and always answered."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from evictd_proto.v1 import coordinator_pb2 as pb

LOCAL = 0
"""Stands in for the command ID of an eviction that the worker decided by itself."""


class Outcome(NamedTuple):
    command_id: int
    freed: int
    left: int
    error: str = ""


class Evictions:
    """Commands and their outcomes, by table number."""

    def __init__(self) -> None:
        self.highest_id = 0
        self._queued: dict[int, tuple[int, int]] = {}
        self._last: dict[int, Outcome] = {}
        self._unsent: list[tuple[int, Outcome]] = []
        self._unsent_local: dict[int, Outcome] = {}

    @property
    def any_queued(self) -> bool:
        return bool(self._queued)

    @property
    def any_unsent(self) -> bool:
        return bool(self._unsent or self._unsent_local)

    def receive(self, command_id: int, table: int, keep: int) -> None:
        self.highest_id = max(self.highest_id, command_id)
        last = self._last.get(table)
        if last is None or command_id > last.command_id:
            self._queued[table] = command_id, keep
        elif command_id == last.command_id:
            self._unsent.append((table, last))
        else:
            self._unsent.append((table, Outcome(command_id, 0, min(keep, last.left))))

    def forget_stream(self) -> None:
        """The coordinator sends again what it still wants, and a restarted one would judge afresh."""
        self._queued.clear()
        self._unsent.clear()

    def oldest(self, tables: Iterable[int]) -> int | None:
        return min((self._queued[table][0] for table in tables if table in self._queued), default=None)

    def keeps(self, command_id: int) -> dict[int, int]:
        return {table: keep for table, (queued_id, keep) in self._queued.items() if queued_id == command_id}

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
            self.receive(queued[0], table, queued[1])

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
    )
