"""The newest messages of one kind, bounded in number and in bytes."""

from collections import OrderedDict
from collections.abc import Iterator, KeysView, Sequence
from typing import Generic, NamedTuple, TypeVar, overload

from google.protobuf.message import Message

from evictd_proto.v1 import operator_pb2 as operator

Entry = TypeVar("Entry", operator.Decision, operator.ShareChange, operator.DiskPeriod, operator.Event)


class _Stored(NamedTuple):
    fixed: bytes
    changing: Message | None
    cost: int

    def encoded(self) -> bytes:
        """One encoding after another reads as the two messages merged."""
        return self.fixed if self.changing is None else self.fixed + self.changing.SerializeToString()


class History(Sequence[Entry], Generic[Entry]):
    """Oldest first. The newest entry stays, however large. Entries are kept encoded, and read as copies."""

    def __init__(self, kind: type[Entry], most_entries: int, most_bytes: int) -> None:
        self._kind: type[Entry] = kind
        self._most_entries, self._most_bytes = most_entries, most_bytes
        self._entries: OrderedDict[int, _Stored] = OrderedDict()
        self.nbytes = 0

    def add(self, key: int, entry: Entry) -> None:
        self._store(key, _Stored(data := entry.SerializeToString(), None, len(data)))

    def add_unsettled(self, key: int, changing: Entry, cost: int, fixed: bytes = b"") -> None:
        """An entry with a part that is held as it is until `settle`. `cost` is that part's bytes as an object."""
        self._store(key, _Stored(fixed, changing, len(fixed) + cost))

    def settle(self, key: int) -> None:
        if stored := self._entries.get(key):
            self.nbytes -= stored.cost
            self._store(key, _Stored(data := stored.encoded(), None, len(data)))

    def encoded(self, key: int = 0) -> Iterator[bytes]:
        """Newest first: all entries, or the one with this key."""
        if not key:
            return (stored.encoded() for stored in reversed(self._entries.values()))
        return iter([self._entries[key].encoded()] if key in self._entries else [])

    def items(self) -> Iterator[tuple[int, bytes]]:
        return ((key, stored.encoded()) for key, stored in self._entries.items())

    def keys(self) -> KeysView[int]:
        return self._entries.keys()

    def pop(self, key: int) -> Entry | None:
        if (stored := self._entries.pop(key, None)) is None:
            return None
        self.nbytes -= stored.cost
        return self._decode(stored)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return map(self._decode, list(self._entries.values()))

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        entries = list(self._entries.values())
        return (
            list(map(self._decode, entries[index]))
            if isinstance(index, slice)
            else self._decode(entries[index])
        )

    def _decode(self, stored: _Stored) -> Entry:
        return self._kind.FromString(stored.encoded())

    def _store(self, key: int, stored: _Stored) -> None:
        self._entries[key] = stored
        self.nbytes += stored.cost
        while len(self) > self._most_entries or (self.nbytes > self._most_bytes and len(self) > 1):
            self.nbytes -= self._entries.popitem(last=False)[1].cost
