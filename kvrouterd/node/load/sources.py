"""Where a load's next pages come from: this node's pools, a transfer under way, or an owner."""

from collections.abc import Callable
from functools import partial
from itertools import compress, count

import numpy as np

from kvrouterd.node.load.batches import Batch, Batches
from kvrouterd.node.load.messages import Acquire, Obstacle
from kvrouterd.node.load.pieces import ClaimedPiece
from kvrouterd.node.memory import ABSENT, Region, Shelf
from kvrouterd.node.memory.load_cache import LoadCache
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.peers.links import Links
from kvrouterd.node.routing.owners import DISK_STEPS, OBJECT_STORE_STEPS, Owner
from kvrouterd_client._protocol.generated import peer_pb2
from kvrouterd_client._protocol.wire import Flags, Integers, leading_true

# A load of up to this much does not queue behind bulk ones.
SMALL_LOAD_BYTES = 2 << 20
# An owner is silent until it has read a whole pull from its disk, and must not pass for dead.
_DISK_PULL_BYTES = 16 << 20

_load_ids = count(1)


class Sources:
    """Finds one load's pieces. With `slots`, the rows of an allocation, the pages are written there."""

    def __init__(
        self,
        memory: Memory,
        batches: Batches,
        links: Links,
        cache: LoadCache,
        shelf: Shelf,
        hashes: list[bytes],
        region: Region,
        slots: Integers | None,
    ) -> None:
        self._memory = memory
        self._batches = batches
        self._links = links
        self._cache = cache
        self._shelf = shelf
        self._hashes = hashes
        self._region = region
        self._slots = slots
        self._id = next(_load_ids)
        # Owners that have failed this load. It does not wait on their transfers to other loads either.
        self.shunned: set[int] = set()
        # Set if the load is traced.
        self.trace_pull: Callable[[peer_pb2.Pull], None] | None = None

    def find(
        self, order: Acquire, shelf: Shelf, pages: int, local_pages: int, has_turn: bool
    ) -> ClaimedPiece | Obstacle:
        """Up to `local_pages` that the client can read as they are, or else `pages` that start to land.

        `shelf` is the load's, or that of one of its bands. `has_turn` says whether it may reserve space.
        """
        memory = self._memory
        page = order.first_page
        hashes = self._hashes[page : page + pages]
        here = self._shelf_with(hashes[0], shelf)
        if self._slots is not None:
            if self._batches.may_write(self._slots):
                return Obstacle.SLOTS_BUSY
        elif here:
            first_row = here.row_by_hash[hashes[0]]
            if memory.is_readable(first_row, self._region):
                if memory.is_row_kept(first_row):
                    return self._claim(order, here, shelf, self._hashes[page : page + local_pages])
                return self._mix(hashes, partial(self._claim, order, here, shelf)) or Obstacle.POOL_FULL
        elif shared := self._batches.in_flight(shelf, hashes[0], self.shunned, self._region.number):
            return self._mix(hashes, partial(self._join, order, shared)) or Obstacle.POOL_FULL
        if not here and not order.owner:
            return Obstacle.NO_SOURCE
        if self._slots is None:
            if not has_turn:
                return Obstacle.POOL_FULL
            if not order.may_evict and memory.would_lose_pages(self._region, pages * shelf.page_bytes):
                return Obstacle.SPILLING
        self._cache.decide()
        piece = self._stage(order, here, shelf, hashes) if here else self._pull(order, shelf, hashes)
        if not piece:
            return Obstacle.POOL_FULL
        self._cache.reserved(len(piece.batch.hashes) * shelf.page_bytes)
        return piece

    def _shelf_with(self, page_hash: bytes, band_shelf: Shelf) -> Shelf | None:
        """The shelf that has a page here: whole, or else just the band that is wanted."""
        if page_hash in self._shelf.row_by_hash:
            return self._shelf
        return band_shelf if page_hash in band_shelf.row_by_hash else None

    def _target(self, page: int) -> Region | Integers:
        return self._region if self._slots is None else self._slots[page:]

    def _claim(self, order: Acquire, here: Shelf, shelf: Shelf, hashes: list[bytes]) -> ClaimedPiece:
        batch = self._batches.claim_local(here, hashes)
        return ClaimedPiece(order.band, order.first_page, len(batch.rows), shelf, batch, 0)

    def _join(self, order: Acquire, batch: Batch, hashes: list[bytes]) -> ClaimedPiece:
        """Takes the leading pages that another load's batch has too, within this load's own limit."""
        index = batch.hashes.index(hashes[0])
        theirs = batch.hashes[index : index + len(hashes)]
        pages = len(theirs)
        if theirs != hashes[:pages]:
            pages = leading_true(np.array(hashes[:pages], object) == np.array(theirs, object))
        return ClaimedPiece(order.band, order.first_page, pages, batch.shelf, batch, index)

    def _stage(self, order: Acquire, here: Shelf, shelf: Shelf, hashes: list[bytes]) -> ClaimedPiece | None:
        batch = self._batches.stage(here, shelf, hashes, self._target(order.first_page))
        return ClaimedPiece(order.band, order.first_page, len(batch.rows), shelf, batch, 0) if batch else None

    def _pull(self, order: Acquire, shelf: Shelf, hashes: list[bytes]) -> ClaimedPiece | None:
        """Fetches the missing pages in one pull, and claims those between them that are here."""
        owner = order.owner
        assert owner
        page = order.first_page
        if DISK_STEPS <= owner.distance < OBJECT_STORE_STEPS:
            hashes = hashes[: _DISK_PULL_BYTES // shelf.page_bytes or 1]
        is_held = owner.holds[page : page + len(hashes)]
        if self._shelf.row_by_hash.keys().isdisjoint(hashes):
            return self._send_pull(order, owner, shelf, hashes[: leading_true(is_held)])
        rows = self._shelf.find(hashes)
        pages = leading_true(self._usable_in_place(rows) | (is_held & (rows == ABSENT)))
        return self._mix(hashes[:pages], partial(self._send_pull, order, owner, shelf))

    def _mix(
        self, hashes: list[bytes], take: Callable[[list[bytes]], ClaimedPiece | None]
    ) -> ClaimedPiece | None:
        """Has `take` make a piece of the pages that are not kept here, and adds the kept ones between."""
        rows = self._shelf.find(hashes)
        is_local = self._usable_in_place(rows)
        # They are claimed first, or reserving space for the others could evict them.
        local_rows = rows[is_local]
        self._memory.claim(local_rows)
        piece = take(list(compress(hashes, (~is_local).tolist())))
        if not piece:
            self._memory.unclaim(local_rows)
            return None
        # The piece ends with the last page that was taken.
        pages = np.flatnonzero(~is_local).item(piece.pages - 1) + 1
        local_count = pages - piece.pages
        self._memory.unclaim(local_rows[local_count:])
        piece.pages = pages
        if local_count:
            piece.is_local = is_local[:pages]
            local_hashes = list(compress(hashes, piece.is_local.tolist()))
            piece.local = Batch(
                self._shelf, local_hashes, local_rows[:local_count], has_landed=True, is_remote=False
            )
        return piece

    def _usable_in_place(self, rows: Integers) -> Flags:
        """A direct delivery has none, since it must copy even a local page into its slot."""
        usable: Flags = (rows != ABSENT) & (self._slots is None)
        usable[usable] = self._memory.is_kept(rows[usable]) & self._memory.readable(
            rows[usable], self._region
        )
        return usable

    def _send_pull(
        self, order: Acquire, owner: Owner, shelf: Shelf, hashes: list[bytes]
    ) -> ClaimedPiece | None:
        page = order.first_page
        is_small_load = len(self._hashes) * self._shelf.page_bytes <= SMALL_LOAD_BYTES
        link = self._links.for_pull(owner.incarnation, owner.address, is_small_load)
        pull = peer_pb2.Pull(shelf_id=shelf.spec.id, band=shelf.band, load_id=self._id, position=page)
        if self.trace_pull:
            self.trace_pull(pull)
        batch = self._batches.pull(link, pull, shelf, hashes, self._target(page))
        return ClaimedPiece(order.band, page, len(batch.hashes), shelf, batch, 0) if batch else None
