"""A pool's bookkeeping, under one byte budget for all shelves."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from kvrouterd.store.allocator import Allocator
from kvrouterd.store.eviction import EvictionOrder
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.table import PageTable, State
from kvrouterd_client._wire import Digests, Integers, runs

# Bounds the bookkeeping when pages are tiny.
MAX_PAGES = 1 << 23

# Told of pages that became kept (True), or stopped being kept (False).
Observer = Callable[[Shelf, Sequence[bytes], bool], None]


class Store:
    """Pages are named by row, and a row is valid only while the caller has a claim on it.

    A page is reserved, written, then sealed or aborted. The rows of one call are distinct and of one shelf.
    """

    def __init__(self, capacity_bytes: int, observer: Observer, max_pages: int = MAX_PAGES) -> None:
        self.capacity_bytes = capacity_bytes
        self.table = PageTable()
        self.order = EvictionOrder(self.table)
        self.claimed_pages = self.claimed_bytes = self.transient_bytes = 0
        self.kept_pages = self.evicted_pages = 0
        self._allocator = Allocator(capacity_bytes)
        self._observer = observer
        self._max_pages = max_pages
        # Built when first asked for, since only spans across gaps need it.
        self._row_by_offset: dict[int, int] | None = None

    @property
    def free_bytes(self) -> int:
        return self._allocator.free_bytes

    def reserve(self, shelf: Shelf, pages: int) -> Integers:
        """Returns up to `pages` hidden rows, claimed once. Evicts as needed, but never a claimed page."""
        room_pages = (self.capacity_bytes - self.claimed_bytes) // shelf.page_bytes
        pages = min(pages, room_pages, self._max_pages - self.claimed_pages)
        while self._evict(
            pages * shelf.page_bytes - self.free_bytes, self.table.used_rows + pages - self._max_pages
        ):
            pass
        offsets = self._allocator.allocate(shelf.page_bytes, pages)
        # The bytes are free, but some holes are smaller than a page.
        while (missing := pages - len(offsets)) and self._evict(missing * shelf.page_bytes, 0):
            offsets = np.concatenate([offsets, self._allocator.allocate(shelf.page_bytes, missing)])
        rows = self.table.take(len(offsets))
        self.table.state[rows] = State.HIDDEN
        self.table.offset[rows] = offsets
        self.table.shelf[rows] = shelf
        self.table.rank[rows] = 0
        if self._row_by_offset is not None:
            self._row_by_offset.update(zip(offsets.tolist(), rows.tolist(), strict=True))
        self.claim(rows)
        return rows

    def seal(self, rows: Integers, hashes: Sequence[bytes], checksums: Digests) -> Integers:
        """Makes written pages visible, as transient. Returns the rows that the caller's claims are now on.

        Where another writer was first, its page stands and the claim moves to it.
        """
        if not len(rows):
            return rows
        shelf: Shelf = self.table.shelf[rows[0]]
        sealed = shelf.find(hashes)
        new = sealed == ABSENT
        fresh_hashes = np.array(hashes, object)
        if not new.all():
            self.claim(sealed[~new])
            self.abort(rows[~new])
            rows, fresh_hashes, checksums = rows[new], fresh_hashes[new], checksums[new]
        sealed[new] = rows
        self.table.state[rows] = State.TRANSIENT
        self.table.page_hash[rows] = fresh_hashes
        self.table.checksums[rows, : shelf.bands] = checksums
        shelf.row_by_hash.update(zip(fresh_hashes.tolist(), rows.tolist(), strict=True))
        self.transient_bytes += len(rows) * shelf.page_bytes
        return sealed

    def abort(self, rows: Integers) -> None:
        """Gives up reserved pages. Nothing may write them any more."""
        self.release(rows)

    def keep(self, rows: Integers) -> None:
        """Announces those of the pages that are transient."""
        rows = rows[self.table.state[rows] == State.TRANSIENT]
        if len(rows):
            shelf: Shelf = self.table.shelf[rows[0]]
            assert shelf.band is None, "only whole pages are kept"
            self.table.state[rows] = State.KEPT
            self.transient_bytes -= len(rows) * shelf.page_bytes
            self.kept_pages += len(rows)
            self._observer(shelf, self.table.page_hash[rows].tolist(), True)

    def claim(self, rows: Integers) -> None:
        if len(rows):
            claims = self.table.claims[rows]
            self.table.claims[rows] = claims + 1
            self._count_claimed(rows, len(rows) - int(np.count_nonzero(claims)))

    def release(self, rows: Integers) -> None:
        if not len(rows):
            return
        claims = self.table.claims[rows] - 1
        assert claims.min() >= 0, "released a page that was not claimed"
        self.table.claims[rows] = claims
        if len(idle := rows[claims == 0]):
            self._count_claimed(idle, -len(idle))
            hidden = self.table.state[idle] == State.HIDDEN
            if not hidden.all():
                self.order.became_evictable(idle[~hidden])
            self._free(idle[hidden])

    def drop(self, rows: Integers) -> None:
        """Hides pages at once. Their space is freed when no claim is left."""
        state = self.table.state[rows]
        rows, kept = rows[state > State.HIDDEN], rows[state == State.KEPT]
        if not len(rows):
            return
        shelf: Shelf = self.table.shelf[rows[0]]
        for page_hash in self.table.page_hash[rows].tolist():
            del shelf.row_by_hash[page_hash]
        self.table.state[rows] = State.HIDDEN
        self.transient_bytes -= (len(rows) - len(kept)) * shelf.page_bytes
        self.kept_pages -= len(kept)
        if len(kept):
            self._observer(shelf, self.table.page_hash[kept].tolist(), False)
        self._free(rows[self.table.claims[rows] == 0])

    def span(self, shelf: Shelf, first_offset: int, pages: int) -> Integers | None:
        """The rows of the pages that lie end to end from an offset, if all are visible pages of `shelf`."""
        table = self.table
        if self._row_by_offset is None:
            used = np.flatnonzero(table.state)
            self._row_by_offset = dict(zip(table.offset[used].tolist(), used.tolist(), strict=True))
        offsets = range(first_offset, first_offset + pages * shelf.page_bytes, shelf.page_bytes)
        rows = np.array([self._row_by_offset.get(offset, ABSENT) for offset in offsets])
        return (
            rows
            if ((rows != ABSENT) & (table.shelf[rows] == shelf) & (table.state[rows] > State.HIDDEN)).all()
            else None
        )

    def kept_in(self, first_row: int, end_row: int) -> Iterator[tuple[Shelf, list[bytes]]]:
        """The kept pages in a range of rows, for a snapshot that is taken a slice at a time."""
        rows = first_row + np.flatnonzero(self.table.state[first_row:end_row] == State.KEPT)
        for shelf, shelf_rows in self._by_shelf(rows):
            yield shelf, self.table.page_hash[shelf_rows].tolist()

    def audit(self) -> None:
        """Raises AssertionError unless the table, the shelves, the free space and the counts agree."""
        table = self.table
        self._allocator.audit()
        unused = table.state == State.UNUSED
        assert sorted(table.unused_rows) == np.flatnonzero(unused).tolist(), "unused rows are mislisted"
        assert not table.claims[unused].any() and (table.claims >= 0).all(), "a claim has no page"
        assert table.claims[table.state == State.HIDDEN].all(), "a hidden page has leaked"
        assert table.used_rows <= self._max_pages, "too many pages"
        extents = list(self._allocator.extents())
        counted: Counter[str] = Counter()
        directories: dict[Shelf, dict[bytes, int]] = {}
        for row in np.flatnonzero(~unused).tolist():
            shelf, state, claimed = table.shelf[row], table.state[row], bool(table.claims[row])
            extents.append((table.offset[row], table.offset[row] + shelf.page_bytes))
            directory = directories.setdefault(shelf, {})
            if state != State.HIDDEN:
                assert directory.setdefault(table.page_hash[row], row) == row, "a page is held twice"
            counted["claimed_pages"] += claimed
            counted["claimed_bytes"] += claimed * shelf.page_bytes
            counted["transient_bytes"] += int(state == State.TRANSIENT) * shelf.page_bytes
            counted["kept_pages"] += int(state == State.KEPT)
        for name in ("claimed_pages", "claimed_bytes", "transient_bytes", "kept_pages"):
            assert getattr(self, name) == counted[name], f"{name} is miscounted"
        for shelf, directory in directories.items():
            assert shelf.row_by_hash == directory, "a shelf and the table differ"
        if self._row_by_offset is not None:
            assert self._row_by_offset == {table.offset[row]: row for row in np.flatnonzero(~unused)}
        starts, ends = zip(*sorted(extents), strict=True)
        assert (*starts, self.capacity_bytes) == (0, *ends), "pages and free space do not tile the pool"

    def _evict(self, wanted_bytes: int, wanted_pages: int) -> bool:
        if wanted_bytes <= 0 and wanted_pages <= 0:
            return False
        victims = self.order.victims(wanted_bytes, wanted_pages)
        kept_before = self.kept_pages
        for _, rows in self._by_shelf(victims):
            self.drop(rows)
        self.evicted_pages += kept_before - self.kept_pages
        return len(victims) > 0

    def _free(self, rows: Integers) -> None:
        if len(rows):
            page_bytes = self.table.shelf[rows[0]].page_bytes
            offsets = np.sort(self.table.offset[rows])
            for start, stop in runs(offsets, page_bytes):
                self._allocator.free(int(offsets[start]), int(offsets[stop - 1]) + page_bytes)
            if self._row_by_offset is not None:
                for offset in offsets.tolist():
                    del self._row_by_offset[offset]
            self.table.give_back(rows)

    def _count_claimed(self, rows: Integers, pages: int) -> None:
        self.claimed_pages += pages
        self.claimed_bytes += pages * self.table.shelf[rows[0]].page_bytes

    def _by_shelf(self, rows: Integers) -> Iterator[tuple[Shelf, Integers]]:
        start = 0
        for shelf, run in groupby(self.table.shelf[rows].tolist()):
            stop = start + len(list(run))
            yield shelf, rows[start:stop]
            start = stop
