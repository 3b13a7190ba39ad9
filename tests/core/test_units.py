import pytest

from evictd_core.errors import InputError, printable
from evictd_core.units import format_size, parse_count, parse_duration, parse_size


@pytest.mark.parametrize(
    "text", ["10GiB", "10 GiB", "10gi", "10G", " 10\N{NO-BREAK SPACE}gib ", "10240MiB", 10 * 2**30]
)
def test_binary_sizes(text):
    assert parse_size(text) == 10 * 2**30


@pytest.mark.parametrize(
    ("text", "size"), [("10GB", 10**10), ("1.5KiB", 1536), ("512", 512), ("1e3", 1000), ("1_000 B", 1000)]
)
def test_other_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "ten", "10 GiBs", "1,5GiB", "-1GiB", 0, "0.1", True, "nan", float("inf"), "9PiB", [1]]
)
def test_bad_sizes(text):
    with pytest.raises(InputError, match="size"):
        parse_size(text)


@pytest.mark.parametrize("text", [200_000, "200_000", 2e5, "2e5", "200000.0"])
def test_counts(text):
    assert parse_count(text) == 200_000


@pytest.mark.parametrize("text", [0, -5, 1.5, "200,000", "200k", True, "1e999"])
def test_bad_counts(text):
    with pytest.raises(InputError, match="whole number from 1"):
        parse_count(text)


def test_durations():
    assert [parse_duration(text) for text in (0, 30, "500ms", "2m", "1.5 h")] == [0, 30, 0.5, 120, 5400]


def test_sizes_are_printed_in_a_fitting_unit():
    assert [format_size(size) for size in (0, 1023, 1536, 10 * 2**30)] == [
        "0 B",
        "1023 B",
        "1.5 KiB",
        "10.0 GiB",
    ]


def test_control_characters_are_spelled_out_and_accents_are_not():
    assert printable("café\n\x1b[2J") == "café\\n\\x1b[2J"
