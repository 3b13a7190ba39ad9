import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evictd_core.balance import balance
from evictd_core.errors import InputError

# Sizes, ranks, and the rank that Distributed Shampoo's distribute_buffer_sizes gives each size.
SHAMPOO = [
    ([128, 64, 500, 256], 2, [1, 1, 0, 1]),
    ([128, 64, 500, 256], 1, [0, 0, 0, 0]),
    ([128, 64], 4, [0, 1]),
    ([], 2, []),
    ([80, 172, 101, 52, 24, 87, 194, 11, 178, 5, 42, 104], 6, [3, 1, 4, 4, 5, 5, 0, 1, 2, 2, 4, 3]),
    ([2089, 2777, 2925], 5, [2, 1, 0]),
    ([23624, 1002935, 1013633, 933450, 666552], 4, [3, 1, 0, 2, 3]),
    ([168, 1, 195, 42, 181, 175, 13, 88, 44], 2, [1, 0, 0, 0, 1, 0, 1, 1, 0]),
    (
        [343177, 694211, 287335, 89824, 227405, 1001275, 709062, 875256, 275174, 86035],
        4,
        [3, 3, 2, 0, 2, 0, 2, 1, 1, 3],
    ),
    ([57649979761], 2, [0]),
    ([192, 143, 125, 195, 138, 1, 163, 4, 165, 21], 3, [1, 2, 1, 0, 1, 2, 2, 0, 0, 2]),
    ([1, 64, 33, 2], 3, [0, 1, 2, 0]),
    ([0, 0, 0], 2, [0, 0, 0]),
    ([63, 64, 65], 2, [1, 1, 0]),
    ([192, 192, 128, 128, 128], 2, [0, 1, 0, 1, 0]),
    ([], 0, []),
]


@pytest.mark.parametrize(("sizes", "ranks", "owners"), SHAMPOO)
def test_ranks_match_distributed_shampoo(sizes, ranks, owners):
    assert [rank for _, rank in balance(sizes, ranks)] == owners


def test_sizes_are_rounded_up_to_64_bytes_exactly():
    sizes = [0, 1, 63, 64, 65, 2**60 + 1]
    assert [size for size, _ in balance(sizes, 2)] == [0, 64, 64, 64, 128, 2**60 + 64]


@given(st.lists(st.integers(0, 10**12), min_size=1), st.integers(1, 9))
def test_no_rank_leads_another_by_more_than_the_largest_size(sizes, ranks):
    placed = balance(sizes, ranks)
    loads = [sum(size for size, owner in placed if owner == rank) for rank in range(ranks)]
    assert max(loads) - min(loads) <= max(size for size, _ in placed)


def test_numpy_integers_and_a_huge_world_are_fine():
    assert balance(np.array([100, 200]), 10**15) == [(128, 1), (256, 0)]


@pytest.mark.parametrize(
    ("sizes", "ranks", "message"),
    [([64], 0, "ranks is 0"), ([-1], 2, "size is -1"), ([1.5], 2, "size is 1.5"), ([1], "2", "ranks is '2'")],
)
def test_bad_input_is_named(sizes, ranks, message):
    with pytest.raises(InputError, match=message):
        balance(sizes, ranks)
