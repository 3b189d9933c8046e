"""A load: pages flow from this pool or from owners, through a bounded window, to one client.

The load makes one pass over its pages, or one for each band if it is layer-wise. Pieces are requested
ahead, in order, handed to the client as they land, and held until it releases them. When a piece comes
up short, what was requested after it is let go, and the load goes on from there with the next owner.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from kvrouterd.node.batch import Batch
from kvrouterd.node.keeping import Keeper
from kvrouterd.node.peer_link import MAX_PULL_PAGES
from kvrouterd.node.pieces import WINDOW_PIECES, PieceSizes
from kvrouterd.node.services import Services
from kvrouterd.node.staging import band_in
from kvrouterd.node.supply import Obstacle, Supply
from kvrouterd.serving.daemon import spawn
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.table import State
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import POOL_SHIFT, Integers, leading_true, pack, split_hashes, unpack_digests

# How long a load waits on a silent owner while another has the pages, and for room in the pool.
_PATIENCE_S = 0.5
# The event loop's timers are this coarse.
_TICK_S = 0.001


@dataclass(eq=False, slots=True)
class _Piece:
    """The pages that this load takes from a batch, which it may share."""

    batch: Batch
    first_index: int
    band: int
    first_page: int
    pages: int

    @property
    def taken(self) -> slice:
        return slice(self.first_index, self.first_index + self.pages)


class Load:
    """It starts at the first `advance`. That is a plain call, since a task would delay every piece."""

    def __init__(
        self,
        services: Services,
        shelf: Shelf,
        request: engine_pb2.Load,
        emit: Callable[[list[engine_pb2.Event]], None],
        slots: Integers | None = None,
        max_piece_bytes: int | None = None,
    ) -> None:
        """`slots` are the rows of an allocation, for a direct delivery. `emit` gets events with no id."""
        self.inherited: list[tuple[Shelf, list[bytes]]] = []
        self.is_claim = request.hold_ms > 0
        self._node = node = services.node
        self._fetcher, self._shelf, self._emit = services.fetcher, shelf, emit
        self._hashes = hashes = split_hashes(request.hashes)
        self._started_s, self._timeout_s = time.monotonic(), request.timeout_ms / 1000
        self._slots, self._region = slots, node.memory_region(request.pool)
        if slots is not None and len(slots) != len(hashes):
            raise ValueError(f"got {len(hashes)} pages but {len(slots)} slots")
        self._linger, self._passes = request.linger, shelf.bands if request.layerwise else 1
        self._use = node.store.policy.begin_use()
        # Pages from `_end_page` on are out of reach, for the reason that `_outcome` gives.
        self._end_page = len(hashes)
        self._outcome: tuple[common_pb2.Status, str] = common_pb2.STATUS_OK, ""
        self._next_band = self._next_page = self._delivered_pages = 0
        self._sizes = PieceSizes(node, len(hashes) * shelf.page_bytes, max_piece_bytes)
        self._ahead: deque[_Piece] = deque()
        self._lent: deque[_Piece] = deque()
        # Lent pieces whose bookkeeping waits until the client has been told, so that it overlaps the copy.
        self._unnoted: deque[_Piece] = deque()
        self.is_over = self._is_woken = False
        self._job: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        # None if no page is here.
        rows = None if shelf.row_by_hash.keys().isdisjoint(hashes) else shelf.find(hashes)
        keep = False if slots is not None else request.keep if request.HasField("keep") else None
        self._keeper = Keeper(node, shelf, hashes, rows, self._use, self._region, keep, self._passes > 1)
        # The load's leading pages up to this one are here and claimed.
        self._protected_end = 0
        self._local_rows = None if rows is None else self._protect_local_pages(rows)
        self._supply = Supply(services, shelf, hashes, request, self._region, slots, self._keeper)
        node.loads.add(self)

    def advance(self) -> None:
        """Does all that can be done now."""
        self._is_woken = False
        if self.is_over:
            return
        events: list[engine_pb2.Event] = []
        if self._job or not self._deliver(events):
            if (remaining_s := self._remaining_s) < _TICK_S:
                detail = self._supply.failure or f"not done in {self._timeout_s:g} s"
                self._end_page, self._outcome = self._delivered_pages, (common_pb2.STATUS_TIMEOUT, detail)
            else:
                if events:
                    self._emit(events)
                    self._note_arrivals()
                if not (self._timer or self.is_over):
                    wait_s = max(_TICK_S, min(remaining_s, self._patience_s / 4))
                    self._timer = self._node.loop.call_later(wait_s, self._on_timer)
                return
        events.append(last := engine_pb2.Event())
        last.end.pages, (last.end.status, last.end.detail) = self._end_page, self._outcome
        self.is_over, self._next_band = True, self._passes
        self._emit(events)
        self._note_arrivals()
        self._stop()

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._node.loop.call_soon(self.advance)

    @property
    def promised_bytes(self) -> int:
        return self._keeper.promised_bytes

    def will_need(self, shelf: Shelf, page_hash: bytes) -> bool:
        if shelf.spec is not self._shelf.spec or self._next_band >= self._passes:
            return False
        if shelf.band is not None and self._passes == 1:
            return False
        page = self._page_by_hash.get(page_hash, self._end_page)
        band = self._passes - 1 if shelf.band is None else shelf.band
        return page < self._end_page and (band, page) >= (self._next_band, self._next_page)

    def digests_of(self, chunk: engine_pb2.Chunk) -> list[list[int]]:
        """What each band of the chunk's pages should hash to."""
        hashes = self._hashes[chunk.first_page : chunk.first_page + len(chunk.offsets) // 8]
        bands = range(chunk.first_band, chunk.first_band + chunk.bands)
        return self._shelf.spec.unmask(hashes, bands, unpack_digests(chunk.checksums).tolist())

    @property
    def band_starts(self) -> tuple[int, ...]:
        return self._shelf.spec.band_starts

    def writes_to(self, slots: Integers) -> bool:
        return self._slots is not None and bool(np.isin(self._slots, slots).any())

    def release_oldest(self) -> None:
        if not self._lent:
            raise ValueError("a release came with no chunk to release")
        self._note_arrivals()  # A prefetch releases from within `emit`.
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
        node = self._node
        node.loads.discard(self)
        if not self.is_over:
            self.is_over = True
            self._stop()
        if self._local_rows is not None:
            node.release(self._local_rows)
        self._let_go(self._lent)
        self._keeper.close()
        for shelf, hashes in self.inherited:
            self._fetcher.retire(shelf, hashes)
        node.metrics.load_pages["none"] += len(self._hashes) - self._delivered_pages
        node.metrics.finished("load", status, time.monotonic() - self._started_s)

    @cached_property
    def _page_by_hash(self) -> dict[bytes, int]:
        return dict(zip(self._hashes, count()))

    @property
    def _remaining_s(self) -> float:
        return self._started_s + self._timeout_s - time.monotonic()

    @property
    def _patience_s(self) -> float:
        return min(_PATIENCE_S, self._timeout_s / 3)

    def _shelf_of(self, band: int) -> Shelf:
        return self._shelf.of_band(band) if self._passes > 1 else self._shelf

    def _protect_local_pages(self, rows: Integers) -> Integers:
        """Claims the kept pages that are here, so that they last until their turn."""
        node, store = self._node, self._node.store
        rows = rows[positions := (rows != ABSENT).nonzero()[0]]
        store.policy.touch(rows, self._use, positions)
        is_kept = store.table.state[rows] == State.KEPT
        claimed: Integers = rows[is_kept]
        claimed = claimed[: 0 if self.is_claim else node.spare_pages(self._shelf)]
        store.claim(claimed)
        self._protected_end = leading_true(positions[is_kept][: len(claimed)] == np.arange(len(claimed)))
        return claimed

    def _on_timer(self) -> None:
        self._timer = None
        self.advance()

    def _stop(self) -> None:
        for pending in (self._job, self._timer):
            if pending:
                pending.cancel()
        self._node.room.leave(self._supply.ticket)
        self._let_go(self._ahead)

    def _deliver(self, events: list[engine_pb2.Event]) -> bool:
        """Returns whether nothing is left to do."""
        supply = self._supply
        while True:
            while (obstacle := self._request_next()) is None:
                pass
            if self._ahead:
                if (piece := self._ahead[0]).batch.landed:
                    self._hand_over(self._ahead.popleft(), events)
                elif supply.gives_up_on(piece.batch, piece.first_page, self._patience_s):
                    self._rewind(piece.band, piece.first_page)
                else:
                    return False
            elif obstacle is Obstacle.NO_OWNER:
                self._end_page, self._outcome = self._next_page, supply.why_no_owner(self._next_page)
            elif obstacle is Obstacle.NONE_LEFT:
                return True
            else:
                self._wait_out(obstacle)
                return False

    def _wait_out(self, obstacle: Obstacle) -> None:
        supply = self._supply
        if obstacle is Obstacle.OWNERS_UNKNOWN:
            self._run(partial(supply.locate, self._next_page, self._remaining_s))
        elif obstacle is Obstacle.ROOM_IS_COMING:
            size_bytes = max(self._sizes.usual_bytes, self._sizes.next_bytes)
            self._run(partial(supply.wait_for_spill, size_bytes, min(_PATIENCE_S, self._timeout_s / 4)))
        # Otherwise the client's release, or a landing, will wake it.
        elif obstacle is not Obstacle.SLOTS_ARE_BUSY and (self.is_claim or not self._lent):
            self._node.room.join(supply.ticket)
            self._run(self._wait_for_room)

    def _run(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def run() -> None:
            await job()
            self._job = None
            self.advance()

        self._job = spawn(run())

    async def _wait_for_room(self) -> None:
        node, patience_s = self._node, min(_PATIENCE_S, self._timeout_s / 2)
        could_fit = self._shelf_of(self._next_band).page_bytes <= node.store.host.capacity_bytes
        if not (could_fit and await node.room.wait(self._supply.ticket, patience_s)):
            node.room.leave(self._supply.ticket)
            self._end_page = self._next_page
            self._outcome = common_pb2.STATUS_FULL, node.no_room_for(self._shelf)

    def _request_next(self) -> Obstacle | None:
        if self._next_page >= self._end_page:
            self._next_band, self._next_page = self._next_band + 1, 0
        if self._next_band >= self._passes or not self._end_page:
            return Obstacle.NONE_LEFT
        if len(self._ahead) + (0 if self.is_claim else len(self._lent)) >= WINDOW_PIECES:
            return Obstacle.WINDOW_FULL
        if self._slots is not None and self._fetcher.may_write(self._slots):
            return Obstacle.SLOTS_ARE_BUSY
        page, shelf = self._next_page, self._shelf_of(self._next_band)
        pages = min(self._sizes.next_bytes // shelf.page_bytes or 1, MAX_PULL_PAGES, self._end_page - page)
        if self.is_claim and not (pages := min(pages, self._node.spare_pages(self._shelf))):
            return Obstacle.NO_ROOM
        local_pages = pages
        if page + pages <= self._protected_end and page + pages < self._end_page:
            left_pages, protected_pages = self._end_page - page, self._protected_end - page
            local_pages = max(pages, self._sizes.local_pages(shelf, left_pages, protected_pages))
        if not isinstance(batch := self._supply.find(shelf, page, pages, local_pages), Batch):
            return batch
        self._node.room.leave(self._supply.ticket)
        self._take(batch)
        return None

    def _take(self, batch: Batch) -> None:
        page = self._next_page
        index = batch.hashes.index(self._hashes[page])
        theirs = batch.hashes[index : index + self._end_page - page]
        ours = self._hashes[page : page + len(theirs)]
        pages = (
            len(ours) if ours == theirs else leading_true(np.array(ours, object) == np.array(theirs, object))
        )
        batch.holders.append(self)
        batch.linger |= self._linger
        self._ahead.append(_Piece(batch, index, self._next_band, page, pages))
        self._next_page += pages
        self._sizes.grow()

    def _hand_over(self, piece: _Piece, events: list[engine_pb2.Event]) -> None:
        batch, asked, store = piece.batch, piece.pages, self._node.store
        piece.pages = arrived = min(asked, max(0, len(batch.rows) - piece.first_index))
        if len(store.regions) > 1 and not batch.in_place:
            # A page that another writer sealed first may be in a pool that this client cannot read.
            pools = store.table.offset[batch.rows[piece.first_index :][:arrived]] >> POOL_SHIFT
            piece.pages = leading_true((pools == 0) | (pools == self._region.number))
        if arrived < asked:
            self._supply.came_short(batch, piece.first_page + arrived, piece.first_index <= len(batch.rows))
        if piece.pages < asked:
            self._rewind(piece.band, piece.first_page + piece.pages)
        if piece.pages:
            self._lent.append(piece)
            self._unnoted.append(piece)
            events.append(self._chunk(piece))
        else:
            self._fetcher.leave(batch, self)

    def _chunk(self, piece: _Piece) -> engine_pb2.Event:
        node, batch, first_page = self._node, piece.batch, piece.first_page
        rows, shelf = batch.rows[piece.taken], self._shelf_of(piece.band)
        if piece.band == self._passes - 1:
            self._delivered_pages += len(rows)
        offsets, columns = band_in(node, shelf, rows)
        chunk = (event := engine_pb2.Event()).chunk
        chunk.first_page, chunk.first_band, chunk.bands = first_page, piece.band, shelf.bands
        chunk.offsets, chunk.checksums = pack(offsets), pack(node.store.table.checksums[rows, columns])
        chunk.source, chunk.in_place = batch.link.incarnation if batch.link else 0, batch.in_place
        return event

    def _note_arrivals(self) -> None:
        node = self._node
        while self._unnoted:
            batch, first_page = (piece := self._unnoted.popleft()).batch, piece.first_page
            if batch.origin is None and not batch.in_place:
                positions = np.arange(first_page, first_page + piece.pages)
                node.store.policy.touch(batch.rows[piece.taken], self._use, positions)
            self._keeper.arrived(batch, piece.taken, piece.band, first_page)
            source, page_bytes = "remote" if batch.remote else "local", self._shelf_of(piece.band).page_bytes
            self._sizes.arrived_bytes += piece.pages * page_bytes
            node.metrics.transfer_bytes[f"{source}_deliver"] += piece.pages * page_bytes
            if piece.band == self._passes - 1:
                node.metrics.load_pages[source] += piece.pages

    def _rewind(self, band: int, page: int) -> None:
        self._next_band, self._next_page = band, page
        self._let_go(self._ahead)

    def _let_go(self, pieces: deque[_Piece]) -> None:
        while pieces:
            self._fetcher.leave(pieces.popleft().batch, self)
