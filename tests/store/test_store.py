import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from benchmarks.mixed_pages import chats, ideal_hit_rate, replay, serve
from kvrouterd.store.policy import Frequency
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.store import Store
from kvrouterd.store.table import State
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec


def new_shelf(page_bytes):
    return Shelf(ShelfSpec({"model": str(page_bytes)}, Shard(), (page_bytes,)))


def new_store(capacity_bytes, **options):
    return Store(capacity_bytes, lambda *_: None, **options)


def names(prefix, count):
    return [f"{prefix}{number:07}".encode() for number in range(count)]


def put(store, shelf, hashes):
    rows = store.reserve(shelf, len(hashes))
    rows = store.seal(rows, hashes[: len(rows)], np.zeros((len(rows), 1), np.uint64))
    store.keep(rows)
    store.policy.touch(rows, store.policy.begin_use(), np.arange(len(rows)))
    store.release(rows)
    store.audit()
    return rows


def held(shelf, hashes):
    return (shelf.find(hashes) != ABSENT).tolist()


def test_the_oldest_prefix_loses_its_tail_first():
    store, shelf = new_store(80), new_shelf(10)
    put(store, shelf, names("a", 4))
    put(store, shelf, names("b", 4))
    put(store, shelf, names("c", 3))
    assert held(shelf, names("a", 4)) == [True, False, False, False]
    assert held(shelf, names("b", 4)) == [True] * 4
    assert store.host.evicted_pages == 3


def test_a_use_protects_a_prefix_that_was_next_to_go():
    store, shelf = new_store(80), new_shelf(10)
    put(store, shelf, names("a", 4))
    put(store, shelf, names("b", 4))
    put(store, shelf, names("c", 1))
    store.policy.touch(shelf.find(names("a", 3)), store.policy.begin_use(), np.arange(3))
    put(store, shelf, names("d", 2))
    assert held(shelf, names("a", 3)) == [True] * 3
    assert held(shelf, names("b", 4)) == [True, True, False, False]


def test_a_new_model_takes_over_the_space_of_an_old_one():
    store, old, new = new_store(1000), new_shelf(7), new_shelf(250)
    for prefix in "abcdefghij":
        put(store, old, names(prefix, 14))
    assert len(put(store, new, names("n", 4))) == 4
    assert not old.row_by_hash


def test_a_prefix_lies_in_one_run():
    store, shelf = new_store(1000), new_shelf(10)
    for prefix in "abcde":
        rows = put(store, shelf, names(prefix, 50))
        assert set(np.diff(store.table.offset[rows])) == {10}


def test_claimed_pages_are_never_evicted():
    store, shelf = new_store(40), new_shelf(10)
    rows = put(store, shelf, names("a", 4))
    store.claim(rows)
    assert len(store.reserve(shelf, 1)) == 0
    store.release(rows[:1])
    assert len(store.reserve(shelf, 3)) == 1
    assert held(shelf, names("a", 4)) == [False, True, True, True]


def test_a_page_larger_than_the_pool_evicts_nothing():
    store, shelf = new_store(40), new_shelf(10)
    put(store, shelf, names("a", 4))
    assert len(store.reserve(new_shelf(41), 1)) == 0
    assert store.host.kept_pages == 4


def interleaved(store, shelf, count, turns):
    """Chats that grew side by side, so that each one's pages lie apart."""
    keys = [names(f"{chat:03}", turns) for chat in range(count)]
    for turn in range(1, turns + 1):
        for chat in keys:
            serve(store, shelf, chat[:turn])
    return keys


@pytest.mark.parametrize("move", [lambda *_: None, None], ids=["moving", "not moving"])
def test_a_large_page_evicts_little_more_than_its_size(move):
    store, small = new_store(10_000, move=move), new_shelf(10)
    keys = interleaved(store, small, 100, 10)
    assert len(put(store, new_shelf(400), names("b", 1))) == 1
    assert 400 <= 10 * store.host.evicted_pages <= (800 if move else 1600)
    # With moves, only the least recently used chats pay.
    assert not move or all(all(held(small, chat)) for chat in keys[8:])


def test_a_store_that_claims_leave_no_place_for_evicts_nothing():
    store, small = new_store(1000, move=lambda *_: None), new_shelf(10)
    store.claim(small.find(interleaved(store, small, 10, 10)[0]))
    assert len(store.reserve(new_shelf(100), 3)) == store.host.evicted_pages == 0
    assert len(store.reserve(new_shelf(90), 30)) == 10


def test_a_store_that_claims_leave_no_quota_for_evicts_nothing():
    store = new_store(1000, quota_bytes={"": 100})
    store.claim(put(store, new_shelf(10), names("a", 10))[:6])
    assert len(store.reserve(new_shelf(50), 1)) == store.host.evicted_pages == 0


def test_the_hit_rate_with_mixed_page_sizes_is_near_that_of_an_ideal_lru():
    trace = list(chats(1000, 32))
    hit_rate, _, worst_ratio = replay(trace, 1 << 30)
    assert ideal_hit_rate(trace, 1 << 30) - 0.02 < hit_rate < 0.9 and worst_ratio <= 4


@pytest.mark.parametrize(
    "plant",
    [
        lambda store, shelf: store.host.allocator.allocate(10, 1),
        lambda store, shelf: store.table.offset.__setitem__(shelf.find(names("a", 1)), 5),
        lambda store, shelf: store.table.claims.__setitem__(shelf.find(names("a", 1)), 1),
        lambda store, shelf: shelf.row_by_hash.popitem(),
    ],
    ids=["lost space", "overlap", "uncounted claim", "lost entry"],
)
def test_the_audit_notices(plant):
    store, shelf = new_store(80), new_shelf(10)
    put(store, shelf, names("a", 4))
    plant(store, shelf)
    with pytest.raises(AssertionError):
        store.audit()


PAGES = st.lists(st.sampled_from(names("p", 12)), min_size=1, max_size=6, unique=True)


class StoreMachine(RuleBasedStateMachine):
    """Beside the audit, checks the bytes of a model pool, the announcements and the eviction order."""

    def __init__(self):
        super().__init__()
        self.announced = set()
        self.store = Store(120, self.observe, max_pages=14, move=self.move)
        self.shelves = [new_shelf(size) for size in (3, 10, 32)]
        self.memory = np.zeros(120, np.uint64)
        self.writes = 0
        self.reservations, self.claims = [], []

    def observe(self, shelf, _, rows, kept):
        pages = {(shelf, page_hash) for page_hash in self.store.table.page_hash[rows]}
        assert not pages & self.announced if kept else pages <= self.announced
        self.announced ^= pages

    def move(self, shelf, rows, sources):
        assert not self.store.table.claims[rows].any()
        for row, source in zip(rows, sources, strict=True):
            self.contents(row)[:] = self.memory[source : source + shelf.page_bytes]

    def contents(self, row):
        offset = self.store.table.offset[row]
        return self.memory[offset : offset + self.store.table.shelf[row].page_bytes]

    def evictable(self):
        table = self.store.table
        pages = [(shelf, *item) for shelf in self.shelves for item in shelf.row_by_hash.items()]
        return {(shelf, name): table.rank[row] for shelf, name, row in pages if not table.claims[row]}

    @rule(shelf=st.integers(0, 2), hashes=PAGES)
    def reserve(self, shelf, hashes):
        before = self.evictable()
        rows = self.store.reserve(self.shelves[shelf], len(hashes))
        after = self.evictable()
        page_bytes, evicted = self.shelves[shelf].page_bytes, [page for page in before if page not in after]
        assert len(rows) or not evicted
        if shelf == 2 and len(before) < 8:
            assert sum(each.page_bytes for each, _ in evicted) <= 4 * len(rows) * page_bytes
        # Every hole fits the smallest page, unless it is a sliver, so rank alone decides.
        if shelf == 0 and evicted and after and self.store.host.free_bytes == 0:
            assert max(before[page] for page in evicted) <= min(after.values())
        for row in rows:
            self.writes += 1
            self.contents(row)[:] = self.writes
        written = np.arange(self.writes - len(rows), self.writes, dtype=np.uint64) + 1
        self.reservations.append((rows, hashes[: len(rows)], written))

    @precondition(lambda self: self.reservations)
    @rule(pick=st.integers(0), outcome=st.sampled_from(["keep", "keep", "transient", "abort"]))
    def finish(self, pick, outcome):
        rows, hashes, written = self.reservations.pop(pick % len(self.reservations))
        if outcome == "abort":
            self.store.abort(rows)
            return
        rows = self.store.seal(rows, hashes, written[:, None])
        self.store.policy.touch(rows, self.store.policy.begin_use(), np.arange(len(rows)))
        if outcome == "keep":
            self.store.keep(rows)
        self.store.release(rows)

    @rule(shelf=st.integers(0, 2), hashes=PAGES, action=st.sampled_from(["claim", "use", "drop"]))
    def act(self, shelf, hashes, action):
        rows = self.shelves[shelf].find(hashes)
        rows = rows[rows != ABSENT]
        if action == "drop":
            self.store.drop(rows)
        elif action == "use":
            self.store.policy.touch(rows, self.store.policy.begin_use(), np.arange(len(rows)))
        else:
            self.store.claim(rows)
            self.claims.append(rows)

    @rule(shelf=st.integers(0, 2), page=st.sampled_from(names("p", 12)), pages=st.integers(1, 3))
    def span(self, shelf, page, pages):
        shelf, offsets = self.shelves[shelf], self.store.table.offset
        if page in shelf.row_by_hash:
            row_by_offset = {offsets[row]: row for row in shelf.row_by_hash.values()}
            first = offsets[shelf.row_by_hash[page]]
            expected = [row_by_offset.get(first + number * shelf.page_bytes) for number in range(pages)]
            rows = self.store.span(shelf, first, pages)
            assert rows is None if None in expected else rows.tolist() == expected

    @precondition(lambda self: self.claims)
    @rule(pick=st.integers(0))
    def release(self, pick):
        self.store.release(self.claims.pop(pick % len(self.claims)))

    @invariant()
    def holds(self):
        self.store.audit()
        table = self.store.table
        visible = [row for shelf in self.shelves for row in shelf.row_by_hash.values()]
        for row in [*visible, *(row for rows in self.claims for row in rows)]:
            assert (self.contents(row) == table.checksums[row, 0]).all()
        kept = np.flatnonzero(table.state == State.KEPT)
        assert self.announced == {(table.shelf[row], table.page_hash[row]) for row in kept}
        snapshot = self.store.kept_in(0, len(table.state))
        assert self.announced == {(shelf, name) for shelf, _, hashes in snapshot for name in hashes}

    def teardown(self):
        for rows in [*self.claims, *(rows for rows, _, _ in self.reservations)]:
            self.store.release(rows)
        assert self.store.claimed_pages == 0
        assert len(self.store.reserve(new_shelf(120), 1)) == 1


TestRandomOperations = StoreMachine.TestCase
TestRandomOperations.settings = settings(max_examples=50, stateful_step_count=60)


class TieredMachine(RuleBasedStateMachine):
    """Three pools, a quota and the frequency policy."""

    def __init__(self):
        super().__init__()
        self.tiers = {}
        self.store = Store(60, self.observe, policy=Frequency, quota_bytes={"t": 35}, max_pages=20)
        self.store.add_region(common_pb2.TIER_GPU, 30), self.store.add_region(common_pb2.TIER_DISK, 90)
        self.shelves = [new_shelf(7), Shelf(ShelfSpec({"tenant": "t"}, Shard(), (10,)))]
        self.claims = []

    def observe(self, shelf, region, rows, kept):
        for page_hash in self.store.table.page_hash[rows]:
            if kept:
                assert self.tiers.setdefault((shelf, page_hash), region) is region
            else:
                assert self.tiers.pop((shelf, page_hash)) is region

    @rule(shelf=st.integers(0, 1), hashes=PAGES, region=st.integers(0, 1))
    def put(self, shelf, hashes, region):
        store, quota = self.store, self.store.quotas["t"]
        rows = store.reserve(self.shelves[shelf], len(hashes), store.regions[region])
        assert not (shelf and len(rows)) or quota.used_bytes <= quota.limit_bytes
        rows = store.seal(rows, hashes[: len(rows)], np.zeros((len(rows), 1), np.uint64))
        store.policy.touch(rows, store.policy.begin_use(), np.arange(len(rows)))
        store.keep(rows)
        store.release(rows)

    @rule(shelf=st.integers(0, 1), hashes=PAGES, region=st.integers(0, 2), hold=st.booleans())
    def move(self, shelf, hashes, region, hold):
        store, rows = self.store, self.shelves[shelf].find(hashes)
        store.claim(rows := rows[rows != ABSENT])
        copies = store.reserve(self.shelves[shelf], len(rows), store.regions[region], is_copy=True)
        store.relocate(rows[: len(copies)], copies)
        store.release(copies)
        self.claims.append(rows) if hold else store.release(rows)

    @rule(region=st.integers(0, 2))
    def take_the_free_space(self, region):
        extents = sorted(self.store.regions[region].allocator.extents())
        offsets = [offset for start, end in extents for offset in range(start + 1, end - 6, 9)]
        if 0 < len(offsets) <= 20 - self.store.table.used_rows:
            self.claims.append(self.store.reserve_at(self.shelves[0], np.array(offsets)))

    @rule(limit_bytes=st.sampled_from([15, 35, 50]))
    def change_the_quota(self, limit_bytes):
        self.store.set_quota("t", limit_bytes)

    @precondition(lambda self: self.claims)
    @rule()
    def release(self):
        self.store.release(self.claims.pop(0))

    @invariant()
    def holds(self):
        self.store.audit()
        kept = self.store.kept_in(0, len(self.store.table.state))
        assert self.tiers == {(shelf, name): region for shelf, region, hashes in kept for name in hashes}


TestRandomMoves = TieredMachine.TestCase
TestRandomMoves.settings = settings(max_examples=40, stateful_step_count=40)
