"""The server's end. All that it needs is checked first, and then applied one export at a time."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from evictd_core.errors import InputError
from evictd_worker.distributed import files
from evictd_worker.distributed.exports import listing
from evictd_worker.distributed.exports.edits import Source
from evictd_worker.distributed.exports.listing import Entry, ExportReport
from evictd_worker.tables import ServingTBE
from evictd_worker.tables.saving.state_dicts import holding
from evictd_worker.tables.storage import RowStore

SMALL_BYTES = 32 << 20
"""So much memory is spent to keep lookups from waiting for the disk."""

_Positions = dict[ServingTBE, str | None]


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.held_still: Counter[ServingTBE] = Counter()


_this_thread = _ThisThread()


class NoExportError(InputError, FileNotFoundError):
    """The folder has none yet."""


class _OvertakenError(Exception):
    """Another thread has changed the rows."""


def load_export(
    module: torch.nn.Module, folder: str | os.PathLike[str], *, second_copy: bool = False
) -> ExportReport:
    """Bring a `ServingTBE`, or all those in a module, to the latest export that `save_export` published.

    Tables are matched by name. Other threads may go on serving, and wait only while rows change. A full copy takes
    the place of the old rows; with `second_copy` it is built beside them, so that lookups need not wait for it.

    A damaged export raises `InputError` and changes nothing. A folder without one raises `FileNotFoundError`.
    A server follows its folder wherever that leads, also back to an older export. It needs no right to write. Where
    `flock` does not reach across hosts, a slow one can lose an old export, and then starts again from the new one.
    """
    folder, tbes, done = Path(folder), _serving_tbes(module), ExportReport(0)
    if _this_thread.held_still.keys() & tbes:
        raise InputError(
            "load_export cannot run inside between_exports; under asyncio, do not await in that block"
        )
    for tbe in tbes:
        tbe._notice_a_fork()
    while True:
        # In this order, a position is never newer than the listing.
        positions = {tbe: tbe._position for tbe in tbes}
        if (listed := listing.read(folder)) is None:
            raise NoExportError(f"{folder} has no export; save_export writes one")
        try:
            with ExitStack() as locks:
                steps, reader = [], locks.enter_context(closing(files.Reader()))
                for entry, takers in _route(listed.entries, positions):
                    locks.enter_context(files.locked(folder / entry.name, shared=True))
                    steps.append(_Step(folder, entry, takers, reader))
                for step in steps:
                    step.prepare(alone=len(steps) == 1, second_copy=second_copy)
                for step in steps:
                    done = step.take(done)
            return replace(done, number=listed.entries[-1].number)
        except _OvertakenError:
            continue
        except FileNotFoundError as error:
            if listing.read(folder) == listed:  # If not, it was compacted away before we had its lock.
                raise InputError(f"the export in {folder} is damaged: {error.filename} is missing") from error


@contextmanager
def between_exports(module: torch.nn.Module) -> Iterator[None]:
    """Within it, all the module's `ServingTBE`s stay at one export. Other threads' lookups wait until it ends.

    Give it the same module as `load_export`. Keep it short, and neither hand its lookups to a pool nor `await` in it.
    """
    tbes = Counter(_serving_tbes(module))
    with holding(tbes):
        _this_thread.held_still += tbes
        try:
            yield
        finally:
            _this_thread.held_still -= tbes


def _serving_tbes(module: torch.nn.Module) -> list[ServingTBE]:
    inside = module.modules() if isinstance(module, torch.nn.Module) else ()
    if not (tbes := [each for each in inside if isinstance(each, ServingTBE)]):
        raise InputError(f"exports go into a ServingTBE, and this {type(module).__name__} holds none")
    return tbes


def _route(entries: Sequence[Entry], positions: _Positions) -> Iterator[tuple[Entry, _Positions]]:
    """The entries to apply, each with the TBEs that take it and where they will be by then."""
    positions = dict(positions)
    for place, entry in enumerate(entries):
        if entry.full:
            onward = {later.id for later in entries[place:]}
            takers = {tbe: position for tbe, position in positions.items() if position not in onward}
        else:
            takers = {tbe: position for tbe, position in positions.items() if position == entry.after}
        if takers:
            yield entry, takers
            positions |= dict.fromkeys(takers, entry.id)


class _Step:
    """One full copy or delta, on its way into the TBEs that take it."""

    def __init__(self, folder: Path, entry: Entry, takers: _Positions, reader: files.Reader) -> None:
        self._entry, self._takers = entry, takers
        self._source = Source(folder / entry.name, list(takers), reader)
        self._staged: dict[ServingTBE, RowStore] = {}
        self._rows = self._evicted = 0

    def prepare(self, *, alone: bool, second_copy: bool) -> None:
        """Find any damage, while lookups go on."""
        if self._entry.full and (second_copy or self._held_bytes() <= SMALL_BYTES):
            self._staged = {tbe: tbe._new_store() for tbe in self._takers}
            self._rows, _ = self._source.apply(self._staged)
            return
        if alone and self._source.nbytes <= SMALL_BYTES:
            self._source.runs.read_into_memory()
        self._source.verify()

    def take(self, done: ExportReport) -> ExportReport:
        if self._source.nbytes <= SMALL_BYTES and not self._staged:
            self._source.runs.read_into_memory()
        with holding(self._takers):
            if any(tbe._position != position for tbe, position in self._takers.items()):
                raise _OvertakenError
            for tbe in self._takers:
                tbe._begin_change()
            if self._staged:
                for tbe in self._takers:
                    tbe._store, self._staged[tbe] = self._staged[tbe], tbe._store
            else:
                self._change_in_place()
            for tbe in self._takers:
                tbe._end_change(self._entry.id)
        self._staged.clear()  # Only now, since giving the old rows back takes time.
        self._source.runs.free_memory()
        time.sleep(0)  # Lookups that waited get their turn before the next step.
        full = self._entry.full
        return ExportReport(
            done.number,
            done.full or full,
            done.deltas + (not full),
            done.rows + self._rows,
            done.evicted + self._evicted,
        )

    def _held_bytes(self) -> int:
        with holding(self._takers):
            return sum(int((tbe._store.counts * tbe._store.row_bytes).sum()) for tbe in self._takers)

    def _change_in_place(self) -> None:
        stores = {tbe: tbe._store for tbe in self._takers}
        if self._entry.full:
            self._source.clear(stores)
        self._rows, self._evicted = self._source.apply(stores)
