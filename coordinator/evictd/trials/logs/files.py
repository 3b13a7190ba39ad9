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

from evictd.trials.logs.cells import Cells, is_list, locate, plain
from evictd.trials.logs.delimited import read_delimited
from evictd_core.errors import InputError

_PARQUET_ROWS = 65536
_PARQUET_VALUES = 1 << 20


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
    path: Path, wanted: Sequence[str], names: Sequence[str] | None, notes: list[str]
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
                if names:
                    raise InputError("a Parquet file names its own columns; leave out --columns")
                yield from _read_parquet(raw if stream is raw else _unpacked(stream, stack), wanted)
                return
            text = stack.enter_context(io.TextIOWrapper(stream, *_encoding(start)))
            size = path.stat().st_size
            for columns in read_delimited(text, wanted, names, notes):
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
        done, stored_names = 0, set(names.values())
        size = _rows_in_batch(parquet.metadata, stored_names)
        for batch in parquet.iter_batches(size, columns=stored_names, use_threads=False):
            rows = np.arange(done + 1, done + 1 + len(batch))
            done += len(batch)
            columns = {
                name: Cells(name, _checked(name, plain(batch[stored])), rows)
                for name, stored in names.items()
            }
            yield columns, done / parquet.metadata.num_rows
    except pa.ArrowException as error:
        raise InputError(f"the Parquet file is damaged or cut short ({error})") from None


def _rows_in_batch(metadata: pyarrow.parquet.FileMetaData, columns: set[str]) -> int:
    """Fewer where cells are long lists, so that memory stays bounded."""
    if not metadata.num_rows:
        return _PARQUET_ROWS
    group = metadata.row_group(
        max(range(metadata.num_row_groups), key=lambda n: metadata.row_group(n).num_rows)
    )
    prefixes = tuple(f"{column}." for column in columns)
    chunks = map(group.column, range(group.num_columns))
    listed = sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith(prefixes))
    return min(_PARQUET_ROWS, _PARQUET_VALUES * int(group.num_rows) // int(listed + 1) + 1)


def _checked(column: str, values: pa.Array) -> pa.Array:
    if pa.types.is_nested(values.type.value_type if is_list(values.type) else values.type):
        raise InputError(
            f"column {column!r} holds {values.type}; a cell must be a number, text, or a list of them"
        )
    return values
