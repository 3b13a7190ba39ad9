"""Joins a worker's stores to its state machine: their counts go in, and its evictions come out."""

import logging
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from evictd_core.errors import InputError
from evictd_core.tables import LONGEST_ERROR, Placement, TableSpec, TableStats
from evictd_worker.agent.machine import Agree, Step, WorkerMachine
from evictd_worker.agent.stats import Measures, Meter
from evictd_worker.shortcuts import shortcut
from evictd_worker.stores import (
    DiskTier,
    EvictingStore,
    Gate,
    GatedStore,
    SpillingStore,
    SteerableStore,
    Steering,
    Store,
)

log = logging.getLogger("evictd")

_Count = Callable[[], list[int]]


class Stores:
    """Several stores, seen as one list of tables."""

    def __init__(self, stores: Sequence[Store], placement: Placement | None = None) -> None:
        """`placement` serves the tables that declare none."""
        if isinstance(stores, Store):
            raise InputError("give the agent a list of stores, as in Agent([tbe])")
        stores = list(stores)
        self.tbes: dict[str, list[TableSpec]] = {}
        self._stores: list[tuple[Store, list[str]]] = []
        self._failing = False
        self._tiers: list[DiskTier] = [
            tier for store in stores if isinstance(store, SpillingStore) for tier in store.disk_tiers()
        ]
        for store in (*stores, *self._tiers):
            if not isinstance(store, Store):
                raise InputError(
                    f"a {type(store).__name__} is no store: it needs name, table_specs() and counts()"
                )
            evicts = isinstance(store, EvictingStore)
            specs = [
                replace(spec, evictable=spec.evictable and evicts, placement=spec.placement or placement)
                for spec in store.table_specs()
            ]
            self.tbes.setdefault(store.name, []).extend(specs)
            self._stores.append((store, [spec.name for spec in specs]))
        # Stores that share a TBE name are declared together, and counts follow the declaration.
        order = list(self.tbes)
        self._stores.sort(key=lambda entry: order.index(entry[0].name))
        self._meter = Meter(self._stores, self._tiers)
        counters = [_counter(store, names) for store, names in self._stores]
        self.counts: _Count = counters[0] if len(counters) == 1 else partial(_joined_counts, counters)
        self._evicting = [(store, names) for store, names in self._stores if isinstance(store, EvictingStore)]
        self._steerable = [store for store in stores if isinstance(store, SteerableStore)]
        self.steerable = [
            n for store, names in self._stores if isinstance(store, SteerableStore) for n in names
        ]
        self._steering = Steering()

    def stats(self) -> Mapping[str, TableStats]:
        return self._meter.totals()

    def last_measures(self) -> Measures:
        return Measures(self._meter.totals(), disks=self._meter.disks([]))

    def measures(self, *, with_scores: bool = False) -> Measures:
        return self._meter.measures(with_scores=with_scores)

    def set_gate(self, gate: Gate | None) -> None:
        for store, _ in self._stores:
            if isinstance(store, GatedStore):
                store.set_gate(gate)
        if gate is None:
            self._steer(Steering())

    def _steer(self, steering: Steering) -> None:
        self._steering = steering
        for store in self._steerable:
            store.steer(steering)

    def evict(self, keep: Mapping[str, int]) -> tuple[list[int], str]:
        """A store that raises is reported to the coordinator, and training goes on."""
        failure = ""
        for store, names in self._evicting:
            if own := {name: keep[name] for name in names if name in keep}:
                try:
                    store.evict(own)
                except Exception as error:
                    failure = ascii(error)[:LONGEST_ERROR]
                    if not self._failing:
                        log.exception("evictd: TBE %r failed to evict; training goes on", store.name)
        self._failing = bool(failure)
        return self.counts(), failure

    def step(
        self,
        machine: WorkerMachine,
        now: float,
        agree: Callable[[Agree], list[int]] | None = None,
        lock: AbstractContextManager[object] | None = None,
        read_free_bytes: Callable[[], int] | None = None,
    ) -> None:
        """Take the machine through the end of a training step."""
        lock = lock or nullcontext()
        ids = self.counts()
        with lock:
            for tier in self._tiers:
                machine.note_room_made(tier.take_room_made(), ids)
            for store in self._steerable if self._steering.swapping else ():
                machine.note_room_made(store.take_swapped(), ids)
            free_bytes = read_free_bytes() if read_free_bytes and machine.wants_free_bytes else None
            rest = machine.step(ids, now, free_bytes)
        if rest:
            self.run(rest, agree, lock)
        if machine.steering is not self._steering:
            self._steer(machine.steering)
        if machine.wants_stats(now):
            measures = self.measures(with_scores=machine.wants_scores)
            with lock:
                machine.take_stats(measures, now)

    def run(
        self, step: Step, agree: Callable[[Agree], list[int]] | None, lock: AbstractContextManager[object]
    ) -> None:
        """Answer the machine's requests. The lock is held while the machine runs, and never while it waits."""
        answer: object = None
        while True:
            with lock:
                try:
                    request = step.send(answer)
                except StopIteration:
                    return
            try:
                if isinstance(request, Agree):
                    assert agree is not None, "tables with copies need a way to agree"
                    answer = agree(request)
                else:
                    log.debug("evictd: trimming to %r (%s)", request.keep, request.command_id or "local")
                    answer = self.evict(request.keep)
            except BaseException:
                with lock:
                    step.close()
                raise


def _counter(store: Store, names: list[str]) -> _Count:
    if (in_order := shortcut(store, "counts", "_counts_in_order")) and list(store.counts()) == names:
        return in_order
    return partial(_checked_counts, store, names)


def _joined_counts(counters: list[_Count]) -> list[int]:
    ids: list[int] = []
    for count in counters:
        ids += count()
    return ids


def _checked_counts(store: Store, names: list[str]) -> list[int]:
    counts = store.counts()
    try:
        # Most stores give their tables in order, which spares looking each one up.
        own = list(counts.values()) if list(counts) == names else [counts[name] for name in names]
        return array("Q", own).tolist()  # it takes nothing but integers of 0 or more
    except (KeyError, TypeError, OverflowError):
        problem = f"must count each of {names} in integers of 0 or more, not {counts}"
        raise InputError(f"TBE {store.name!r} {problem}") from None
