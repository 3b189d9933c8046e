"""What every part of a node works on."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from weakref import WeakValueDictionary

import numpy as np

from kvrouterd.node.holder import Holder
from kvrouterd.node.holds import Holds
from kvrouterd.node.journal import Journals
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.room import RoomQueue
from kvrouterd.pools.host import HostPool
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.store import Store
from kvrouterd.transport.ucx import Transport
from kvrouterd_client._identity import Shard, ShelfSpec, band_digests
from kvrouterd_client._proto import common_pb2
from kvrouterd_client._wire import Bytes, Flags, Integers

_MAX_WINDOW_BYTES = 48 << 20


class NodeContext:
    def __init__(self, incarnation: int, pool: HostPool, transport: Transport) -> None:
        self.incarnation = incarnation
        self.pool = pool
        self.transport = transport
        self.journals = Journals()
        self.store = Store(len(pool.pages), self._announce)
        # A shelf lasts while it has a page, a client or a transfer.
        self.shelves: WeakValueDictionary[bytes, Shelf] = WeakValueDictionary()
        self.holds = Holds(self.store, self.release)
        self.metrics = NodeMetrics(self.store, self.holds, self.shelves)
        self.room = RoomQueue()
        self.loads: set[Holder] = set()
        # What one load may have in flight. At most a quarter of the pool, so that streaming evicts little.
        self.window_bytes = min(_MAX_WINDOW_BYTES, self.store.capacity_bytes // 4)

    def _announce(self, shelf: Shelf, hashes: Sequence[bytes], held: bool) -> None:
        self.journals.record(shelf.spec, common_pb2.TIER_HOST, hashes, held)

    def shelf(self, spec: ShelfSpec) -> Shelf:
        return self.shelves.setdefault(spec.id, Shelf(spec))

    def shelves_of(self, family: bytes) -> list[Shelf]:
        return [shelf for shelf in self.shelves.values() if shelf.spec.family == family and shelf.row_by_hash]

    def present(self, namespace: bytes, hashes: Sequence[bytes]) -> Iterator[tuple[Shard, Flags]]:
        """Each shard of a namespace that has any of the pages here, and which."""
        for shelf in self.shelves.values():
            if shelf.spec.namespace == namespace and (flags := shelf.find(hashes) != ABSENT).any():
                yield shelf.spec.shard, flags

    def release(self, rows: Integers) -> None:
        self.store.release(rows)
        self.room.wake()

    def spare_pages(self, shelf: Shelf) -> int:
        """How many more pages could be claimed, with room left for a load's window."""
        unclaimed_bytes = self.store.capacity_bytes - self.store.claimed_bytes
        return max(0, (unclaimed_bytes - max(self.window_bytes, shelf.page_bytes)) // shelf.page_bytes)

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
