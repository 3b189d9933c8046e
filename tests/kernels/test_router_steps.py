"""The router's native steps against numpy and plain sets. `make test-sanitizers` runs this too."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrouterd.router.matches import count_pages, empty_rows, matches_of, merge_rows, pack_rows
from kvrouterd.router.prefixes import node_entries
from kvrouterd.router.table import Table
from kvrouterd_client._protocol import _kernel, kernel
from kvrouterd_client._protocol.generated import router_pb2
from tests.kernels.test_native import SEEDED

SEEDS = st.integers(0, 2**32).map(np.random.default_rng)
# Around the edges of a word.
SIZES = st.sampled_from([0, 1, 2, 7, 63, 64, 65, 128, 129, 200])


def with_numpy(step, *arguments):
    with patch.object(kernel, "INSTRUCTION_SETS", ()):
        return step(*arguments)


def random_flags(random, *shape):
    return random.random(shape) < random.choice([0.02, 0.5, 0.98, 1])


def random_cuts(random, runs):
    return np.concatenate([[0], random.choice([1, 1, 2, 70], runs).cumsum()])


@SEEDED
@given(SEEDS, SIZES, SIZES)
def test_holders_of_runs(random, pages, holders):
    flags, live = random_flags(random, 5, holders), random_flags(random, int(random.integers(holders + 20)))
    sets = [np.packbits(each, bitorder="little").tobytes().rstrip(b"\0") for each in flags]
    numbers = random.integers(5, size=pages, dtype=np.uint32)
    arguments = numbers, sets, np.packbits(live, bitorder="little").tobytes()
    found = matches_of(*arguments)
    for ours, theirs in zip(found, with_numpy(matches_of, *arguments), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert found.holders.tolist() == [
        each for each in range(min(holders, len(live))) if live[each] and flags[numbers, each].any()
    ]


@SEEDED
@given(SEEDS, SIZES, st.integers(0, 9))
def test_merge_rows(random, runs, count):
    rows, cuts = pack_rows(random_flags(random, count, runs)), random_cuts(random, runs)
    rows = ~rows if random.random() < 0.5 else rows  # Bits past the last run must not count.
    places = random.integers(4, size=count)
    ours = pack_rows(random.random((4, cuts[-1])) < 0.1)
    theirs = ours.copy()
    merge_rows(ours, places, rows, cuts)
    with_numpy(merge_rows, theirs, places, rows, cuts)
    np.testing.assert_array_equal(ours, theirs)


@SEEDED
@given(SEEDS, SIZES, st.integers(0, 9))
def test_count_pages(random, runs, count):
    flags, cuts = random_flags(random, count, runs), random_cuts(random, runs)
    pages = flags.repeat(np.diff(cuts), axis=1).tolist()
    expected = [[[*each, False].index(False) for each in pages], list(map(sum, pages))]
    assert count_pages(pack_rows(flags), cuts).tolist() == expected
    assert with_numpy(count_pages, pack_rows(flags), cuts).tolist() == expected


@SEEDED
@given(SEEDS, SIZES, st.sampled_from([(2, 5), (3, 2)]))
def test_node_entries(random, nodes, field_and_width):
    field, width = field_and_width
    addresses = ["n" * int(random.integers(200)) + f":{port}" for port in range(9)]
    names = [router_pb2.Prefix(nodes=[each]).SerializeToString() for each in addresses]
    values = random.choice([0, 1, 127, 128, 1 << 18, 2**32 - 1], 2)
    arguments = field, names, random.integers(9, size=nodes), random.choice(values, (nodes, width))
    assert node_entries(*arguments) == with_numpy(node_entries, *arguments)


@SEEDED
@given(SEEDS)
def test_either_way_reads_what_the_other_wrote_in_a_table(random):
    def either(step, *arguments):
        return step(*arguments) if random.random() < 0.5 else with_numpy(step, *arguments)

    # Enough for the table to grow, and some in one bucket, so that they spill.
    universe = random.integers(1, 2**64, 3000, dtype=np.uint64)
    universe[:30] = universe[:30] << np.uint64(20) | np.uint64(1)
    # A table reserves room for the machine's memory, and ASan would mark all of that.
    with patch("os.sysconf", return_value=256):
        table = Table()
    expected = np.zeros(len(universe), np.uint32)
    for _ in range(5):
        chosen = random.permutation(len(universe))[: random.integers(len(universe))]
        old, places = either(table.find, universe[chosen])
        np.testing.assert_array_equal(old, expected[chosen])
        expected[chosen] = random.integers(4, size=len(chosen))
        either(table.put, universe[chosen], old, places, expected[chosen])
    np.testing.assert_array_equal(either(table.find, universe)[0], expected)
    assert table.size == len(table.scan(0, table.buckets)[0]) == np.count_nonzero(expected)


def array(*values, dtype=np.int64):
    return np.array(values, dtype)


TABLE = np.zeros(16, np.uint64), np.zeros(16, np.uint32), np.zeros(2, np.bool_)
KEY, VALUE, ROW = array(1, dtype=np.uint64), array(1, dtype=np.uint32), array([1], dtype=np.uint64)


@pytest.mark.parametrize(
    ("step", "arguments", "cause"),
    [
        ("find_keys", (TABLE, 4, 0, KEY, VALUE, array(0)), "buckets in use"),
        ("find_keys", (TABLE, 2, 1, KEY, VALUE, array(0)), "buckets in use"),
        ("find_keys", (TABLE, 0, 0, KEY, VALUE, array(0)), "buckets in use"),
        ("find_keys", (TABLE, 2, -1, KEY, VALUE, array(0)), "buckets in use"),
        ("find_keys", (TABLE, 2, 0, KEY, VALUE, array()), "lengths"),
        ("find_keys", ((TABLE[0][:8], *TABLE[1:]), 2, 0, KEY, VALUE, array(0)), "lengths"),
        ("find_keys", (TABLE, 2, 0, VALUE, VALUE, array(0)), "keys must be"),
        ("put_keys", (TABLE, 2, 0, KEY, VALUE, array(16), VALUE + 1), "outside"),
        ("put_keys", (TABLE, 2, 0, KEY, VALUE, array(-2), VALUE + 1), "outside"),
        ("put_keys", (TABLE, 2, 0, KEY, VALUE, array(8), VALUE[:0]), "lengths"),
        ("holders_of_runs", (VALUE, [b""], b"\1"), "must name bytes"),
        ("holders_of_runs", (VALUE, [b"", 1], b"\1"), "must name bytes"),
        ("merge_rows", (ROW.copy(), array(1), ROW, array(0, 1)), "place is out"),
        ("merge_rows", (ROW.copy(), array(-1), ROW, array(0, 1)), "place is out"),
        ("merge_rows", (ROW.copy(), array(), ROW, array(0, 1)), "one place"),
        ("merge_rows", (ROW.copy(), array(0), ROW, array(0, 65)), "cut is out"),
        ("merge_rows", (ROW.copy(), array(0), ROW, array(-1, 1)), "cut is out"),
        ("count_pages", (ROW, np.arange(66)), "width"),
        ("count_pages", (ROW, array()), "width"),
        ("count_pages", (empty_rows(2, np.arange(200))[:, :1], array(0, 1)), "contiguous"),
        ("node_entries", (2, [b""], array(1), array([1])), "must name bytes"),
        ("node_entries", (2, [b""], array(-1), array([1])), "must name bytes"),
        ("node_entries", (2, [b""], array(0, 0), array([1])), "one row"),
        ("node_entries", (16, [b""], array(0), array([1])), "field number"),
        ("node_entries", (2, [b""], array(0), array([1] * 15)), "field number"),
    ],
)
def test_an_argument_that_is_out_of_bounds_is_refused(step, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(_kernel, step)(*arguments)
