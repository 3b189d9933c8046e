"""A node's pools and the store that accounts for them, behind one interface."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from kvrouterd.node.memory.offers import Offers
from kvrouterd.node.memory.pins import Pins
from kvrouterd.node.memory.shelves import Shelves
from kvrouterd.node.memory.space_queue import SpaceQueue
from kvrouterd.node.memory.spill import Spiller
from kvrouterd.pools.pools import Pools
from kvrouterd.store.budgets import Region
from kvrouterd.store.policy import POLICIES
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.store import Store
from kvrouterd.store.table import State
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.rows import STEP_BYTES, intact, steps
from kvrouterd_client._protocol.wire import POOL_SHIFT, Digests, Flags, Integers, leading_true

_MAX_WINDOW_BYTES = 96 << 20
DRAINED = "the node is drained, and takes no pages until `kvrouterd resume`"

# Told of pages that a tier has gained (True) or lost (False).
Announce = Callable[[ShelfSpec, common_pb2.Tier, Sequence[bytes], bool], None]


class Memory:
    """Finds, claims, reserves and drops pages. `store` is for the other modules of this package alone."""

    def __init__(
        self, pools: Pools, eviction: str, quota_bytes: Mapping[str, int], announce: Announce
    ) -> None:
        self.pools = pools
        self._announce = announce
        self.store = store = Store(
            len(pools.host.pages),
            self._on_change,
            policy=POLICIES[eviction],
            quota_bytes=quota_bytes,
            move=self._move,
        )
        self.host = store.host
        self.shelves = Shelves()
        self.space_queue = SpaceQueue()
        self.pins = Pins(store, self.release)
        self.offers = Offers(store, self.release, self.drop)
        self._spillers = self._add_tiers()
        # What a load may count on. At most a quarter of the pool, so that streaming evicts little.
        self.window_bytes = min(_MAX_WINDOW_BYTES, self.host.capacity_bytes // 4)
        # Copies between pools that are under way.
        self.staging_bytes = 0
        self.open_loads = 0
        # An operator is about to stop the node, so it keeps no new pages.
        self.is_drained = False
        # Free space that those loads have yet to take, for pages that they will keep.
        self.promised_bytes = 0
        # Told of pages here that were pinned, or used again by an engine or a peer.
        self.on_reuse: Callable[[Shelf, Sequence[bytes]], None] | None = None
        # These need nothing but the store.
        self.claim = store.claim
        # Undoes a claim that was only just made, so it frees nothing that a waiter has not seen.
        self.unclaim = store.release
        self.seal = store.seal
        self.begin_use = store.policy.begin_use
        self.touch = store.policy.touch

    def region(self, number: int) -> Region:
        """The host pool for 0, or a GPU pool."""
        if number > len(self.pools.devices):
            raise ValueError(
                f"pool {number} does not exist: this node has {len(self.pools.devices)} GPU pools"
            )
        return self.store.regions[number]

    def present(self, namespace: bytes, hashes: Sequence[bytes]) -> Iterator[tuple[Shard, Flags, Integers]]:
        """Each shard of a namespace that has any of the pages here: which, and every page's row."""
        for shelf in self.shelves.in_namespace(namespace):
            if not shelf.row_by_hash.keys().isdisjoint(hashes):
                rows = shelf.find(hashes)
                yield shelf.spec.shard, rows != ABSENT, rows

    def on_disk(self, rows: Integers) -> Flags:
        return self.store.table.offset[rows] >> POOL_SHIFT > len(self.pools.devices)

    def readable(self, rows: Integers, region: Region) -> Flags:
        """Which pages a client can read where they lie, if it maps `region` and the host pool."""
        numbers = self.store.table.offset[rows] >> POOL_SHIFT
        flags: Flags = (numbers == 0) | (numbers == region.number)
        return flags

    def is_readable(self, row: int, region: Region) -> bool:
        """`readable`, for one page."""
        return self.store.table.offset.item(row) >> POOL_SHIFT in (0, region.number)

    def is_row_kept(self, row: int) -> bool:
        return bool(self.store.table.state.item(row) == State.KEPT)

    def is_kept(self, rows: Integers) -> Flags:
        flags: Flags = self.store.table.state[rows] == State.KEPT
        return flags

    def is_durable(self, rows: Integers) -> Flags:
        flags: Flags = self.store.table.durable[rows]
        return flags

    def offsets(self, shelf: Shelf, rows: Integers) -> Integers:
        """Where the bytes that `shelf` is about lie: whole pages, or one band of each."""
        offsets: Integers = self.store.table.offset[rows]
        return offsets + shelf.spec.band_starts[band] if (band := self._band_within(shelf, rows)) else offsets

    def checksums(self, shelf: Shelf, rows: Integers) -> Digests:
        first = self._band_within(shelf, rows)
        return self.store.table.checksums[rows, first : first + shelf.bands]

    def set_checksums(self, shelf: Shelf, rows: Integers, checksums: Digests) -> None:
        """For rows that are never sealed: private copies, and an engine's slots."""
        first = self._band_within(shelf, rows)
        self.store.table.checksums[rows, first : first + shelf.bands] = checksums

    def claim_alike(self, shelf: Shelf, hashes: list[bytes]) -> tuple[Integers, bool]:
        """Claims the leading pages that are in one pool and one state. The first must be here.

        Also returns whether they are transient: fetched for a load, and not kept.
        """
        table = self.store.table
        rows = shelf.find_leading(hashes)
        if len(rows) > 1:
            kinds = table.state[rows] + (table.offset[rows] >> POOL_SHIFT << 8)
            rows = rows[: leading_true(kinds == kinds[0])]
        self.store.claim(rows)
        return rows, table.state.item(rows.item(0)) == State.TRANSIENT

    def claim_span(self, shelf: Shelf, first_offset: int, pages: int) -> Integers | None:
        """Claims the pages that lie end to end from an offset, if all are visible pages of `shelf`."""
        if (rows := self.store.span(shelf, first_offset, pages)) is not None:
            self.store.claim(rows)
        return rows

    def reserve(
        self, shelf: Shelf, pages: int, region: Region, is_copy: bool = False, may_evict: bool = True
    ) -> Integers:
        """Unclaimed pages may move, so read a page's offset only while it is claimed."""
        rows = self.store.reserve(shelf, pages, region, is_copy, may_evict)
        if spiller := self._spillers.get(region):
            spiller.wake()
        return rows

    def release(self, rows: Integers) -> None:
        self.store.release(rows)
        self.space_queue.wake()

    def drop(self, rows: Integers) -> None:
        """Hides pages, and ends their pins: once a page is hidden, nobody could name it to unpin it."""
        self.pins.remove(rows)
        self.store.drop(rows)

    def set_quota(self, tenant: str, limit_bytes: int | None) -> int:
        """Returns how many pages that evicted."""
        before = sum(region.evicted_pages for region in self.store.regions)
        self.store.set_quota(tenant, limit_bytes)
        self.space_queue.wake()
        return sum(region.evicted_pages for region in self.store.regions) - before

    def drop_if_corrupt(self, shelf: Shelf, hashes: Sequence[bytes]) -> int:
        """Checks this node's copies of pages. Returns how many were dropped.

        One on disk or on a GPU is dropped unread, since the event loop must not wait for either.
        """
        table = self.store.table
        rows = shelf.find(hashes)
        rows = rows[rows != ABSENT]
        on_host = self.readable(rows, self.host)
        unread = rows[~on_host]
        rows = rows[on_host]
        digests = self.checksums(shelf, rows) ^ shelf.spec.checksum_masks(table.page_hash[rows].tolist())
        sound = np.ones(len(rows), np.bool_)
        for taken, pages in steps(self.pools.rows, table.offset[rows], shelf.page_bytes, STEP_BYTES):
            for band, (start, end) in enumerate(pairwise(shelf.spec.band_starts)):
                sound[taken] &= intact(pages[:, start:end], digests[taken, band])
        corrupt = np.concatenate([unread, rows[~sound]])
        self.drop(corrupt)
        return len(corrupt)

    def has_tier_below(self, region: Region) -> bool:
        return region in self._spillers

    def would_lose_pages(self, region: Region, size_bytes: int) -> bool:
        """Whether reserving now would evict pages that could move to a lower tier."""
        return region in self._spillers and region.free_bytes < size_bytes

    def is_spilling(self, region: Region, size_bytes: int) -> bool:
        """Whether pages are moving to a lower tier, and that much is not yet free."""
        return region in self._spillers and self._spillers[region].is_worth_waiting_for(size_bytes)

    async def make_room(self, region: Region, size_bytes: int, patience_s: float) -> bool:
        """Waits for pages to move to a lower tier. Returns False if that did not keep up."""
        return region not in self._spillers or await self._spillers[region].make_room(size_bytes, patience_s)

    @property
    def unclaimed_bytes(self) -> int:
        return self.host.capacity_bytes - self.host.claimed_bytes

    def spare_pages(self, shelf: Shelf) -> int:
        """How many more pages could be claimed in the host pool, with room left for a load's window."""
        return max(0, (self.unclaimed_bytes - max(self.window_bytes, shelf.page_bytes)) // shelf.page_bytes)

    def explain_full(self, shelf: Shelf) -> str:
        cause = (
            f"no room for a page of {shelf.page_bytes} bytes: the pool has {self.host.capacity_bytes}, "
            f"of which {self.host.claimed_bytes} are claimed"
        )
        if quota := self.store.quotas.get(shelf.spec.identity.get("tenant", "")):
            cause += f", and the tenant uses {quota.used_bytes} of its quota of {quota.limit_bytes}"
        return cause

    def _add_tiers(self) -> dict[Region, Spiller]:
        """Adds a region for each further pool, in the order of the pools' numbers."""
        store = self.store
        devices = [store.add_region(common_pb2.TIER_GPU, len(each.memory)) for each in self.pools.devices]
        spillers = {}
        if self.pools.disk:
            disk = store.add_region(common_pb2.TIER_DISK, self.pools.disk.capacity_bytes)
            spillers[self.host] = Spiller(store, self.pools, self.space_queue, self.host, disk)
        for region in devices:
            below = spillers.get(self.host)
            spillers[region] = Spiller(store, self.pools, self.space_queue, region, self.host, below)
        return spillers

    def _band_within(self, shelf: Shelf, rows: Integers) -> int:
        """The band at which `shelf` starts in the rows. It is 0 unless they hold more than it is about."""
        return shelf.band if shelf.band and self.store.table.shelf[rows[0]].band is None else 0

    def _move(self, shelf: Shelf, rows: Integers, sources: Integers) -> None:
        table = self.store.table
        self.pools.copy(table.offset[rows], sources, shelf.page_bytes)
        if ledger := self.pools.ledgers.get(0):
            kept = rows[self.is_kept(rows)]
            ledger.remove(shelf.spec, kept)
            ledger.add(shelf.spec, table, kept)

    def _on_change(self, shelf: Shelf, region: Region, rows: Integers, held: bool) -> None:
        table = self.store.table
        self._announce(shelf.spec, region.tier, table.page_hash[rows].tolist(), held)
        if ledger := self.pools.ledgers.get(region.number):
            if held:
                ledger.add(shelf.spec, table, rows)
            else:
                ledger.remove(shelf.spec, rows)
