"""Taking up new tokens and certificates, on SIGHUP or when their files change."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evictd.daemon.access import Access
from evictd.daemon.reloading import POLL_INTERVAL, content_of
from evictd.daemon.streams import StreamServer
from evictd.job.journal import Journal
from evictd_core.errors import InputError


@dataclass
class _Watched:
    name: str
    files: Sequence[str | None]
    reload: Callable[[], dict[str, object]]
    seen: list[bytes | None] = field(default_factory=list)
    loaded: list[bytes | None] = field(default_factory=list)


class Rotation:
    def __init__(self, access: Access, streams: StreamServer, journal: Journal) -> None:
        self._certificates, self._streams, self._journal = access.certificates, streams, journal
        self._watched = [_Watched("tokens", access.tokens.files, access.tokens.reload)]
        if access.certificates:
            self._watched.append(
                _Watched("certificates", access.certificates.files, access.certificates.reload)
            )
        self._note_expiry()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            for watched in self._watched:
                before, watched.seen = watched.seen, [content_of(Path(f)) for f in watched.files if f]
                # Half of a token is a token too, so wait until the files have stopped changing.
                # Refused ones are tried again, since a certificate may become valid.
                if before == watched.seen != watched.loaded:
                    watched.loaded = watched.seen if self._reload(watched) else []

    def reload(self) -> None:
        for watched in self._watched:
            watched.loaded = []
            self._reload(watched)

    def _reload(self, watched: _Watched) -> bool:
        journal, problems = self._journal, self._journal.credential_problems
        try:
            changes = watched.reload()
        except InputError as error:
            if problems.get(watched.name) != str(error):
                journal.warn(f"{watched.name}_refused", cause=str(error))
            problems[watched.name] = str(error)
            return False
        if problems.pop(watched.name, None) and not changes:
            journal.info(f"{watched.name}_accepted")
        if changes:
            self._note_expiry()
            journal.info(f"{watched.name}_rotated", **changes, streams_ended=self._streams.end_unwelcome())
        return True

    def _note_expiry(self) -> None:
        expiry = self._certificates.expiry if self._certificates else None
        self._journal.certificate_expiry = expiry.timestamp() if expiry else None
