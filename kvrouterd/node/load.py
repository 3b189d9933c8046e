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

from kvrouterd.node.assembly import Assembly
from kvrouterd.node.batch import Batch
from kvrouterd.node.context import NodeContext
from kvrouterd.node.fetcher import Fetcher
from kvrouterd.node.locator import Locator
from kvrouterd.node.lookup import explain_miss
from kvrouterd.node.owners import OwnerChoice
from kvrouterd.node.peer_link import MAX_PULL_PAGES
from kvrouterd.serving.daemon import spawn
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.table import State
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import Integers, leading_true, pack, split_hashes

# Pieces start small, so that the client can start early, and double up to the size at which their
# four control messages stop mattering.
_FIRST_PIECE_BYTES = 2 << 20
_PIECE_BYTES = 16 << 20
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
    ) -> None:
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
        self._keep = request.keep if request.HasField("keep") else None
        self._linger, self._hint_json, self._is_claim = request.linger, request.hint_json, request.hold_ms > 0
        self._passes = shelf.bands if request.layerwise else 1
        self._owners = OwnerChoice(fetcher.is_suspect)
        self._bad_copies = list(request.avoid)
        self._id, self._use = next(_load_ids), node.store.order.begin_use()
        # Pages from `end.pages` on are out of reach, for the reason that it gives.
        self._end = engine_pb2.End(status=common_pb2.STATUS_OK, pages=len(self._hashes))
        self._next_band = self._next_page = self._delivered_pages = 0
        self._piece_bytes = _FIRST_PIECE_BYTES
        self._ahead: deque[_Piece] = deque()
        self._lent: deque[_Piece] = deque()
        self._assembly: Assembly | None = None
        self._difference = ""
        self._changed = asyncio.Event()
        self._window_bytes = node.window_bytes
        self._local_rows = self._protect_local_pages()
        node.loads.add(self)
        self._task = spawn(self._run())

    def wake(self) -> None:
        self._changed.set()

    @property
    def promised_bytes(self) -> int:
        return self._missing_bytes if self._keep and not self._assembly else 0

    def will_need(self, shelf: Shelf, page_hash: bytes) -> bool:
        if shelf.spec is not self._shelf.spec or self._next_band >= self._passes:
            return False
        if shelf.band is not None and self._passes == 1:
            return False
        page = self._page_by_hash.get(page_hash, self._end.pages)
        band = self._passes - 1 if shelf.band is None else shelf.band
        return page < self._end.pages and (band, page) >= (self._next_band, self._next_page)

    def release_oldest(self) -> None:
        if not self._lent:
            raise ValueError("a release came with no chunk to release")
        self._fetcher.leave(self._lent.popleft().batch, self)
        self.wake()

    def report_corrupt(self, page: int) -> None:
        for piece in self._lent:
            if 0 <= (index := page - piece.first_page) < piece.pages:
                self._fetcher.report_corrupt(piece.batch, piece.first_index + index)
                if self._assembly:
                    self._assembly.discard(page)
                return

    def close(self, status: int) -> None:
        """Ends every claim. The client must have finished reading, or been told that its claims lapsed."""
        self._task.cancel()
        self._node.loads.discard(self)
        self._node.room.leave(self._changed)
        self._node.release(self._local_rows)
        self._let_go(self._ahead)
        self._let_go(self._lent)
        if self._assembly:
            self._assembly.close()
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

    def _protect_local_pages(self) -> Integers:
        """Claims the kept pages that are here, so that they last until their turn."""
        store = self._node.store
        rows = self._shelf.find(self._hashes)
        positions = np.flatnonzero(rows != ABSENT)
        self._missing_bytes = (len(rows) - len(positions)) * self._shelf.page_bytes
        if not len(positions):
            return rows[:0]
        rows = rows[positions]
        store.order.touch(rows, self._use, positions)
        claimed: Integers = rows[store.table.state[rows] == State.KEPT][
            : 0 if self._is_claim else self._spare_pages()
        ]
        store.claim(claimed)
        return claimed

    def _spare_pages(self) -> int:
        return self._node.spare_pages(self._shelf)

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
            elif self._lent and not self._is_claim:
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
        fetcher, page = self._fetcher, self._next_page
        shelf, piece_bytes = self._next_shelf, min(self._piece_bytes, self._window_bytes // _WINDOW_PIECES)
        pages = min(max(1, piece_bytes // shelf.page_bytes), MAX_PULL_PAGES, self._end.pages - page)
        if self._is_claim and not (pages := min(pages, self._spare_pages())):
            return _Obstacle.NO_ROOM
        hashes = self._hashes[page : page + pages]
        batch: Batch | None
        if hashes[0] in self._shelf.row_by_hash:
            batch = fetcher.claim_local(self._shelf, hashes)
        elif hashes[0] in shelf.row_by_hash:
            batch = fetcher.claim_local(shelf, hashes)
        elif not (batch := fetcher.in_flight(shelf, hashes[0], self._owners.shunned)):
            if not self._owners.located:
                return _Obstacle.OWNERS_UNKNOWN
            if not (owner := self._owners.best(page)):
                return _Obstacle.OWNERS_UNKNOWN if self._owners.partial else _Obstacle.NO_OWNER
            if not self._node.room.is_next(self._changed):
                return _Obstacle.NO_ROOM
            wanted = leading_true(owner.holds[page : page + pages] & (self._shelf.find(hashes) == ABSENT))
            self._prepare_to_keep()
            if not (batch := fetcher.pull(owner, shelf, hashes[:wanted], self._id, page)):
                return _Obstacle.NO_ROOM
            self._missing_bytes = max(0, self._missing_bytes - len(batch.hashes) * shelf.page_bytes)
        self._node.room.leave(self._changed)
        self._take(batch)
        return None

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
        self._piece_bytes = min(2 * self._piece_bytes, _PIECE_BYTES)

    def _hand_over(self, piece: _Piece) -> None:
        batch, asked = piece.batch, piece.pages
        piece.pages = min(asked, max(0, len(batch.rows) - piece.first_index))
        if piece.pages < asked:
            assert batch.link, "a local batch is never short"
            stop = piece.first_page + piece.pages
            if batch.failure:
                self._owners.failed(batch.link.incarnation, batch.failure)
            elif piece.first_index <= len(batch.rows):
                self._owners.lacks(batch.link.incarnation, stop)
            self._rewind(piece.band, stop)
        if piece.pages:
            self._lent.append(piece)
            self._emit(self._chunk(piece))
        else:
            self._fetcher.leave(batch, self)

    def _chunk(self, piece: _Piece) -> engine_pb2.Chunk:
        store, batch, starts = self._node.store, piece.batch, self._shelf.spec.band_starts
        rows = batch.rows[piece.first_index : piece.first_index + piece.pages]
        bands = self._shelf.bands if self._passes == 1 else 1
        # Where the delivered bands lie in the rows, which are whole pages or that band alone.
        column = piece.band if batch.shelf.band is None else 0
        store.order.touch(rows, self._use, np.arange(piece.first_page, piece.first_page + piece.pages))
        if batch.remote and self._prepare_to_keep():
            if batch.shelf.band is None:
                store.keep(rows)
            elif self._assembly:
                self._assembly.add(piece.band, piece.first_page, rows)
        metrics, source = self._node.metrics, "remote" if batch.remote else "local"
        metrics.transfer_bytes[f"{source}_deliver"].inc(
            len(rows) * (starts[piece.band + bands] - starts[piece.band])
        )
        if piece.band == self._passes - 1:
            metrics.load_pages[source].inc(len(rows))
            self._delivered_pages += len(rows)
        return engine_pb2.Chunk(
            first_page=piece.first_page,
            first_band=piece.band,
            bands=bands,
            offsets=pack(store.table.offset[rows] + starts[column]),
            checksums=pack(store.table.checksums[rows, column : column + bands]),
            source=batch.link.incarnation if batch.link else 0,
        )

    def _prepare_to_keep(self) -> bool:
        if self._keep is None:
            # Bands pass through the pool beside the pages that they are assembled into.
            passing_bytes = min(self._window_bytes, self._missing_bytes) if self._passes > 1 else 0
            promised_bytes = sum(load.promised_bytes for load in self._node.loads)
            self._keep = self._missing_bytes + passing_bytes + promised_bytes <= self._node.store.free_bytes
        if self._keep and self._passes > 1 and not self._assembly:
            self._assembly = Assembly(self._node, self._shelf, self._hashes, self._use, self._spare_pages())
        return self._keep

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
        assert link, "only a fetched batch has yet to land"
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
        self._fetcher.suspect(link.incarnation)
        self._owners.failed(link.incarnation, cause)
        self._rewind(piece.band, piece.first_page)

    async def _wait_for_room(self) -> None:
        node, patience_s = self._node, min(_PATIENCE_S, self._timeout_s / 2)
        could_fit = self._next_shelf.page_bytes <= node.store.capacity_bytes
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
