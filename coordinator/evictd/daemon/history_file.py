"""Keeps the archive through a restart, in a file beside the state file.

The file is a line of JSON with `version` and `last_id`, and then a GetHistoryResponse in gzip, which has a checksum.
"""

import asyncio
import contextlib
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from evictd.daemon.answers import repeated
from evictd.daemon.state_file import replacing
from evictd.job.archive import Kind
from evictd.job.journal import Journal
from evictd_core.units import LARGEST
from evictd_proto.v1 import operator_pb2 as operator

FORMAT_VERSION = 1
MOST_BYTES = 224 * 2**10
"""With its draft and two files set aside, it fits a state volume of 1 MiB, past which Kubernetes evicts the pod."""
ROUTINE_DELAY = 30.0
"""The seconds for which routine entries may wait to be stored."""
RESERVED_IDS = 100_000
"""The file claims so many IDs in advance, so that the daemon after a crash uses none twice."""
_POLL_INTERVAL = 0.5
_BYTES_PER_SECOND = 200_000
"""How much a flood of rare events may have compressed."""
_LONGEST_HEADING = 1024
_LARGEST_BODY = 32 * 2**20


class HistoryFile:
    def __init__(self, state_file: Path, journal: Journal) -> None:
        self._path, self._journal = state_file.with_name(f"{state_file.name}.history"), journal
        self._may_replace, self._is_failing = True, False

    def restore(self) -> None:
        """A file that cannot be used is moved aside, and the daemon starts without it."""
        try:
            with self._path.open("rb") as file:
                heading = json.loads(file.readline(_LONGEST_HEADING))
                version, last_id = heading["version"], heading.get("last_id")
                if type(last_id) is int and 0 <= last_id < LARGEST // 2:
                    self._journal.last_id = last_id
                if version > FORMAT_VERSION:
                    cause = f"it has version {version}, and this evictd reads up to {FORMAT_VERSION}"
                    return self._set_aside("newer", cause)
                with gzip.GzipFile(fileobj=file) as body:
                    stored = operator.GetHistoryResponse.FromString(body.read(_LARGEST_BODY))
                    if body.read(1) or body.mtime is None:
                        raise ValueError("the body is too large, or absent")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (gzip.BadGzipFile, zlib.error, EOFError, DecodeError):
            return self._set_aside("damaged", "its entries are damaged")
        except (ValueError, TypeError, KeyError, RecursionError):
            return self._set_aside("damaged", "it is damaged, or no history")
        except OSError as error:
            return self._set_aside("damaged", f"it cannot be read: {error.strerror}")
        self._journal.last_id = max([self._journal.last_id, *(each.id for each in stored.decisions)])
        self._journal.archive.restore(stored)
        starts_and_stops = [event for event in stored.events if event.name in ("listening", "stopping")]
        if starts_and_stops and max(starts_and_stops, key=lambda event: event.time).name == "listening":
            lost = f"up to {ROUTINE_DELAY:g} s of routine entries; decision IDs skip ahead"
            self._journal.warn("restarted_after_a_crash", lost=lost)
        return None

    async def keep_up(self, stopped: asyncio.Event) -> None:
        """Store what is new until `stopped`, and then once more."""
        journal, archive, now = self._journal, self._journal.archive, asyncio.get_running_loop().time
        while self._may_replace and not stopped.is_set():
            additions, rare_additions, last_id = archive.additions, archive.rare_additions, journal.last_id
            size, stored_at = await self._store(last_id + RESERVED_IDS), now()
            while not stopped.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stopped.wait(), _POLL_INTERVAL)
                waited = now() - stored_at
                if (
                    journal.last_id - last_id > RESERVED_IDS // 2
                    or (archive.rare_additions > rare_additions and waited * _BYTES_PER_SECOND > size)
                    or (waited > ROUTINE_DELAY and (archive.additions > additions or self._is_failing))
                ):
                    break
        if self._may_replace:
            await self._store(journal.last_id)

    async def _store(self, last_id: int) -> int:
        """The entries are encoded already, and a thread compresses and writes them. Returns their bytes."""
        kinds = self._journal.lasting()
        try:
            await asyncio.to_thread(_write, self._path, last_id, kinds)
        except OSError as error:
            if not self._is_failing:
                self._journal.warn("history_not_stored", file=str(self._path), cause=error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False
        return sum(map(_size, kinds))

    def _set_aside(self, suffix: str, cause: str) -> None:
        aside = self._path.with_name(f"{self._path.name}.{suffix}")
        try:
            self._path.replace(aside)
        except OSError as error:
            self._may_replace = False
            cause += f"; it stays, and no history is stored, as it cannot be moved: {error.strerror}"
            self._journal.warn("history_not_restored", file=str(self._path), cause=cause)
        else:
            self._journal.warn("history_not_restored", file=str(self._path), cause=cause, kept_as=str(aside))


def _write(path: Path, last_id: int, kinds: list[Kind]) -> None:
    """Where not everything fits, the kinds that take most room lose their oldest entries."""
    heading = json.dumps({"version": FORMAT_VERSION, "last_id": last_id}).encode() + b"\n"
    room = max(map(_size, kinds))
    while True:
        pieces = (piece for kind in kinds for piece in repeated(kind.field, _newest(kind, room)))
        content = heading + gzip.compress(b"".join(pieces), compresslevel=4)
        if len(content) <= MOST_BYTES:
            break
        room = int(0.9 * room * MOST_BYTES / len(content))
    with replacing(path) as file:
        file.write(content)


def _size(kind: Kind) -> int:
    return sum(map(len, kind.entries))


def _newest(kind: Kind, room: int) -> Iterator[bytes]:
    for entry in kind.entries:
        if len(entry) <= room:
            room -= len(entry)
            yield entry
