"""What every part of a node works on."""

import asyncio
from collections.abc import Sequence
from itertools import pairwise
from weakref import WeakValueDictionary

import numpy as np

from kvrouterd.node.journal import Journal
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.pools.host import HostPool
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.store import Store
from kvrouterd.transport.ucx import Transport
from kvrouterd_client._identity import Shard, ShelfSpec, band_digests
from kvrouterd_client._wire import Bytes, Integers


class NodeContext:
    def __init__(self, incarnation: int, pool: HostPool, transport: Transport) -> None:
        self.incarnation = incarnation
        self.pool = pool
        self.transport = transport
        self.journal = Journal()
        self.store = Store(len(pool.pages), self.journal.record)
        self.metrics = NodeMetrics(self.store)
        # A shelf lasts while it has a page, a client or a transfer.
        self.shelves: WeakValueDictionary[bytes, Shelf] = WeakValueDictionary()
        # Set whenever claims end.
        self.space_waiters: set[asyncio.Event] = set()

    def shelf(self, spec: ShelfSpec) -> Shelf:
        return self.shelves.setdefault(spec.id, Shelf(spec))

    def shelves_in(self, namespace: bytes) -> list[tuple[Shard, Shelf]]:
        return [
            (shelf.spec.shard, shelf) for shelf in self.shelves.values() if shelf.spec.namespace == namespace
        ]

    def release(self, rows: Integers) -> None:
        self.store.release(rows)
        for waiter in self.space_waiters:
            waiter.set()

    def no_room_for(self, shelf: Shelf) -> str:
        return (
            f"no room for a page of {shelf.page_bytes} bytes: the pool has {self.store.capacity_bytes}, "
            f"of which transfers have claimed {self.store.claimed_bytes}"
        )

    def page_run(self, shelf: Shelf, offset: int, pages: int) -> Bytes:
        """Consecutive pages in the pool, a row each."""
        return self.pool.pages[offset : offset + pages * shelf.page_bytes].reshape(pages, shelf.page_bytes)

    def drop_if_corrupt(self, shelf: Shelf, hashes: Sequence[bytes]) -> int:
        """Checks this node's copies of pages that someone found corrupt. Returns how many were."""
        spec, table, dropped = shelf.spec, self.store.table, 0
        for page_hash, row in zip(hashes, shelf.find(hashes).tolist(), strict=True):
            if row == ABSENT:
                continue
            page = self.page_run(shelf, int(table.offset[row]), 1)
            digests = [band_digests(page[:, start:end])[0] for start, end in pairwise(spec.band_starts)]
            if (
                digests
                != (table.checksums[row, : shelf.bands] ^ spec.checksum_masks([page_hash])[0]).tolist()
            ):
                self.store.drop(np.array([row]))
                dropped += 1
        return dropped
