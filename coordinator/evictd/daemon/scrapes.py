"""Writes the page of /metrics."""

import asyncio
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric

from evictd.daemon.metrics import Reading, families

_SAMPLES_AT_ONCE = 200
_LONGEST_YIELD = 2.0
_PIECE_BYTES = 32 * 2**10
_GZIP = 16 + zlib.MAX_WBITS


@dataclass(frozen=True, eq=False)
class Page:
    """Held compressed, since every line repeats the names of a table and its TBE."""

    gzipped: bytearray
    length: int

    def text(self) -> Iterator[bytes]:
        inflater, gzipped = zlib.decompressobj(_GZIP), memoryview(self.gzipped)
        for start in range(0, len(gzipped), _PIECE_BYTES):
            rest: bytes | memoryview = gzipped[start : start + _PIECE_BYTES]
            while rest:
                yield inflater.decompress(rest, _PIECE_BYTES)
                rest = inflater.unconsumed_tail
        yield inflater.flush()


@dataclass
class _Part:
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def scrape(read: Callable[[], Reading], is_busy: Callable[[], bool]) -> Page:
    """Written on the daemon's event loop, a little at a time, so that reports and commands go first.

    A thread would take the interpreter at each of gRPC's calls, and put the whole scrape before them.
    """
    now = asyncio.get_running_loop().time
    patient_until = now() + _LONGEST_YIELD
    deflater, gzipped, length = zlib.compressobj(1, wbits=_GZIP), bytearray(), 0
    for family in chain(families(read()), ProcessCollector(registry=None).collect()):
        samples = family.samples
        for start in range(0, len(samples), _SAMPLES_AT_ONCE):
            await asyncio.sleep(0.05 if is_busy() and now() < patient_until else 0)
            family.samples = samples[start : start + _SAMPLES_AT_ONCE]
            text = generate_latest(_Part(family))
            if start:
                text = text.split(b"\n", 2)[2]  # HELP and TYPE come once
            gzipped += deflater.compress(text)
            length += len(text)
        del samples  # before the next family is made
    gzipped += deflater.flush()
    return Page(gzipped, length)
