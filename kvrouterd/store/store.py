"""The bookkeeping of a node's pools, each under one byte budget for all shelves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, count, groupby

import numpy as np

from kvrouterd.store.audit import audit
from kvrouterd.store.budgets import Quota, Region
from kvrouterd.store.eviction import EvictionOrder
from kvrouterd.store.policy import History, Lru
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.table import PageTable, State, divide
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.wire import POOL_SHIFT, Digests, Integers, runs

# Bounds the bookkeeping when pages are tiny.
MAX_PAGES = 1 << 23
MAX_QUOTAS = 16384

# Told of rows that became kept (True), or stopped being kept (False), before their space is reused.
Observer = Callable[[Shelf, Region, Integers, bool], None]


class Store:
    """Pages are named by row, and a row is valid only while the caller has a claim on it.

    A page is reserved, written, then sealed or aborted. The rows of one call are distinct and of one shelf.
    """

    def __init__(
        self,
        host_bytes: int,
        observer: Observer,
        *,
        policy: type[Lru] = Lru,
        quota_bytes: Mapping[str, int] | None = None,
        max_pages: int = MAX_PAGES,
    ) -> None:
        self.table = PageTable()
        self.policy = policy(self.table)
        self.regions: list[Region] = []
        self.host = self.add_region(common_pb2.TIER_HOST, host_bytes)
        self.quotas = {
            tenant: Quota(self.table, number, limit_bytes)
            for number, (tenant, limit_bytes) in enumerate((quota_bytes or {}).items(), 1)
        }
        self.claimed_pages = self.transient_bytes = 0
        self.max_pages = max_pages
        self._observer = observer
        self._fetches = History()
        # Built when first asked for, since only spans across gaps need it.
        self._row_by_offset: dict[int, int] | None = None

    def add_region(self, tier: common_pb2.Tier, capacity_bytes: int) -> Region:
        self.regions.append(Region(self.table, len(self.regions), tier, capacity_bytes))
        return self.regions[-1]

    def region_of(self, row: int) -> Region:
        return self.regions[int(self.table.offset[row]) >> POOL_SHIFT]

    def reserve(
        self, shelf: Shelf, pages: int, region: Region | None = None, is_copy: bool = False
    ) -> Integers:
        """Returns up to `pages` hidden rows, claimed once. Evicts as needed, but never a claimed page.

        A copy of a page that is here already does not make its tenant evict.
        """
        region, page_bytes = region or self.host, shelf.page_bytes
        room_pages = (region.capacity_bytes - region.claimed_bytes) // page_bytes
        pages = min(pages, room_pages, self.max_pages - self.claimed_pages)
        if not is_copy and (quota := self._quota(shelf, region)):
            pages = min(pages, quota.limit_bytes // page_bytes)
            while self._evict(quota.order, quota.used_bytes + pages * page_bytes - quota.limit_bytes, 0):
                pass
            pages = max(0, min(pages, (quota.limit_bytes - quota.used_bytes) // page_bytes))
        while self._evict(region.order, pages * page_bytes - region.free_bytes, 0):
            pass
        for lowest in reversed(self.regions) if self.table.used_rows + pages > self.max_pages else ():
            while self._evict(lowest.order, 0, self.table.used_rows + pages - self.max_pages):
                pass
        offsets = region.allocator.allocate(page_bytes, pages)
        # The bytes are free, but some holes are smaller than a page.
        while (missing := pages - len(offsets)) and self._evict(region.order, missing * page_bytes, 0):
            offsets = np.concatenate([offsets, region.allocator.allocate(page_bytes, missing)])
        return self._add_rows(shelf, region, offsets)

    def reserve_run(self, shelf: Shelf, region: Region) -> Integers:
        """Reserves one very large page, or none. It evicts only the pages that are in the way."""
        table, size_bytes, quota = self.table, shelf.page_bytes, self._quota(shelf, region)
        rows = np.flatnonzero((table.state != State.UNUSED) & (table.offset >> POOL_SHIFT == region.number))
        rows = rows[np.argsort(table.offset[rows])]
        starts, claimed = table.offset[rows], table.claims[rows] > 0
        ends = starts + np.array([each.page_bytes for each in table.shelf[rows].tolist()], np.int64)
        gaps = zip(
            [region.start, *ends[claimed]],
            [*starts[claimed], region.start + region.capacity_bytes],
            strict=True,
        )
        gap_end = max((end for start, end in gaps if end - start >= size_bytes), default=None)
        if gap_end is None or (quota and size_bytes > quota.limit_bytes):
            return rows[:0]
        if all(end - start < size_bytes for start, end in region.allocator.extents()):
            self.evict(rows[(ends > gap_end - size_bytes) & (starts < gap_end)])
        return self.reserve(shelf, 1, region)

    def set_quota(self, tenant: str, limit_bytes: int | None) -> None:
        """Evicts the tenant's unclaimed pages that are over the limit. None lifts it."""
        table = self.table
        if earlier := self.quotas.pop(tenant, None):
            table.quota[table.quota == earlier.number] = 0
        if limit_bytes is None:
            return
        taken = {each.number for each in self.quotas.values()}
        if len(taken) >= MAX_QUOTAS:
            raise ValueError(f"a node may have {MAX_QUOTAS} quotas")
        number = next(number for number in count(1) if number not in taken)
        quota = self.quotas[tenant] = Quota(table, number, limit_bytes)
        for region, region_rows in self._by_region(np.flatnonzero(table.state)):
            for shelf, rows in self.by_shelf(region_rows):
                if self._quota(shelf, region) is quota:
                    table.quota[rows] = number
                    quota.used_bytes += len(rows) * shelf.page_bytes
        while self._evict(quota.order, quota.used_bytes - limit_bytes, 0):
            pass

    def is_within_quota(self, shelf: Shelf) -> bool:
        return not (quota := self._quota(shelf, self.host)) or quota.used_bytes <= quota.limit_bytes

    def reserve_at(self, shelf: Shelf, offsets: Integers) -> Integers:
        """Like `reserve`, for ascending places in one region that are known to be free."""
        region = self.regions[int(offsets[0]) >> POOL_SHIFT]
        region.allocator.carve(_extents(offsets, shelf.page_bytes))
        return self._add_rows(shelf, region, offsets)

    def seal(self, rows: Integers, hashes: Sequence[bytes], checksums: Digests) -> Integers:
        """Makes written pages visible, as transient. Returns the rows that the caller's claims are now on.

        Where another writer was first, its page stands and the claim moves to it. If none was, it is `rows`.
        """
        if not len(rows):
            return rows
        shelf: Shelf = self.table.shelf[rows[0]]
        sealed = rows
        if not shelf.row_by_hash.keys().isdisjoint(hashes):
            new = (sealed := shelf.find(hashes)) == ABSENT
            self.claim(sealed[~new])
            self.abort(rows[~new])
            rows, hashes, checksums = rows[new], list(compress(hashes, new.tolist())), checksums[new]
            sealed[new] = rows
        self.table.state[rows] = State.TRANSIENT
        self.table.page_hash[rows] = np.array(hashes, object)
        self.table.checksums[rows, : shelf.bands] = checksums
        shelf.row_by_hash.update(zip(hashes, rows.tolist(), strict=True))
        self.transient_bytes += len(rows) * shelf.page_bytes
        return sealed

    def abort(self, rows: Integers) -> None:
        """Gives up reserved pages. Nothing may write them any more."""
        self.release(rows)

    def transient(self, rows: Integers) -> Integers:
        return divide(rows, self.table.state[rows], State.TRANSIENT)[0]

    def keep(self, rows: Integers) -> None:
        """Announces those of the pages that are transient."""
        rows = self.transient(rows)
        if len(rows):
            shelf: Shelf = self.table.shelf[rows[0]]
            assert shelf.band is None, "only whole pages are kept"
            self.table.state[rows] = State.KEPT
            self.transient_bytes -= len(rows) * shelf.page_bytes
            self._announce(shelf, rows, True)

    def is_worth_keeping(self, shelf: Shelf, hashes: Sequence[bytes], use: int, region: Region) -> bool:
        """Notes a fetch of pages that have no free room. Returns whether they beat those they would evict.

        They do if most were fetched before, more recently than the next page to go was used.
        """
        last_use, _ = self._fetches.note(shelf.spec.page_keys(hashes), use)
        if not last_use.any() or (rank := region.order.next_rank()) is None:
            return False
        return 2 * int(np.count_nonzero(last_use > rank)) > len(hashes)

    def relocate(self, old_rows: Integers, new_rows: Integers) -> None:
        """Puts written copies in the place of pages that are still kept. Both stay claimed by the caller."""
        table = self.table
        kept = table.state[old_rows] == State.KEPT
        old_rows, new_rows = old_rows[kept], new_rows[kept]
        if len(old_rows):
            shelf, hashes = table.shelf[old_rows[0]], table.page_hash[old_rows].tolist()
            table.rank[new_rows], table.durable[new_rows] = table.rank[old_rows], table.durable[old_rows]
            self.drop(old_rows)
            self.keep(self.seal(new_rows, hashes, table.checksums[old_rows, : shelf.bands]))

    def claim(self, rows: Integers) -> None:
        if len(rows):
            idle, busy = divide(rows, self.table.claims[rows], 0)
            if len(busy):
                self.table.claims[busy] += 1
            self.table.claims[idle] = 1
            self._count_claimed(idle, 1)

    def release(self, rows: Integers) -> None:
        if not len(rows):
            return
        table = self.table
        idle, shared = divide(rows, table.claims[rows], 1)
        if len(shared):
            assert table.claims[shared].all(), "released a page that was not claimed"
            table.claims[shared] -= 1
        if len(idle):
            table.claims[idle] = 0
            self._count_claimed(idle, -1)
            hidden, visible = divide(idle, table.state[idle], State.HIDDEN)
            for region, evictable in self._by_region(visible):
                region.order.became_evictable(evictable)
                if quota := self._quota(table.shelf[idle[0]], region):
                    quota.order.became_evictable(evictable)
            self._free(hidden)

    def stand(self, rows: Integers) -> None:
        """Marks one of the caller's claims on each row as standing: held by no transfer."""
        self.table.standing[rows] += 1

    def unstand(self, rows: Integers) -> None:
        self.table.standing[rows] -= 1

    def in_transfer(self, rows: Integers | slice) -> int:
        """How many of the pages a transfer has claimed."""
        return int(np.count_nonzero(self.table.claims[rows] > self.table.standing[rows]))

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
        if len(kept):
            self._announce(shelf, kept, False)
        self._free(rows[self.table.claims[rows] == 0])

    def evict(self, victims: Integers) -> None:
        """Drops pages of any shelves, and counts them as evicted."""
        for region, kept in self._by_region(victims[self.table.state[victims] == State.KEPT]):
            region.evicted_pages += len(kept)
        for _, rows in self.by_shelf(victims):
            self.drop(rows)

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

    def kept_in(self, first_row: int, end_row: int) -> Iterator[tuple[Shelf, Region, list[bytes]]]:
        """The kept pages in a range of rows, for a snapshot that is taken a slice at a time."""
        rows = first_row + np.flatnonzero(self.table.state[first_row:end_row] == State.KEPT)
        for region, region_rows in self._by_region(rows):
            for shelf, shelf_rows in self.by_shelf(region_rows):
                yield shelf, region, self.table.page_hash[shelf_rows].tolist()

    def by_shelf(self, rows: Integers) -> Iterator[tuple[Shelf, Integers]]:
        """Cuts rows into runs of one shelf."""
        start = 0
        for shelf, run in groupby(self.table.shelf[rows].tolist()):
            stop = start + len(list(run))
            yield shelf, rows[start:stop]
            start = stop

    def audit(self) -> None:
        """Raises AssertionError unless the table, the shelves, the free space and the counts agree."""
        audit(self.table, self.regions, list(self.quotas.values()), self.claimed_pages, self.transient_bytes)
        assert self.table.used_rows <= self.max_pages, "too many pages"
        if self._row_by_offset is not None:
            used = np.flatnonzero(self.table.state)
            assert self._row_by_offset == {self.table.offset[row]: row for row in used}

    def _quota(self, shelf: Shelf, region: Region) -> Quota | None:
        if not self.quotas or region.is_disk:
            return None
        return self.quotas.get(shelf.spec.identity.get("tenant", ""))

    def _add_rows(self, shelf: Shelf, region: Region, offsets: Integers) -> Integers:
        table, quota = self.table, self._quota(shelf, region)
        rows = table.take(len(offsets))
        table.state[rows] = State.HIDDEN
        table.offset[rows] = offsets
        table.shelf[rows] = shelf
        table.rank[rows] = 0
        table.durable[rows] = True
        table.claims[rows] = 1
        self.claimed_pages += len(rows)
        region.claimed_bytes += len(rows) * shelf.page_bytes
        if quota:
            table.quota[rows] = quota.number
            quota.used_bytes += len(rows) * shelf.page_bytes
        if self._row_by_offset is not None:
            self._row_by_offset.update(zip(offsets.tolist(), rows.tolist(), strict=True))
        return rows

    def _announce(self, shelf: Shelf, rows: Integers, kept: bool) -> None:
        for region, region_rows in self._by_region(rows):
            region.kept_pages += len(region_rows) if kept else -len(region_rows)
            self._observer(shelf, region, region_rows, kept)

    def _evict(self, order: EvictionOrder, wanted_bytes: int, wanted_pages: int) -> bool:
        if wanted_bytes <= 0 and wanted_pages <= 0:
            return False
        self.evict(victims := order.victims(wanted_bytes, wanted_pages))
        return len(victims) > 0

    def _free(self, all_rows: Integers) -> None:
        for region, rows in self._by_region(all_rows):
            shelf, offsets = self.table.shelf[rows[0]], self.table.offset[rows]
            offsets.sort()
            for start, end in _extents(offsets, shelf.page_bytes):
                region.allocator.free(start, end)
            if quota := self._quota(shelf, region):
                quota.used_bytes -= len(rows) * shelf.page_bytes
                self.table.quota[rows] = 0
            if self._row_by_offset is not None:
                for offset in offsets.tolist():
                    del self._row_by_offset[offset]
            self.table.give_back(rows)

    def _count_claimed(self, all_rows: Integers, change: int) -> None:
        self.claimed_pages += change * len(all_rows)
        for region, rows in self._by_region(all_rows):
            region.claimed_bytes += change * len(rows) * self.table.shelf[rows[0]].page_bytes

    def _by_region(self, rows: Integers) -> list[tuple[Region, Integers]]:
        if not len(rows) or len(self.regions) == 1:
            return [(self.host, rows)] if len(rows) else []
        numbers = self.table.offset[rows] >> POOL_SHIFT
        return [(self.regions[number], rows[numbers == number]) for number in sorted(set(numbers.tolist()))]


def _extents(offsets: Integers, page_bytes: int) -> Iterator[tuple[int, int]]:
    for start, stop in runs(offsets, page_bytes):
        yield int(offsets[start]), int(offsets[stop - 1]) + page_bytes
