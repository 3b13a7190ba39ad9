import bz2
import csv
import gzip
import io
import lzma
import os
import re
import tracemalloc
import uuid
import zipfile
from datetime import date, datetime
from decimal import Decimal
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evictd.trials import events as event_files
from evictd.trials.logs import delimited, read_log, split_names
from evictd_core.errors import InputError

CLEAN = """\
userId,city,rating,time
7,Oslo,2.5,30
-3,São Paulo,4,10
9007199254740993,Oslo,0.5,20
"""
COLUMNS = {"id_columns": ["userId", "city", "userId+city"], "label_column": "rating", "time_column": "time"}


@pytest.fixture
def read(tmp_path):
    """Read text, bytes, a table or a path into {table: each event's ID, None or bag, "labels", "notes"}."""
    numbers = count()

    def read(content, **columns):
        scratch = tmp_path / str(next(numbers))
        scratch.mkdir()
        path = scratch / "log"
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        elif isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            path = content
        log = read_log(path, scratch, **(columns or COLUMNS))
        (events,) = log.events.batches(log.events.events)
        ids = {table: bags_of(events, table) for table in events.ids}
        return ids | {"labels": events.labels.tolist(), "notes": list(log.notes)}

    return read


def bags_of(events, table):
    bags = np.split(events.ids[table], events.lengths[table].cumsum()[:-1])
    return [bag.tolist() if len(bag) > 1 else next(iter(bag.tolist()), None) for bag in bags]


def one_column(*cells):
    return "id,other\n" + "".join(f"{cell},x\n" for cell in cells)


def order_of(read, *times):
    log = "id;time\n" + "".join(f"{place};{time}\n" for place, time in enumerate(times))
    return read(log, id_columns=["id"], time_column="time")["id"]


def zipped(**members):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as folder:
        for name, content in members.items():
            folder.writestr(name, content)
    return archive.getvalue()


def parquet(table):
    file = io.BytesIO()
    pq.write_table(table, file)
    return file.getvalue()


def test_a_clean_file_is_read_in_time_order(read):
    log = read(CLEAN)
    assert log["userId"] == [-3, 2**53 + 1, 7]
    assert log["labels"] == [4, 0.5, 2.5]
    assert log["city"][0] != log["city"][1] == log["city"][2]
    assert len(set(log["userId+city"])) == 3
    assert log["notes"] == ["the rows were not in order of 'time', and have been sorted"]


TABLE = pa.table(
    {
        "USER_ID": [7, -3, 2**53 + 1],
        "city": pa.array(["Oslo", "São Paulo", "Oslo"]).dictionary_encode(),
        "rating": [Decimal("2.5"), Decimal(4), Decimal("0.5")],
        "time": [datetime(2024, 1, day) for day in (30, 10, 20)],
    }
)
EXPORTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "double colons": CLEAN.replace(",", "::"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "accent apart": CLEAN.replace("ã", "a\u0303"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "title": "Ratings by userId, city\nExported,today\n\n" + CLEAN,
    "blank lines": CLEAN.replace("\n", "\n\n") + "   \n,,,\n",
    "comments": CLEAN.replace("\n7", "\n# checked\n7"),
    "letter case": CLEAN.replace("userId,city", "User ID ,CITY"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "quotes after spaces": re.sub(r"[^,\n]+", r' "\g<0>"', CLEAN),
    "separator ends rows": CLEAN.replace("0\n", "0,\n"),
    "separator ends header": CLEAN.replace("time\n", "time,\n"),
    "joined exports": CLEAN.replace("\n-3", "\n\ufeffuserId,city,rating,time\n-3"),
    "integers as floats": CLEAN.replace("\n7,", "\n7.0,").replace("-3,", "-3.00E+00,"),
    "thousands marked": CLEAN.replace("9007199254740993", '"9,007,199,254,740,993"'),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped(log=CLEAN),
    "parquet": TABLE,
    "parquet in gzip": gzip.compress(parquet(TABLE)),
    "parquet with days": TABLE.set_column(3, "time", [[date(2024, 1, day) for day in (30, 10, 20)]]),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_reads_as_the_clean_file(read, export):
    assert read(EXPORTS[export]) == read(CLEAN)


NAMED = COLUMNS | {"columns": ["userId", "city", "rating", "time"]}
ROWS = CLEAN.partition("\n")[2]
WITHOUT_HEADER = {
    "commas": ROWS,
    "tabs": ROWS.replace(",", "\t"),
    "double colons": ROWS.replace(",", "::"),
    "double colons, from windows": ROWS.replace(",", "::").replace("\n", "\r\n\r\n").encode("cp1252"),
    "semicolons and decimal commas": ROWS.replace(",", ";").replace(".", ","),
    "byte-order mark": "\ufeff" + ROWS,
    "separator ends rows": ROWS.replace("\n", ",\n"),
    "a header after all": CLEAN.replace("userId", "USER_ID"),
    "gzip": gzip.compress(ROWS.encode()),
}


@pytest.mark.parametrize("export", WITHOUT_HEADER)
def test_named_columns_stand_for_a_header(read, export):
    assert read(WITHOUT_HEADER[export], **NAMED) == read(CLEAN)


@pytest.mark.parametrize("title", ["Ratings\n\n", "sep=,\n\n", "Ratings of May,,,\n,,,\n"])
def test_a_title_above_rows_without_a_header_is_left_out_with_a_note(read, title):
    log, clean = read(title + ROWS, **NAMED), read(CLEAN)
    assert log == clean | {
        "notes": ["what stands above row 3 is taken for a title, and left out", *clean["notes"]]
    }


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (ROWS, "userId,city,rating", "row 1 has 4 cells, but --columns has 3"),
        (ROWS, "userId", "row 1 has 4 cells, but --columns has 1"),
        (
            ROWS.replace(",", "::") + "8::Rome\n",
            "userId,b,c,d",
            "row 4 has 2 cells, but --columns has 4: '8::Rome'",
        ),
        (ROWS, "a,b,c,d", "there is no column 'userId'; --columns has 'a', 'b'"),
        (ROWS, "userId,userId,c,d", "columns 1 and 2 are both 'userId'"),
        (ROWS, "userId,C1..C999999999999", "over at most 10,000 columns"),
        (TABLE, "userId,b,c,d", "names its own columns; leave out --columns"),
    ],
)
def test_names_that_do_not_suit_the_file_are_refused(read, content, columns, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content, id_columns=["userId"], columns=split_names(columns))


def test_a_row_that_reads_like_the_given_names_is_an_event(read):
    assert read("5,6\n0,7\n", id_columns=["0"], columns=["0", "1"])["0"] == [5, 0]


def test_a_log_like_criteos_has_tabs_empty_cells_and_hexadecimal_ids(read):
    names = split_names("label,I1..I13,C1..C26")
    keys = ["68fd1e64", "12345678", "1e500000", "00001e05", "00100000", "0e000000", "00000000", ""]
    rows = [["0", *[""] * 13, *(keys[(row + column) % 8] for column in range(26))] for row in range(16)]
    rows.append(["1", *[""] * 39])
    text = "".join("\t".join(row) + "\n" for row in rows)
    log = read(text, id_columns=split_names("C1..C26"), columns=names)
    for column, name in enumerate(names[14:], start=14):
        pairs = set(zip((row[column] for row in rows), log[name], strict=True))
        assert len(pairs) == len(set(log[name])) == len(keys)
        assert ("", None) in pairs
    assert all("is empty in 3 of 17 rows" in note for note in log["notes"])
    assert read(text, id_columns=["C26"], label_column="label", columns=names)["labels"] == [0] * 16 + [1]


def test_a_hexadecimal_id_is_the_same_in_a_block_of_decimal_ones(read, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 32)
    cells = ["1e5", "NA", "a0", *["100000", "10"] * 100, "1e5", "100000", "10", "a0", "1e05"]
    log = read(one_column(*cells), id_columns=["id"])
    assert len(set(zip(cells, log["id"], strict=True))) == len(set(log["id"])) == len(set(cells))
    assert log["notes"] == ["column 'id' is empty in 1 of 208 rows, which look nothing up in it"]


@pytest.mark.parametrize("extra", ["", "# not every line is a row\n"])
def test_between_double_colons_quotes_commas_and_colons_are_text(read, extra):
    text = f'1::"Great" Cats, The: 2::A|B\n{extra}2::"Open::C\n3::12" Single::C\n'
    log = read(text, id_columns=["id", "genres"], columns=["id", "title", "genres"])
    assert (log["id"], len(set(log["genres"]))) == ([1, 2, 3], 2)


BAGS = [[3, 4, 3], None, [], [5, None], [6, 7]]


@pytest.mark.parametrize(
    "bags",
    [
        pa.array(BAGS),
        pa.array(BAGS, pa.large_list(pa.uint16())),
        pa.array(BAGS).cast(pa.list_(pa.float64())),
        pa.array(BAGS).cast(pa.list_(pa.string())),
        pa.array([[*(bag or []), None, None, None][:3] for bag in BAGS], pa.list_(pa.int32(), 3)),
    ],
    ids=lambda bags: str(bags.type),
)
def test_a_parquet_list_is_a_bag_that_keeps_to_its_event(read, bags):
    table = pa.table({"seen": bags, "user": [1, 2, 3, 4, None], "time": [5, 4, 3, 2, 1]})
    log = read(table, id_columns=["seen", "user", "user+seen"], time_column="time")
    assert log["seen"] == [[6, 7], 5, None, None, [3, 4, 3]]
    assert log["user"] == [None, 4, 3, 2, 1]
    singly = read("user,seen\n4,5\n1,3\n1,4\n", id_columns=["user+seen"])["user+seen"]
    assert log["user+seen"] == [None, singly[0], None, None, [singly[1], singly[2], singly[1]]]


def test_bags_stay_whole_across_blocks_and_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "_BLOCK_BYTES", 500)
    random = np.random.default_rng(0)
    bags = [random.integers(1000, size=size).tolist() for size in random.integers(2, 9, 100)]
    order = random.permutation(100)
    table = pa.table({"seen": bags, "time": range(100)}).take(order)
    pq.write_table(table, tmp_path / "log", row_group_size=30)
    log = read_log(tmp_path / "log", tmp_path, id_columns=["time", "seen"], time_column="time")
    assert [bag for batch in log.events.batches(7) for bag in bags_of(batch, "seen")] == bags


def test_a_folder_of_parts_is_one_log(read, tmp_path):
    folder = tmp_path / "export"
    folder.mkdir()
    pq.write_table(TABLE[:1], folder / "part-0.parquet")
    pq.write_table(TABLE[1:], folder / "part-1.parquet")
    (folder / "_SUCCESS").touch()
    assert read(folder) == read(CLEAN)


def test_totals_are_left_out_with_a_note(read):
    log, clean = read(CLEAN + "Total,,7,\n\n"), read(CLEAN)
    assert log == clean | {"notes": ["row 5 holds totals, and is left out", *clean["notes"]]}


def test_every_int64_is_its_own_id(read):
    ids = [0, -1, -2, -(2**63), 2**63 - 1, 2**53, 2**53 + 1]
    assert read(one_column(*ids), id_columns=["id"])["id"] == ids


def test_ids_that_look_like_numbers_stay_apart(read):
    cells = [
        7,
        "007",
        "0x7",
        1,
        "1.000",
        1000,
        "1e3",
        "00001e10",
        10**10,
        2**63,
        -(2**63),
        2**64 - 1,
        -1,
        "7.5",
    ]
    assert len(set(read(one_column(*cells), id_columns=["id"])["id"])) == len(cells)


def test_text_ids_and_crosses_do_not_collide(read):
    words = [f"{a:x}-{b:x}" for a in range(200) for b in range(200)]
    log = read("a,b,c\n" + "".join(f"{w},{w.replace('-', ',')}\n" for w in words), id_columns=["a", "b+c"])
    assert len(set(log["a"])) == len(set(log["b+c"])) == len(words)


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        (pa.array([12.0, None, float("nan"), 1.5e12, 2.5]), [12, "", "", 1500000000000, 2.5]),
        (pa.array([5, 2**64 - 1], pa.uint64()), [5, 2**64 - 1]),
        (pa.array([5, None, -4], pa.int8()), [5, "", -4]),
        (pa.array([Decimal("12.00"), Decimal(3)]), [12, 3]),
        (pa.array([b"ab", None]), ["ab", ""]),
        (pa.array(["12", "ab", None], pa.large_string()), [12, "ab", ""]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_parquet_types_read_as_csv_does(read, values, cells):
    table = pa.table({"id": values, "other": ["x"] * len(cells)})
    columns = {"id_columns": ["id", "other"]}
    assert read(table, **columns)["id"] == read(one_column(*cells), **columns)["id"]


def test_raw_bytes_are_ids(read):
    one, two = uuid.UUID(int=2**128 - 1).bytes, uuid.UUID(int=2**128 - 2).bytes
    ids = read(pa.table({"id": pa.array([one, two, one], pa.binary(16))}), id_columns=["id"])["id"]
    assert ids[0] == ids[2] != ids[1]


def test_an_empty_cell_is_no_lookup_in_its_table_or_its_crosses(read):
    log = read("a,b\n1,5\n,6\nNULL,7\nNA,8\n", id_columns=["a", "b", "a+b"])
    assert (log["a"], log["b"], log["a+b"][1:]) == ([1, None, None, None], [5, 6, 7, 8], [None] * 3)
    assert log["notes"] == ["column 'a' is empty in 3 of 4 rows, which look nothing up in it"]


def test_na_among_text_is_an_id(read):
    assert None not in read(one_column("NO", "NA"), id_columns=["id"])["id"]


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        ([1, 2, "about 3", 4], "row 4, column 'id': 'about 3' is text among integers"),
        (['"[1, 2]"', "[3]"], "row 2, column 'id': '[1, 2]' is one ID; only a Parquet column"),
        (["Paris", "PARIS."], "row 3, column 'id': 'PARIS.' and 'Paris' count as different IDs"),
    ],
)
def test_doubtful_ids_are_kept_with_a_note(read, cells, note):
    log = read(one_column(*cells), id_columns=["id"])
    assert len(set(log["id"])) == len(cells)
    assert [line.startswith(note) for line in log["notes"]] == [True]


def test_labels_may_be_words(read):
    assert read("a,y\n1,TRUE\n2,no\n3,1\n", id_columns=["a"], label_column="y")["labels"] == [1, 0, 1]


@pytest.mark.parametrize(
    "times",
    [
        ("2024-02-01", "2024-01-02", "2024-01-13"),
        ("2024-01-02T03:00:00Z", "2024-01-02T05:00:00+04:00", "2024-01-01T23:00:00-03:00"),
        ("2024-01-02 03:00:00 UTC", "2024-01-02 05:00 +0400", "2024-01-01T23:00:00,5-03"),
        ("01/02/2024", "02/01/2024", "13/01/2024"),
        ("2/1/24", "1/2/24", "1/13/24"),
        ("01.02.2024", "02.01.2024", "03.01.2024"),
        ("1 Feb 2024", "January 2, 2024", "03-Jan-2024"),
        ("5/1/2024 1:00 PM", "5/1/2024 12:30 AM", "5/1/2024 12:00 pm"),
        ("100", "9", "45,5"),
        ("1704164645123456789", "1704164645023456789", "1704164645100000000"),
    ],
)
def test_times_in_any_form_give_the_order(read, times):
    assert order_of(read, *times) == [1, 2, 0]


def test_equal_times_keep_the_order_of_the_file(read):
    assert order_of(read, *[5] * 40, 1) == [40, *range(40)]


def test_a_late_date_settles_how_earlier_blocks_are_read(read, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 64)
    assert order_of(read, "01/02/2024", *["02/01/2024"] * 200, "13/01/2024") == [*range(1, 202), 0]


REFUSALS = [
    ("", "the file is empty"),
    ("userId,city,rating,time\n\n", "there are no rows below the header"),
    (CLEAN.replace("city", "town"), "there is no column 'city'; the header has 'userId', 'town', 'rating'"),
    ("userId,city,city,rating,time\n", "columns 2 and 3 are both 'city'"),
    (CLEAN + "\n8,Rome", "row 6 has 2 cells, but the header in row 1 has 4"),
    (CLEAN + "8,Rome,2,5,40\n", "row 5 has 5 cells"),
    (CLEAN.replace("São", '"São'), "row 3 has a quote that is not closed"),
    (CLEAN + '8,Rome,2,"40\n', "row 5 has a quote that is not closed"),
    (CLEAN + '8,"Rome' + "9,Rome,2,40\n" * 200_000, "row 5 has a quote that is not closed"),
    ("Title\n\n" + CLEAN + '8,"a\nb",1,40\n\n9,c,,50\n', "row 10, column 'rating': an empty cell is not a"),
    (CLEAN + "8,Rome,inf,40\n", "row 5, column 'rating': 'inf' is not a finite number"),
    (CLEAN + "8,Rome,1e300,40\n", "row 5, column 'rating': '1e300' is too large"),
    (CLEAN + '8,Rome,"1,234",40\n', "row 5, column 'rating': '1,234' has a comma that may mark"),
    (CLEAN + "8,Rome,1,\n", "row 5, column 'time': an empty cell is not a"),
    (CLEAN + "8,Rome,1,2024-01-01\n", "row 5, column 'time': '2024-01-01' is not a finite number"),
    (CLEAN + "#REF!,Rome,1,40\n", "row 5, column 'userId': '#REF!' is a spreadsheet's error"),
    (CLEAN + "1.23457E+11,Rome,1,40\n", "row 5, column 'userId': '1.23457E+11' was saved as a float"),
    (CLEAN + "9007199254740992.0,Rome,1,40\n", "row 5, column 'userId': '9007199254740992.0' was saved as"),
    (CLEAN + "8,Rome,\x1b[2J,40\n", r"'\x1b[2J' is not a finite number"),
    ("userId,city,rating,time\n1,,1,1\n", "column 'city' is empty in every row"),
    ("userId,city,rating,time\n1,a,1,30/02/2024\n", "row 2, column 'time': '30/02/2024' is not a date"),
    ("userId,city,rating,time\n1,a,1,01/02/2024\n1,a,1,02/01/2024", "row 2, column 'time': '01/02/2024' may"),
    (TABLE.set_column(0, "userId", [[1.0, 2.0**60, 3.0]]), "row 2, column 'userId': 1.15"),
    (TABLE.set_column(0, "userId", [[[[1]], [[2]], [[3]]]]), "column 'userId' holds list<element: list"),
    (TABLE.set_column(2, "rating", [[[1], [2], [3]]]), "column 'rating' holds lists"),
    (TABLE.set_column(0, "userId", [[[1.0], [2.0, 2.0**60], []]]), "row 2, column 'userId': 1.15"),
    (
        pa.table({"userId": [[1]], "city": [[1]], "rating": [1], "time": [1]}),
        "crosses lists with lists",
    ),
    (CLEAN.partition("\n")[2], "If the file has no header, name its columns with --columns"),
    (TABLE.set_column(3, "time", [[datetime(2024, 1, 1), None, None]]), "row 2, column 'time': an empty"),
    (TABLE[:0], "there are no rows"),
    (parquet(TABLE)[:-20], "damaged or cut short"),
    (gzip.compress(CLEAN.encode())[:-12], "damaged or cut short"),
    (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-12], "damaged or cut short"),
    (zipped(one=CLEAN, two=CLEAN), "this archive has 2 files"),
    (zipped(**{"[Content_Types].xml": ""}), "this is a workbook"),
    (b"\x7fELF\0\0\0", "this is not CSV, TSV or Parquet"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_refusal_names_the_file_the_row_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=f"log: .*{re.escape(message)}"):
        read(content)


def test_paths_that_are_no_log_are_refused(read, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    for name, cause in {
        "pipe": "save the log to a file",
        "folder": "is empty",
        "gone": "No such file",
    }.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read(tmp_path / name)


@pytest.mark.parametrize(("columns", "message"), [(["a+"], "lacks a column"), (["a+b", "a + b"], "twice")])
def test_bad_id_columns_are_refused(read, columns, message):
    with pytest.raises(InputError, match=message):
        read("a,b\n1,2\n", id_columns=columns)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('ab",\n ', max_size=6), min_size=1, max_size=12), st.integers(1, 40))
def test_blocks_may_end_anywhere(read, monkeypatch, remarks, block_size):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", block_size)
    monkeypatch.setattr(delimited, "MAX_LINES_ABOVE_HEADER", 0)
    text = io.StringIO()
    csv.writer(text).writerows([("before", "id", "after"), *((r, i, r) for i, r in enumerate(remarks))])
    assert read(text.getvalue(), id_columns=["id"])["id"] == list(range(len(remarks)))


def test_memory_does_not_grow_with_a_log_in_time_order(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 1 << 16)

    def peak(rows):
        path = tmp_path / "log.csv"
        np.savetxt(path, np.arange(10**6, 10**6 + rows), "u%d,5", header="id,time", comments="")
        held_by_arrow = [0]
        tracemalloc.start()
        try:
            watch = lambda _: held_by_arrow.append(pa.total_allocated_bytes())  # noqa: E731
            log = read_log(path, tmp_path, id_columns=["id"], time_column="time", progress=watch)
            assert log.events.events == rows
            return tracemalloc.get_traced_memory()[1] + max(held_by_arrow)
        finally:
            tracemalloc.stop()

    assert peak(300_000) < 1.3 * peak(30_000)
