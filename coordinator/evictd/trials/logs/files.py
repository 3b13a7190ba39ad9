"""Opening a log by what it holds, whatever its name: compression, then format, then encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from evictd.trials.logs.cells import Cells, locate
from evictd.trials.logs.delimited import read_delimited
from evictd_core.errors import InputError

_PARQUET_ROWS = 65536


def _only_member(archive: IO[bytes]) -> IO[bytes]:
    folder = zipfile.ZipFile(archive)
    members = [name for name in folder.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
    if "[Content_Types].xml" in members or "mimetype" in members:
        raise InputError("this is a workbook; save its sheet as CSV")
    if len(members) != 1:
        raise InputError(f"this archive has {len(members)} files; unpack the one that is the log")
    try:
        return folder.open(members[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise InputError(f"this archive must be unpacked first: {error}") from None


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    b"\x04\x22\x4d\x18": lambda file: pa.CompressedInputStream(file, "lz4"),
    b"PK\x03\x04": _only_member,
}


def _windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 come, nearly always, from a Western edition of Windows."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "backslashreplace"), error.end


codecs.register_error("evictd-windows-1252", _windows_1252)


def read_file(
    path: Path, wanted: Sequence[str], notes: list[str]
) -> Iterator[tuple[dict[str, Cells], float]]:
    """The wanted columns, a stretch at a time, each with the fraction of the file that has been read."""
    try:
        with ExitStack() as stack:
            raw = stream = stack.enter_context(path.open("rb"))
            for magic, decompress in _DECOMPRESSORS.items():
                if raw.peek().startswith(magic):
                    stream = stack.enter_context(io.BufferedReader(decompress(raw)))
                    break
            start = stream.peek()
            if start.startswith(b"PAR1"):
                yield from _read_parquet(raw if stream is raw else _unpacked(stream, stack), wanted)
                return
            text = stack.enter_context(io.TextIOWrapper(stream, *_encoding(start)))
            size = path.stat().st_size
            for columns in read_delimited(text, wanted, notes):
                yield columns, raw.tell() / size
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise InputError(f"the file cannot be read: {cause}") from None


def _encoding(start: bytes) -> tuple[str, str]:
    """The codec, and its error handler."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16", "strict"
    if b"\0" in start.partition(b"\n")[0]:
        raise InputError("this is not CSV, TSV or Parquet; text is UTF-8, or UTF-16 with a byte-order mark")
    return "utf-8-sig", "evictd-windows-1252"


def _unpacked(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """Parquet is read from its end, which a decompressor cannot seek."""
    file = stack.enter_context(TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, file)
    return file


def _read_parquet(file: IO[bytes], wanted: Sequence[str]) -> Iterator[tuple[dict[str, Cells], float]]:
    try:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        header = parquet.schema_arrow.names
        names = {name: header[position] for name, position in locate(wanted, header).items()}
        done = 0
        for batch in parquet.iter_batches(_PARQUET_ROWS, columns=set(names.values()), use_threads=False):
            rows = np.arange(done + 1, done + 1 + len(batch))
            done += len(batch)
            columns = {name: Cells(name, _plain(name, batch[stored]), rows) for name, stored in names.items()}
            yield columns, done / parquet.metadata.num_rows
    except pa.ArrowException as error:
        raise InputError(f"the Parquet file is damaged or cut short ({error})") from None


def _plain(column: str, values: pa.Array) -> pa.Array:
    if pa.types.is_nested(values.type):
        raise InputError(f"column {column!r} holds {values.type}; a cell must be one number or text")
    if pa.types.is_dictionary(values.type):
        return values.dictionary_decode()
    return values.storage if isinstance(values, pa.ExtensionArray) else values
