"""The worker's half of promise 4: each command is carried out at most once, and always answered."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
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
        return any(map(attrgetter("while_free_below"), self._queued.values()))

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
        if not (holding := self._holding(free_bytes)):
            return None
        return min([holding[table].command_id for table in tables if table in holding], default=None)

    def keeps(self, free_bytes: int | None, command_id: int | None = None) -> dict[int, int]:
        """What one command asks, or all of them."""
        holding = self._holding(free_bytes)
        return {table: own.keep for table, own in holding.items() if command_id in (None, own.command_id)}

    def decline(self, free_bytes: int, ids: Sequence[int]) -> None:
        """Answer the commands whose cause has passed."""
        holding = self._holding(free_bytes)
        passed = {table: own.command_id for table, own in self._queued.items() if table not in holding}
        self._answer(_outcomes({table: (own, 0, ids[table], "", True) for table, own in passed.items()}))

    def carried_out(self, command_id: int, freed: Mapping[int, int], ids: Sequence[int], error: str) -> None:
        """Also for a command that reached only another copy: when it arrives here, it is already done."""
        earlier = self._unsent_local
        if command_id == LOCAL:
            freed = {t: n + (earlier[t].freed if t in earlier else 0) for t, n in freed.items() if n or error}
        outcomes = _outcomes({t: (command_id, n, ids[t], error, False) for t, n in freed.items()})
        if command_id == LOCAL:
            earlier.update(outcomes)
        elif outcomes:
            self.highest_id = max(self.highest_id, command_id)
            self._answer(outcomes)

    def _answer(self, outcomes: Mapping[int, Outcome]) -> None:
        self._last.update(outcomes)
        for table, outcome in outcomes.items():
            if table in self._queued and (queued := self._queued[table]).command_id <= outcome.command_id:
                del self._queued[table]
                if queued.command_id == outcome.command_id:
                    self._unsent += [(table, outcome)]
                else:
                    self.receive(queued.command_id, table, queued.keep)

    def _holding(self, free_bytes: int | None) -> dict[int, _Queued]:
        """The commands whose cause, if they name one, has not passed."""
        free = math.inf if free_bytes is None else free_bytes
        queued = self._queued.items()
        return {
            table: own for table, own in queued if not own.while_free_below or free < own.while_free_below
        }

    def take_unsent(self) -> list[pb.Eviction]:
        by_command: dict[int, dict[int, Outcome]] = {}
        for table, outcome in (*self._unsent_local.items(), *self._unsent):
            by_command.setdefault(outcome.command_id, {})[table] = outcome
        self._unsent, self._unsent_local = [], {}
        return [_as_message(command_id, outcomes) for command_id, outcomes in by_command.items()]


def _outcomes(fields: Mapping[int, tuple[int, int, int, str, bool]]) -> dict[int, Outcome]:
    """Without running the constructor's Python for each table."""
    return dict(zip(fields, map(tuple.__new__, repeat(Outcome), fields.values()), strict=True))


def _as_message(command_id: int, outcomes: Mapping[int, Outcome]) -> pb.Eviction:
    return pb.Eviction(
        command_id=command_id,
        tables=outcomes,
        freed_ids=[outcome.freed for outcome in outcomes.values()],
        left_ids=[outcome.left for outcome in outcomes.values()],
        error=next((outcome.error for outcome in outcomes.values() if outcome.error), ""),
        declined=any(outcome.declined for outcome in outcomes.values()),
    )
