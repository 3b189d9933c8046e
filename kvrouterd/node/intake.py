"""A store: space for the pages that the node lacks, sealed as the client fills it."""

import asyncio
import time

import numpy as np

from kvrouterd.node.context import NodeContext
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import leading_true, pack, unpack_digests

_BACKPRESSURE_MS = 500
_ON_OFFER = "a request with this id is on offer already"


class Intake:
    def __init__(
        self,
        node: NodeContext,
        shelf: Shelf,
        hashes: list[bytes],
        hold: engine_pb2.Hold | None,
        lapse_s: float,
    ) -> None:
        self._node, self._shelf, self._hashes, self._hold = node, shelf, hashes, hold
        self._started_s = time.monotonic()
        store = node.store
        self._use = store.order.begin_use()
        rows = shelf.find(hashes)
        self._held = rows != ABSENT
        if hold and self._held.any():
            raise ValueError(_ON_OFFER)
        # Claimed until the end, so that making room for a prefix's tail cannot evict its head.
        self._claimed = [rows[self._held]]
        store.claim(self._claimed[0])
        store.keep(self._claimed[0])
        store.order.touch(self._claimed[0], self._use, np.flatnonzero(self._held))
        missing = np.flatnonzero(~self._held)
        # Loads come first: they have a request waiting on them.
        room_pages = 0 if node.room else node.spare_pages(shelf) if node.loads else len(missing)
        self._unsealed = store.reserve(shelf, min(len(missing), room_pages))
        self._shed = len(self._unsealed) < len(missing) and bool(node.loads)
        self._positions = missing[: len(self._unsealed)]
        self._lost_a_race = self._lapsed = False
        self._timer = asyncio.get_running_loop().call_later(lapse_s, self.lapse)
        self._no_room = node.no_room_for(shelf) if len(self._unsealed) < len(missing) else ""

    @property
    def may_be_written(self) -> bool:
        return len(self._unsealed) > 0

    def reserved(self) -> engine_pb2.Reserved:
        return engine_pb2.Reserved(
            positions=pack(self._positions),
            offsets=pack(self._node.store.table.offset[self._unsealed]),
            held_pages=leading_true(self._held),
        )

    def seal(self, packed_checksums: bytes) -> None:
        store, checksums = self._node.store, unpack_digests(packed_checksums)
        pages, rest = divmod(len(checksums), self._shelf.bands)
        if rest or pages > len(self._unsealed):
            raise ValueError(
                f"{len(checksums)} checksums do not fit {len(self._unsealed)} reserved pages "
                f"of {self._shelf.bands} bands"
            )
        positions, self._positions = self._positions[:pages], self._positions[pages:]
        written, self._unsealed = self._unsealed[:pages], self._unsealed[pages:]
        hashes = [self._hashes[position] for position in positions.tolist()]
        rows = store.seal(written, hashes, checksums.reshape(pages, self._shelf.bands))
        store.keep(rows)
        store.order.touch(rows, self._use, positions)
        self._claimed.append(rows)
        self._held[positions] = True
        new_pages = int(np.count_nonzero(rows == written))
        self._node.metrics.transfer_bytes["store"].inc(new_pages * self._shelf.page_bytes)
        self._lost_a_race |= new_pages < pages

    def lapse(self) -> None:
        """Gives up on the client. Only the space that it may still write has to wait for it."""
        self._lapsed = True
        self._release_sealed()

    def _release_sealed(self) -> None:
        rows = np.concatenate(self._claimed)
        if self._hold and not self._lost_a_race:
            self._node.store.drop(rows)  # Of a failed offer, which nobody will ask for.
        self._node.release(rows)
        self._claimed = [self._unsealed[:0]]

    def close(self, status: common_pb2.Status) -> engine_pb2.End:
        """Ends every claim. The client must no longer be able to write."""
        end = engine_pb2.End(
            status=status, pages=leading_true(self._held), backpressure_ms=self._shed * _BACKPRESSURE_MS
        )
        if status == common_pb2.STATUS_OK and self._lapsed:
            end.status, end.detail = common_pb2.STATUS_TIMEOUT, "finished long after its deadline"
        elif status == common_pb2.STATUS_OK and self.may_be_written:
            end.status, end.detail = common_pb2.STATUS_CANCELLED, "finished with pages unsealed"
        elif status == common_pb2.STATUS_OK and self._no_room:
            end.status, end.detail = common_pb2.STATUS_FULL, self._no_room
        elif status == common_pb2.STATUS_OK and self._hold and self._lost_a_race:
            end.status, end.detail = common_pb2.STATUS_INVALID, _ON_OFFER
        if self._hold and end.status == common_pb2.STATUS_OK:
            self._node.holds.add(self._hold, np.concatenate(self._claimed))
            self._claimed = [self._unsealed[:0]]
        self._node.store.abort(self._unsealed)
        self._timer.cancel()
        self._release_sealed()
        self._node.metrics.finished("store", end.status, time.monotonic() - self._started_s)
        return end
