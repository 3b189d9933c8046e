"""A load: pages flow from this pool or from owners, through a bounded window, to one client.

The load makes one pass over its pages, or one for each band if it is layer-wise. Pieces are requested
ahead, in order, handed to the client as they land, and held until it releases them. When a piece comes
up short, what was requested after it is let go, and the load goes on from there with the next owner.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import count

import numpy as np

from kvrouterd.node.batch import Batch
from kvrouterd.node.context import NodeContext
from kvrouterd.node.fetcher import Fetcher
from kvrouterd.node.keeping import Keeper
from kvrouterd.node.locator import Locator
from kvrouterd.node.lookup import explain_miss
from kvrouterd.node.owners import OwnerChoice
from kvrouterd.node.peer_link import MAX_PULL_PAGES
from kvrouterd.node.staging import band_in
from kvrouterd.serving.daemon import spawn
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.table import State
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import POOL_SHIFT, Digests, Integers, leading_true, pack, split_hashes

# Pieces start small, so that the client can start early, and double up to the size at which their
# bookkeeping stops mattering.
_FIRST_PIECE_BYTES = 2 << 20
PIECE_BYTES = 32 << 20
_WINDOW_PIECES = 3
# How long a load waits on a silent owner while another has the pages, and for room in the pool.
_PATIENCE_S = 0.5

_load_ids = count(1)


class _Obstacle(Enum):
    NONE_LEFT = auto()
    WINDOW_FULL = auto()
    OWNERS_UNKNOWN = auto()
    NO_OWNER = auto()
    NO_ROOM = auto()
    ROOM_IS_COMING = auto()
    SLOTS_ARE_BUSY = auto()


@dataclass(eq=False)
class _Piece:
    """The pages that this load takes from a batch, which it may share."""

    batch: Batch
    first_index: int
    band: int
    first_page: int
    pages: int


class Load:
    def __init__(
        self,
        node: NodeContext,
        fetcher: Fetcher,
        locator: Locator,
        shelf: Shelf,
        request: engine_pb2.Load,
        emit: Callable[[engine_pb2.Chunk | engine_pb2.End], None],
        slots: Integers | None = None,
        max_piece_bytes: int = PIECE_BYTES,
    ) -> None:
        """`slots` are the rows of an allocation, for a direct delivery."""
        self.inherited: list[tuple[Shelf, list[bytes]]] = []
        self._node, self._fetcher, self._locator, self._shelf, self._emit = (
            node,
            fetcher,
            locator,
            shelf,
            emit,
        )
        self._hashes = split_hashes(request.hashes)
        self._started_s, self._timeout_s = time.monotonic(), request.timeout_ms / 1000
        self._slots, self._region = slots, node.memory_region(request.pool)
        if slots is not None and len(slots) != len(self._hashes):
            raise ValueError(f"got {len(self._hashes)} pages but {len(slots)} slots")
        self._linger, self._hint_json, self._is_claim = request.linger, request.hint_json, request.hold_ms > 0
        self._passes = shelf.bands if request.layerwise else 1
        self._owners = OwnerChoice(fetcher.is_suspect)
        self._bad_copies = list(request.avoid)
        self._id, self._use = next(_load_ids), node.store.policy.begin_use()
        # Pages from `end.pages` on are out of reach, for the reason that it gives.
        self._end = engine_pb2.End(status=common_pb2.STATUS_OK, pages=len(self._hashes))
        self._next_band = self._next_page = self._delivered_pages = 0
        self._piece_bytes = _FIRST_PIECE_BYTES
        self._ahead: deque[_Piece] = deque()
        self._lent: deque[_Piece] = deque()
        self._has_waited_for_spill = False
        self._difference = ""
        self._changed = asyncio.Event()
        self._max_piece_bytes = min(max_piece_bytes, node.window_bytes // _WINDOW_PIECES)
        rows = shelf.find(self._hashes)
        keep = False if slots is not None else request.keep if request.HasField("keep") else None
        self._keeper = Keeper(
            node, shelf, self._hashes, rows, self._use, self._region, keep, self._passes > 1
        )
        self._local_rows = self._protect_local_pages(rows)
        if self._hashes and not (self._hint_json or self._bad_copies):
            guessed = locator.recent.guess(shelf.spec, self._hashes)
            if guessed := [owner for owner in guessed if not fetcher.is_suspect(owner)]:
                self._owners.found(guessed, partial=True)
        node.loads.add(self)
        self._task = spawn(self._run())

    @property
    def is_claim(self) -> bool:
        return self._is_claim

    def wake(self) -> None:
        self._changed.set()

    @property
    def promised_bytes(self) -> int:
        return self._keeper.promised_bytes

    def will_need(self, shelf: Shelf, page_hash: bytes) -> bool:
        if shelf.spec is not self._shelf.spec or self._next_band >= self._passes:
            return False
        if shelf.band is not None and self._passes == 1:
            return False
        page = self._page_by_hash.get(page_hash, self._end.pages)
        band = self._passes - 1 if shelf.band is None else shelf.band
        return page < self._end.pages and (band, page) >= (self._next_band, self._next_page)

    def checksum_masks(self, first_page: int, pages: int) -> Digests:
        return self._shelf.spec.checksum_masks(self._hashes[first_page : first_page + pages])

    @property
    def band_starts(self) -> tuple[int, ...]:
        return self._shelf.spec.band_starts

    def writes_to(self, slots: Integers) -> bool:
        return self._slots is not None and bool(np.isin(self._slots, slots).any())

    def release_oldest(self) -> None:
        if not self._lent:
            raise ValueError("a release came with no chunk to release")
        self._fetcher.leave(self._lent.popleft().batch, self)
        self.wake()

    def report_corrupt(self, page: int) -> None:
        for piece in self._lent:
            if 0 <= (index := page - piece.first_page) < piece.pages:
                self._fetcher.report_corrupt(piece.batch, piece.first_index + index)
                self._keeper.discard(page)
                return

    def close(self, status: int) -> None:
        """Ends every claim. The client must have finished reading, or been told that its claims lapsed."""
        self._task.cancel()
        self._node.loads.discard(self)
        self._node.room.leave(self._changed)
        self._node.release(self._local_rows)
        self._let_go(self._ahead)
        self._let_go(self._lent)
        self._keeper.close()
        for shelf, hashes in self.inherited:
            self._fetcher.retire(shelf, hashes)
        self._node.metrics.load_pages["none"].inc(len(self._hashes) - self._delivered_pages)
        self._node.metrics.finished("load", status, time.monotonic() - self._started_s)

    @cached_property
    def _page_by_hash(self) -> dict[bytes, int]:
        return dict(zip(self._hashes, count()))

    @property
    def _next_shelf(self) -> Shelf:
        return self._shelf.of_band(self._next_band if self._passes > 1 else None)

    @property
    def _remaining_s(self) -> float:
        return self._started_s + self._timeout_s - time.monotonic()

    def _protect_local_pages(self, rows: Integers) -> Integers:
        """Claims the kept pages that are here, so that they last until their turn."""
        node, store = self._node, self._node.store
        if not len(positions := (rows != ABSENT).nonzero()[0]):
            return rows[:0]
        rows = rows[positions]
        store.policy.touch(rows, self._use, positions)
        claimed: Integers = rows[store.table.state[rows] == State.KEPT]
        claimed = claimed[: 0 if self._is_claim else node.spare_pages(self._shelf)]
        store.claim(claimed)
        return claimed

    async def _run(self) -> None:
        try:
            async with asyncio.timeout(self._remaining_s):
                await self._deliver()
        except TimeoutError:
            detail = self._owners.failure or f"not done in {self._timeout_s:g} s"
            self._end = engine_pb2.End(
                status=common_pb2.STATUS_TIMEOUT, pages=self._delivered_pages, detail=detail
            )
        self._next_band = self._passes
        self._node.room.leave(self._changed)
        self._let_go(self._ahead)
        self._emit(self._end)

    async def _deliver(self) -> None:
        while True:
            self._changed.clear()
            while (obstacle := self._request_next()) is None:
                pass
            if self._ahead:
                if self._ahead[0].batch.landed:
                    self._hand_over(self._ahead.popleft())
                else:
                    await self._wait_for_owner(self._ahead[0])
            elif obstacle is _Obstacle.NONE_LEFT:
                return
            elif obstacle is _Obstacle.OWNERS_UNKNOWN:
                await self._locate()
            elif obstacle is _Obstacle.NO_OWNER:
                status = common_pb2.STATUS_UNAVAILABLE if self._owners.failure else common_pb2.STATUS_MISS
                self._stop_short(
                    status,
                    self._owners.failure or self._difference or f"no node holds page {self._next_page}",
                )
            elif obstacle is _Obstacle.ROOM_IS_COMING:
                await self._node.make_room(
                    self._region, self._max_piece_bytes, min(_PATIENCE_S, self._timeout_s / 4)
                )
                self._has_waited_for_spill = True
            elif obstacle is _Obstacle.SLOTS_ARE_BUSY or (self._lent and not self._is_claim):
                await self._changed.wait()
            else:
                await self._wait_for_room()

    def _request_next(self) -> _Obstacle | None:
        if self._next_page >= self._end.pages:
            self._next_band, self._next_page = self._next_band + 1, 0
        if self._next_band >= self._passes or not self._end.pages:
            return _Obstacle.NONE_LEFT
        if len(self._ahead) + (0 if self._is_claim else len(self._lent)) >= _WINDOW_PIECES:
            return _Obstacle.WINDOW_FULL
        if self._slots is not None and self._fetcher.may_write(self._slots):
            return _Obstacle.SLOTS_ARE_BUSY
        page, piece_bytes = self._next_page, min(self._piece_bytes, self._max_piece_bytes)
        pages = min(
            max(1, piece_bytes // self._next_shelf.page_bytes), MAX_PULL_PAGES, self._end.pages - page
        )
        if self._is_claim and not (pages := min(pages, self._node.spare_pages(self._shelf))):
            return _Obstacle.NO_ROOM
        if isinstance(batch := self._find(page, self._hashes[page : page + pages]), _Obstacle):
            return batch
        self._node.room.leave(self._changed)
        self._take(batch)
        return None

    def _find(self, page: int, hashes: list[bytes]) -> Batch | _Obstacle:
        """Pages that the client can read as they are, or else pages that start to land for it."""
        node, fetcher, shelf, owner = self._node, self._fetcher, self._next_shelf, None
        here = next((each for each in (self._shelf, shelf) if hashes[0] in each.row_by_hash), None)
        if self._slots is None:
            if here and node.store.region_of(here.row_by_hash[hashes[0]]) in (node.store.host, self._region):
                return fetcher.claim_local(here, hashes)
            if not here and (
                shared := fetcher.in_flight(shelf, hashes[0], self._owners.shunned, self._region.number)
            ):
                return shared
        if not here and not (owner := self._owners.best(page) if self._owners.located else None):
            is_final = self._owners.located and not self._owners.partial
            return _Obstacle.NO_OWNER if is_final else _Obstacle.OWNERS_UNKNOWN
        if self._slots is None:
            if not node.room.is_next(self._changed):
                return _Obstacle.NO_ROOM
            if not self._has_waited_for_spill and node.would_lose_pages(
                self._region, len(hashes) * shelf.page_bytes
            ):
                return _Obstacle.ROOM_IS_COMING
        target = self._region if self._slots is None else self._slots[page:]
        self._keeper.prepare()
        if owner:
            wanted = leading_true(
                owner.holds[page : page + len(hashes)] & (self._shelf.find(hashes) == ABSENT)
            )
            is_small = len(self._hashes) * self._shelf.page_bytes <= _FIRST_PIECE_BYTES
            batch = fetcher.pull(owner, shelf, hashes[:wanted], target, self._id, page, is_small)
        else:
            batch = fetcher.stage(here or shelf, shelf, hashes, target)
        if not batch:
            return _Obstacle.NO_ROOM
        self._keeper.took(batch)
        return batch

    def _take(self, batch: Batch) -> None:
        page = self._next_page
        index = batch.hashes.index(self._hashes[page])
        theirs = batch.hashes[index : index + self._end.pages - page]
        ours = self._hashes[page : page + len(theirs)]
        pages = (
            len(ours) if ours == theirs else leading_true(np.array(ours, object) == np.array(theirs, object))
        )
        batch.holders.append(self)
        batch.linger |= self._linger
        self._ahead.append(_Piece(batch, index, self._next_band, page, pages))
        self._next_page += pages
        self._piece_bytes = min(2 * self._piece_bytes, self._max_piece_bytes)
        self._has_waited_for_spill = False

    def _hand_over(self, piece: _Piece) -> None:
        batch, asked, store = piece.batch, piece.pages, self._node.store
        piece.pages = arrived = min(asked, max(0, len(batch.rows) - piece.first_index))
        if len(store.regions) > 1 and not batch.in_place:
            # A page that another writer sealed first may be in a pool that this client cannot read.
            pools = store.table.offset[batch.rows[piece.first_index :][:arrived]] >> POOL_SHIFT
            piece.pages = leading_true((pools == 0) | (pools == self._region.number))
        if arrived < asked and batch.link:
            if batch.failure:
                self._owners.failed(batch.link.incarnation, batch.failure)
            elif piece.first_index <= len(batch.rows) and not batch.may_have_more:
                self._owners.lacks(batch.link.incarnation, piece.first_page + arrived)
        if piece.pages < asked:
            self._rewind(piece.band, piece.first_page + piece.pages)
        if piece.pages:
            self._lent.append(piece)
            self._emit(self._chunk(piece))
        else:
            self._fetcher.leave(batch, self)

    def _chunk(self, piece: _Piece) -> engine_pb2.Chunk:
        node, batch, taken = (
            self._node,
            piece.batch,
            slice(piece.first_index, piece.first_index + piece.pages),
        )
        rows, shelf = batch.rows[taken], self._shelf.of_band(piece.band if self._passes > 1 else None)
        if batch.origin is None and not batch.in_place:
            node.store.policy.touch(
                rows, self._use, np.arange(piece.first_page, piece.first_page + piece.pages)
            )
        self._keeper.arrived(batch, taken, piece.band, piece.first_page)
        source = "remote" if batch.remote else "local"
        node.metrics.transfer_bytes[f"{source}_deliver"].inc(len(rows) * shelf.page_bytes)
        if piece.band == self._passes - 1:
            node.metrics.load_pages[source].inc(len(rows))
            self._delivered_pages += len(rows)
        offsets, columns = band_in(node, shelf, rows)
        return engine_pb2.Chunk(
            first_page=piece.first_page,
            first_band=piece.band,
            bands=shelf.bands,
            offsets=pack(offsets),
            checksums=pack(node.store.table.checksums[rows, columns]),
            source=batch.link.incarnation if batch.link else 0,
            in_place=batch.in_place,
        )

    async def _locate(self) -> None:
        spec = self._shelf.spec
        hint_json, self._hint_json = self._hint_json, ""
        located = await self._locator.locate(spec, self._hashes, self._remaining_s, hint_json)
        self._owners.failure = located.failure or self._owners.failure
        self._owners.found(
            [owner for owner in located.owners if owner.shard == spec.shard], located.hinted is not None
        )
        for copy in self._bad_copies:
            self._owners.lacks(copy.source, copy.page)
        if not self._owners.best(self._next_page) and not self._next_page:
            self._difference = explain_miss(self._node, spec, self._hashes, located)

    async def _wait_for_owner(self, piece: _Piece) -> None:
        link, patience_s = piece.batch.link, min(_PATIENCE_S, self._timeout_s / 3)
        if not link:
            await self._changed.wait()
            return
        if link.failure:
            # UCX may hold the buffers for a while yet. The batch keeps them; the load need not wait.
            cause = link.failure
        elif link.watchdog.quiet_s >= patience_s and self._owners.has_alternative(
            piece.first_page, link.incarnation
        ):
            cause = f"peer {link.address}: no progress for {patience_s:.2g} s"
        else:
            timer = asyncio.get_running_loop().call_later(patience_s / 4, self.wake)
            await self._changed.wait()
            timer.cancel()
            return
        if piece.batch.in_place:  # The next owner cannot write the slots while this one might.
            link.fail("it stalled during a direct delivery")
        self._fetcher.suspect(link.incarnation)
        self._owners.failed(link.incarnation, cause)
        self._rewind(piece.band, piece.first_page)

    async def _wait_for_room(self) -> None:
        node, patience_s = self._node, min(_PATIENCE_S, self._timeout_s / 2)
        could_fit = self._next_shelf.page_bytes <= node.store.host.capacity_bytes
        if not (could_fit and await node.room.wait(self._changed, patience_s)):
            node.room.leave(self._changed)
            self._stop_short(common_pb2.STATUS_FULL, node.no_room_for(self._shelf))

    def _stop_short(self, status: common_pb2.Status, detail: str) -> None:
        self._end = engine_pb2.End(status=status, pages=self._next_page, detail=detail)

    def _rewind(self, band: int, page: int) -> None:
        self._next_band, self._next_page = band, page
        self._let_go(self._ahead)

    def _let_go(self, pieces: deque[_Piece]) -> None:
        while pieces:
            self._fetcher.leave(pieces.popleft().batch, self)
