from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrouterd.router.index import Index
from kvrouterd.router.matches import by_holder, page_runs

pytestmark = pytest.mark.usefixtures("either_kernel")


def keys(values):
    return np.array(values, np.uint64)


def match(index, *queries):
    return list(map(by_holder, index.match(np.concatenate(queries), map(len, queries))))


def bits(flags):
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def test_runs():
    assert page_runs(keys([[0b1011], [0]]), np.array([0, 1, 2, 4, 7])) == [(0, 2, 4, 7), ()]


# All in one bucket, so that most of them spill.
CROWDED = [(number << 40) | 5 for number in range(20)]
ACTIONS = st.sampled_from(["add", "add", "remove", "drop", "sweep", "match"])


@given(
    st.lists(st.tuples(ACTIONS, st.sampled_from([0, 1, 69]), st.lists(st.sampled_from(CROWDED))), max_size=25)
)
def test_it_agrees_with_plain_sets(steps):
    index = Index()
    holders, held = [index.add_holder() for _ in range(70)], [set() for _ in range(70)]
    # Changes queue up between matches.
    for action, who, values in [*steps, ("match", 0, [])]:
        if action == "drop":
            index.drop_holder(holders[who])
            holders[who], held[who] = index.add_holder(), set()
        elif action == "sweep":
            index.sweep()
        elif action == "match":
            assert match(index, keys(CROWDED))[0] == {
                holder: bits([key in own for key in CROWDED])
                for holder, own in zip(holders, held, strict=True)
                if own
            }
        else:
            getattr(index, action)(holders[who], keys(values))
            held[who] = held[who] | set(values) if action == "add" else held[who] - set(values)
    while index.sweep():
        pass
    assert index.pages == index._table.size == len(set().union(*held))


def test_it_stays_right_while_it_grows_and_sweeps_and_leaves_nothing():
    random, index = np.random.default_rng(0), Index()
    universe = random.integers(2, 2**64, 150_000, dtype=np.uint64)
    holders, held = [index.add_holder() for _ in range(5)], np.zeros((5, len(universe)), bool)
    for step in range(600):
        who, start = random.integers(5), random.integers(len(universe))
        chosen = start + random.permutation(min(900, len(universe) - start))  # Out of order, with holes.
        chosen, adding = chosen[: 2 * len(chosen) // 3], step % 4 > 0
        (index.add if adding else index.remove)(holders[who], universe[chosen])
        held[who, chosen] = adding
        if step % 100 == 99:
            index.drop_holder(holders[who])
            holders[who], held[who] = index.add_holder(), False
        index.sweep()
        asked = slice(max(0, start - 500), start + 500)
        expected = {
            holder: bits(own[asked]) for holder, own in zip(holders, held, strict=True) if own[asked].any()
        }
        # Neighbours in a batch, empty or alike, do not run into it.
        assert match(index, universe[asked], universe[:0], universe[asked]) == [expected, {}, expected]
    while index.sweep():
        pass
    assert index.pages == index._table.size == held.any(axis=0).sum() > 50_000
    for holder in holders:
        index.drop_holder(holder)
    while index.sweep():
        pass
    assert index.pages == index._table.size == 0
    assert len(index._unused_sets) == len(index._sets) - 1


def test_shards_that_report_the_same_pages_one_at_a_time():
    index, universe = Index(), np.random.default_rng(0).integers(2, 2**64, 600, dtype=np.uint64)
    holders = [index.add_holder() for _ in range(8)]
    for page, holder in product(range(600), holders):
        index.add(holder, universe[page : page + 1])
        if page % 2 and holder:
            index.remove(holder - 1, universe[[page, page]])
    even = bits(np.arange(600) % 2 == 0)
    assert match(index, universe) == [{**dict.fromkeys(holders, even), holders[-1]: (1 << 600) - 1}]


def test_queued_changes_keep_their_holders_and_their_order():
    index = Index()
    a, b = index.add_holder(), index.add_holder()
    index.add(a, keys([2, 3, 4, 5]))
    assert index.pages == 4
    index.add(b, keys([2, 3]))
    index.remove(a, keys([4, 9]))
    index.add(b, keys([5, 6]))
    index.add(a, keys([7, 8]))
    index.remove(a, keys([8]))
    assert match(index, keys(range(2, 10))) == [{a: 0b101011, b: 0b11011}]
    assert index.pages == index._table.size == 5
