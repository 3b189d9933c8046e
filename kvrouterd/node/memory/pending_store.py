"""A store: space for the pages that the node lacks, sealed as the client fills it."""

import asyncio
import time
from itertools import pairwise

import numpy as np

from kvrouterd.node.memory.allocations import until_unlocked
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.table import State
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.identity import band_digests
from kvrouterd_client._protocol.pool_file import WRITE_LOCKS
from kvrouterd_client._protocol.wire import Integers, leading_true, pack, split_hashes, unpack_digests

_BACKPRESSURE_MS = 500
_ON_OFFER = "a request with this id is on offer already"


class PendingStore:
    """One store, from its reservation to its end.

    With `slots`, the rows of an allocation, the pages are there already and are published in place.
    """

    def __init__(
        self,
        memory: Memory,
        metrics: NodeMetrics,
        shelf: Shelf,
        request: engine_pb2.Store,
        lapse_s: float,
        slots: Integers | None,
    ) -> None:
        self._memory = memory
        self._shelf = shelf
        self._hashes = split_hashes(request.hashes)
        self._metrics = metrics
        self._hold = request.hold if request.HasField("hold") else None
        self._in_place = slots is not None
        self._started_s = time.monotonic()
        store = memory.store
        region = memory.region(request.pool)
        self._use = store.policy.begin_use()
        rows = shelf.find(self._hashes)
        self._held = rows != ABSENT
        missing = np.flatnonzero(~self._held)
        if self._hold and self._held.any():
            raise ValueError(_ON_OFFER)
        if slots is not None:
            if self._hold or len(slots) != len(rows):
                raise ValueError("publishing takes one slot for each page, and no hold")
            if store.in_transfer(slots[missing]) or (store.table.state[slots[missing]] != State.HIDDEN).any():
                raise ValueError("a slot is published as another page, or in use by a transfer")
        # Claimed until the end, so that making room for a prefix's tail cannot evict its head.
        self._claimed = [rows[self._held]]
        store.claim(self._claimed[0])
        store.policy.touch(self._claimed[0], self._use, np.flatnonzero(self._held))
        store.keep(self._claimed[0])
        if slots is None:
            self._unsealed = self._reserve(len(missing), region)
        else:
            self._unsealed = slots[missing]
            store.claim(self._unsealed)
        # An offer ends with its node: nothing would make it expire in the next run.
        store.table.durable[self._unsealed] = not self._hold
        self.shed = len(self._unsealed) < len(missing) and bool(memory.open_loads)
        self._positions = missing[: len(self._unsealed)]
        self._lost_a_race = self._lapsed = False
        self._timer = asyncio.get_running_loop().call_later(lapse_s, self.lapse)
        self._no_room = memory.explain_full(shelf) if len(self._unsealed) < len(missing) else ""

    def _reserve(self, pages: int, region: Region) -> Integers:
        memory = self._memory
        shelf = self._shelf
        host = self._memory.host
        on_device = memory.reserve(shelf, pages * (region is not host), region)
        # Loads come first: they have a request waiting on them. An offer stays claimed for those to come.
        room_pages = memory.spare_pages(shelf) if memory.open_loads or self._hold else pages
        if memory.space_queue.has_blocked:
            room_pages = 0
        return np.concatenate(
            [on_device, memory.reserve(shelf, min(pages - len(on_device), room_pages), host)]
        )

    async def until_unwritable(self) -> None:
        """The client's generation must have been advanced."""
        if len(self._unsealed) and not self._in_place:
            offsets = self._memory.store.table.offset[self._unsealed]
            await until_unlocked(self._memory, WRITE_LOCKS, int(offsets.min()), int(offsets.max()) + 1)

    def reserved(self, generation: int) -> engine_pb2.Reserved:
        return engine_pb2.Reserved(
            positions=pack(self._positions),
            offsets=pack(self._memory.store.table.offset[self._unsealed]),
            held_pages=leading_true(self._held),
            generation=generation,
            in_place=self._in_place,
        )

    def write(self, seal: engine_pb2.Seal) -> None:
        """Seals pages that came in the stream."""
        spec = self._shelf.spec
        packed_checksums = seal.checksums
        pages, rest = divmod(len(seal.data), spec.page_bytes)
        if rest:
            raise ValueError(f"{len(seal.data)} bytes are not whole pages of {spec.page_bytes}")
        if seal.HasField("first_page") == bool(packed_checksums):
            raise ValueError("a streamed Seal needs either checksums or first_page")
        rows = np.frombuffer(seal.data, np.uint8).reshape(pages, spec.page_bytes)
        if not packed_checksums:
            positions = self._positions[self._positions < seal.first_page + pages]
            if len(positions) and positions[0] < seal.first_page:
                raise ValueError(f"page {positions[0]} must be sealed before page {seal.first_page}")
            rows = rows[positions - seal.first_page]
            checksums = spec.checksum_masks([self._hashes[position] for position in positions.tolist()])
            for band, (start, end) in enumerate(pairwise(spec.band_starts)):
                checksums[:, band] ^= np.array(band_digests(rows[:, start:end]), np.uint64)
            packed_checksums = pack(checksums)
        if len(rows) > len(self._unsealed) or len(packed_checksums) != 8 * len(rows) * self._shelf.bands:
            raise ValueError(
                f"{len(rows)} pages do not fit their checksums, or the {len(self._unsealed)} reserved"
            )
        for row, offset in zip(rows, self._memory.store.table.offset[self._unsealed].tolist(), strict=False):
            self._memory.pools.view(offset, spec.page_bytes)[:] = row
        self.seal(packed_checksums)

    def seal(self, packed_checksums: bytes) -> None:
        store = self._memory.store
        checksums = unpack_digests(packed_checksums)
        pages, rest = divmod(len(checksums), self._shelf.bands)
        if rest or pages > len(self._unsealed):
            raise ValueError(
                f"{len(checksums)} checksums do not fit {len(self._unsealed)} reserved pages "
                f"of {self._shelf.bands} bands"
            )
        positions = self._positions[:pages]
        self._positions = self._positions[pages:]
        written = self._unsealed[:pages]
        self._unsealed = self._unsealed[pages:]
        hashes = [self._hashes[position] for position in positions.tolist()]
        rows = store.seal(written, hashes, checksums.reshape(pages, self._shelf.bands))
        store.policy.touch(rows, self._use, positions)
        store.keep(rows)
        self._claimed.append(rows)
        self._held[positions] = True
        new_pages = int(np.count_nonzero(rows == written))
        self._metrics.transfer_bytes["store"] += new_pages * self._shelf.page_bytes * (not self._in_place)
        self._lost_a_race |= new_pages < pages

    def lapse(self) -> None:
        """Gives up on the client. Only the space that it may still write has to wait for it."""
        self._lapsed = True
        self._release_sealed()

    def _release_sealed(self) -> None:
        rows = np.concatenate(self._claimed)
        if self._hold and not self._lost_a_race:
            self._memory.drop(rows)  # Of a failed offer, which nobody will ask for.
        self._memory.release(rows)
        self._claimed = [self._unsealed[:0]]

    def close(self, status: common_pb2.Status) -> engine_pb2.End:
        """Ends every claim. The client must no longer be able to write."""
        end = engine_pb2.End(
            status=status, pages=leading_true(self._held), backpressure_ms=self.shed * _BACKPRESSURE_MS
        )
        if status == common_pb2.STATUS_OK and self._lapsed:
            end.status = common_pb2.STATUS_TIMEOUT
            end.detail = "finished long after its deadline"
        elif status == common_pb2.STATUS_OK and len(self._unsealed):
            end.status = common_pb2.STATUS_CANCELLED
            end.detail = "finished with pages unsealed"
        elif status == common_pb2.STATUS_OK and self._no_room:
            end.status = common_pb2.STATUS_FULL
            end.detail = self._no_room
        elif status == common_pb2.STATUS_OK and self._hold and self._lost_a_race:
            end.status = common_pb2.STATUS_INVALID
            end.detail = _ON_OFFER
        if self._hold and end.status == common_pb2.STATUS_OK:
            self._memory.offers.add(self._hold, np.concatenate(self._claimed))
            self._claimed = [self._unsealed[:0]]
        self._memory.store.abort(self._unsealed)
        self._timer.cancel()
        self._release_sealed()
        self._metrics.finished("store", end.status, time.monotonic() - self._started_s)
        return end
