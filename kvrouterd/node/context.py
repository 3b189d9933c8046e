"""What every part of a node works on."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from kvrouterd.node.holder import Holder
from kvrouterd.node.holds import Holds
from kvrouterd.node.journal import Journals
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.pins import Pins
from kvrouterd.node.room import RoomQueue
from kvrouterd.node.shelves import Shelves
from kvrouterd.node.spill import Spiller
from kvrouterd.pools.pools import Pools
from kvrouterd.store.budgets import Region
from kvrouterd.store.policy import POLICIES
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.store import Store
from kvrouterd.transport.ucx import Transport
from kvrouterd_client._copy.rows import STEP_BYTES, intact, steps
from kvrouterd_client._identity import Shard, ShelfSpec
from kvrouterd_client._proto import common_pb2
from kvrouterd_client._wire import POOL_SHIFT, Flags, Integers

_MAX_WINDOW_BYTES = 96 << 20


class NodeContext:
    def __init__(
        self,
        incarnation: int,
        pools: Pools,
        transport: Transport,
        eviction: str,
        quota_bytes: Mapping[str, int],
    ) -> None:
        self.incarnation, self.pools, self.transport = incarnation, pools, transport
        self.loop = asyncio.get_running_loop()
        self.journals = Journals()
        self.store = store = Store(
            len(pools.host.pages), self._announce, policy=POLICIES[eviction], quota_bytes=quota_bytes
        )
        self.room = RoomQueue()
        self._spillers: dict[Region, Spiller] = {}
        for device in pools.devices:
            region = store.add_region(common_pb2.TIER_GPU, len(device.memory))
            self._spillers[region] = Spiller(self, region, store.host)
        if pools.disk:
            disk = store.add_region(common_pb2.TIER_DISK, pools.disk.capacity_bytes)
            self._spillers[store.host] = Spiller(self, store.host, disk)
        self._shelves = Shelves()
        self.shelves = self._shelves.by_id
        self.holds, self.pins = Holds(store, self.release), Pins(store, self.release)
        self.metrics = NodeMetrics(store, self.holds, self.pins, self.shelves, pools.disk)
        self.loads: set[Holder] = set()
        # What a load may count on. At most a quarter of the pool, so that streaming evicts little.
        self.window_bytes = min(_MAX_WINDOW_BYTES, store.host.capacity_bytes // 4)
        self.staging_bytes = 0

    def _announce(self, shelf: Shelf, region: Region, rows: Integers, held: bool) -> None:
        table = self.store.table
        self.journals.record(shelf.spec, region.tier, table.page_hash[rows].tolist(), held)
        if ledger := self.pools.ledgers.get(region.number):
            if held:
                ledger.add(shelf.spec, table, rows)
            else:
                ledger.remove(shelf.spec, rows)

    def shelf(self, spec: ShelfSpec) -> Shelf:
        return self._shelves.of_spec(spec)

    def shelves_of(self, family: bytes) -> list[Shelf]:
        return self._shelves.in_family(family)

    def present(self, namespace: bytes, hashes: Sequence[bytes]) -> Iterator[tuple[Shard, Flags, Integers]]:
        """Each shard of a namespace that has any of the pages here: which, and every page's row."""
        for shelf in self._shelves.in_namespace(namespace):
            if (flags := (rows := shelf.find(hashes)) != ABSENT).any():
                yield shelf.spec.shard, flags, rows

    def memory_region(self, number: int) -> Region:
        if number > len(self.pools.devices):
            raise ValueError(
                f"pool {number} does not exist: this node has {len(self.pools.devices)} GPU pools"
            )
        return self.store.regions[number]

    def on_disk(self, rows: Integers) -> Flags:
        return self.store.table.offset[rows] >> POOL_SHIFT > len(self.pools.devices)

    def reserve(self, shelf: Shelf, pages: int, region: Region, is_copy: bool = False) -> Integers:
        rows = self.store.reserve(shelf, pages, region, is_copy)
        if spiller := self._spillers.get(region):
            spiller.wake()
        return rows

    def release(self, rows: Integers) -> None:
        self.store.release(rows)
        self.room.wake()

    def would_lose_pages(self, region: Region, size_bytes: int) -> bool:
        """Whether reserving now would evict pages that `make_room` could move to a lower tier."""
        return region in self._spillers and region.free_bytes < size_bytes

    async def make_room(self, region: Region, size_bytes: int, patience_s: float) -> bool:
        """Returns False if the lower tier did not keep up."""
        return region not in self._spillers or await self._spillers[region].make_room(size_bytes, patience_s)

    def spare_pages(self, shelf: Shelf) -> int:
        """How many more pages could be claimed in the host pool, with room left for a load's window."""
        unclaimed_bytes = self.store.host.capacity_bytes - self.store.host.claimed_bytes
        return max(0, (unclaimed_bytes - max(self.window_bytes, shelf.page_bytes)) // shelf.page_bytes)

    def no_room_for(self, shelf: Shelf) -> str:
        host, quota = self.store.host, self.store.quotas.get(shelf.spec.identity.get("tenant", ""))
        return (
            f"no room for a page of {shelf.page_bytes} bytes: the pool has {host.capacity_bytes}, "
            f"of which {host.claimed_bytes} are claimed"
        ) + (f", and the tenant uses {quota.used_bytes} of its quota of {quota.limit_bytes}" if quota else "")

    def drop_if_corrupt(self, shelf: Shelf, hashes: Sequence[bytes]) -> int:
        """Checks this node's copies of pages. Returns how many were dropped.

        One on disk is dropped unread, since the event loop does no I/O.
        """
        spec, table = shelf.spec, self.store.table
        rows = shelf.find(hashes)
        rows = rows[rows != ABSENT]
        unread, rows = rows[self.on_disk(rows)], rows[~self.on_disk(rows)]
        digests = table.checksums[rows, : shelf.bands] ^ spec.checksum_masks(table.page_hash[rows].tolist())
        sound = np.ones(len(rows), np.bool_)
        for taken, pages in steps(self.pools.rows, table.offset[rows], shelf.page_bytes, STEP_BYTES):
            for band, (start, end) in enumerate(pairwise(spec.band_starts)):
                sound[taken] &= intact(pages[:, start:end], digests[taken, band])
        self.store.drop(corrupt := np.concatenate([unread, rows[~sound]]))
        return len(corrupt)
