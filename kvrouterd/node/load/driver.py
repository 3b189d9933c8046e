"""Does the I/O that a load's state machine asks for, and tells it what happened."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from kvrouterd.node.load import messages as m
from kvrouterd.node.load.batches import Batches
from kvrouterd.node.load.finder import OwnerFinder
from kvrouterd.node.load.machine import LoadMachine, Terms
from kvrouterd.node.load.piece_sizes import PieceSizes
from kvrouterd.node.load.pieces import ClaimedPiece
from kvrouterd.node.load.sources import Sources
from kvrouterd.node.load.tracing import TracedMachine
from kvrouterd.node.memory import Shelf
from kvrouterd.node.memory.load_cache import LoadCache
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.space_queue import SpaceRequest
from kvrouterd.node.memory.transient import TransientPages
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.peers.links import Links
from kvrouterd.node.peers.protocol import MAX_PULL_PAGES
from kvrouterd.node.peers.pulls import PullPlanner
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol import tracing
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.results import status_from_wire
from kvrouterd_client._protocol.wire import Integers, split_hashes


class Receiver(NamedTuple):
    """Whoever takes a load's pieces: a client, or a prefetch."""

    # Gets the load's chunks and its end, as events with no id.
    emit: Callable[[list[engine_pb2.Event]], None]
    max_piece_bytes: int | None = None
    # If true, it calls `Load.sent` for each chunk, or `Load.report_corrupt`.
    confirms: bool = False
    # False for a prefetch, which is no use of its pages.
    is_engine: bool = True


class Loads:
    """A node's open loads, and the parts that they share."""

    machine_type = LoadMachine

    def __init__(
        self, memory: Memory, links: Links, planner: PullPlanner, finder: OwnerFinder, metrics: NodeMetrics
    ) -> None:
        self.memory = memory
        self.links = links
        self.finder = finder
        self.metrics = metrics
        self.transient = TransientPages(memory, self._is_needed)
        self.batches = Batches(memory, self.transient, planner, metrics, self._wake_all)
        # Those that will acquire more pieces.
        self.acquiring: dict[Load, None] = {}

    def _is_needed(self, shelf: Shelf, page_hash: bytes) -> bool:
        return any(load.will_need(shelf, page_hash) for load in self.acquiring)

    def _wake_all(self) -> None:
        for load in self.acquiring:
            load.wake()


class Load:
    """One load in a node. It runs in plain calls from `start` on, since a task would delay every piece."""

    def __init__(
        self,
        loads: Loads,
        shelf: Shelf,
        request: engine_pb2.Load,
        receiver: Receiver,
        slots: Integers | None = None,
    ) -> None:
        """`slots` are the rows of an allocation, for a direct delivery."""
        memory = loads.memory
        self.shelf = shelf
        self.hashes = hashes = split_hashes(request.hashes)
        self.is_claim = request.hold_ms > 0
        if slots is not None and len(slots) != len(hashes):
            raise ValueError(f"got {len(hashes)} pages but {len(slots)} slots")
        self._loads = loads
        self._request = request
        self._receiver = receiver
        self._slots = slots
        self._loop = asyncio.get_running_loop()
        # The event loop's clock drives the machine, but is too coarse for the metrics.
        self._started_s = self._loop.time()
        self._measured_from_s = time.monotonic()
        region = memory.region(request.pool)
        passes = shelf.bands if request.layerwise else 1
        terms = Terms(len(hashes), passes, request.timeout_ms / 1000, self.is_claim, receiver.confirms)
        self._machine = loads.machine_type(terms, self._started_s)
        keep = request.keep if request.HasField("keep") else None
        if slots is not None or memory.is_drained:
            keep = False
        self._cache = LoadCache(
            memory,
            loads.transient,
            shelf,
            hashes,
            region,
            keep=keep,
            in_bands=passes > 1,
            protects=not self.is_claim,
        )
        self._sources = Sources(memory, loads.batches, loads.links, self._cache, shelf, hashes, region, slots)
        self._span = tracing.span_under(request.traceparent, "node.load")
        if self._span.is_recording:
            self._machine = TracedMachine(terms, self._started_s, self._span, memory)
            self._sources.trace_pull = self._machine.trace_pull
        self._sizes = PieceSizes(memory, len(hashes) * shelf.page_bytes, receiver.max_piece_bytes)
        self._space = SpaceRequest(region, self.wake)
        self._hint_json = request.hint_json
        self._inbox: deque[m.Event] = deque()
        self._outbox: list[engine_pb2.Event] = []
        self._in_flight: list[ClaimedPiece] = []
        # Delivered pieces that are not yet in the cache's accounts, and not yet in the metrics.
        self._unnoted: list[ClaimedPiece] = []
        self._uncounted: deque[ClaimedPiece] = deque()
        # Those that the receiver has been handed, in every band.
        self.delivered_pages = 0
        self.first_corrupt_page = len(hashes)
        self._is_running = self._is_woken = False
        self._locating: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = math.inf

    def start(self) -> None:
        self._loads.acquiring[self] = None
        may_guess = self.hashes and not (self._hint_json or self._request.avoid)
        self._handle((may_guess and self._loads.finder.guess(self.shelf.spec, self.hashes)) or m.Tick())

    def sent(self) -> None:
        self._count(self._uncounted.popleft())
        self._handle(m.Sent())

    def release_oldest(self) -> None:
        self._handle(m.Released())

    def report_corrupt(self, page: int) -> None:
        self.first_corrupt_page = min(page, self.first_corrupt_page)
        for piece in self._machine.lent:
            for batch, taken, pages in cast(ClaimedPiece, piece).parts():
                for index in np.flatnonzero(pages == page).tolist():
                    self._loads.batches.report_corrupt(batch, taken.start + index)
                    self._cache.discard(page)
                    if self._receiver.confirms:
                        self._handle(m.FoundCorrupt(page))
                    return

    def close(self, status: int, has_lapsed: bool = False) -> None:
        """Ends every claim. The client must have finished reading, or been told that its claims lapsed."""
        self._handle(m.Closed(has_lapsed))
        self._set_timer(math.inf)
        self._cache.close()
        metrics = self._loads.metrics
        metrics.load_pages["none"] += len(self.hashes) - self.delivered_pages
        metrics.finished("load", status, time.monotonic() - self._measured_from_s)
        if self._span.is_recording:
            outcome = status_from_wire(status).value
            self._span.end(outcome, asked_pages=len(self.hashes), pages=self.delivered_pages)

    def wake(self) -> None:
        """Has the load look for space again, on the next turn of the event loop."""
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_soon(self._on_woken)

    def will_need(self, shelf: Shelf, page_hash: bytes) -> bool:
        passes = self._machine.terms.passes
        if shelf.spec is not self.shelf.spec or (shelf.band is not None and passes == 1):
            return False
        page = self._page_by_hash.get(page_hash, len(self.hashes))
        return self._machine.will_acquire(passes - 1 if shelf.band is None else shelf.band, page)

    def writes_to(self, slots: Integers) -> bool:
        return self._slots is not None and bool(np.isin(self._slots, slots).any())

    @cached_property
    def _page_by_hash(self) -> dict[bytes, int]:
        return dict(zip(self.hashes, count()))

    def _handle(self, event: m.Event) -> None:
        """An event that arises within a step, such as a prefetch's release, waits for that step to end."""
        self._inbox.append(event)
        if self._is_running:
            return
        self._is_running = True
        try:
            while self._inbox:
                for instruction in self._machine.step(self._inbox.popleft(), self._loop.time()):
                    self._obey(instruction)
                if self._outbox and not self._inbox:
                    self._flush()
        finally:
            self._is_running = False
        if self._machine.wake_at_s < self._timer_at_s:
            self._set_timer(self._machine.wake_at_s)

    def _obey(self, instruction: m.Instruction) -> None:
        match instruction:
            case m.Acquire():
                self._acquire(instruction)
            case m.Deliver():
                piece = cast(ClaimedPiece, instruction.piece)
                self._outbox.append(event := engine_pb2.Event())
                piece.describe(self._loads.memory, event.chunk)
                self._unnoted.append(piece)
            case m.Drop():
                piece = cast(ClaimedPiece, instruction.piece)
                if piece in self._in_flight:
                    self._in_flight.remove(piece)
                for batch in filter(None, (piece.batch, piece.local)):
                    self._loads.batches.leave(batch, piece)
            case m.Stop():
                self._stop()
            case m.End():
                self._outbox.append(event := engine_pb2.Event())
                event.end.status = instruction.status
                event.end.pages = instruction.pages
                event.end.detail = instruction.detail
            case m.Locate():
                self._loads.memory.space_queue.leave(self._space)
                self._locating = spawn(self._locate())
            case m.WaitForSpace(is_blocked):
                self._space.size_bytes = 0 if is_blocked else max(self._sizes.usual_bytes, self._next_bytes())
                memory = self._loads.memory
                # A claim at its limit could not use free space, so it does not hold up the loads that can.
                is_at_limit = self.is_claim and not memory.spare_pages(self.shelf)
                memory.space_queue.join(self._space, is_blocked and not is_at_limit)
                if not is_blocked:
                    self.wake()  # The lower tier may be unable to help.
            case m.GiveUp(ClaimedPiece(batch=batch)) if batch.link:
                self._sources.shunned.add(batch.link.incarnation)
                self._loads.links.suspect(batch.link.incarnation)
                if batch.in_place:  # The next owner cannot write the slots while this one might.
                    batch.link.fail("it stalled during a direct delivery")

    def _acquire(self, order: m.Acquire) -> None:
        memory = self._loads.memory
        shelf = self.shelf.of_band(order.band) if self._machine.terms.passes > 1 else self.shelf
        left_pages = order.end_page - order.first_page
        pages = min(self._next_bytes() // shelf.page_bytes or 1, MAX_PULL_PAGES, left_pages)
        if self.is_claim:
            pages = min(pages, memory.spare_pages(self.shelf))
        local_pages = pages
        protected_pages = self._cache.protected_pages - order.first_page
        if pages <= protected_pages and pages < left_pages:
            local_pages = max(pages, self._sizes.local_pages(shelf, left_pages, protected_pages))
        if order.may_evict:
            self._space.size_bytes = 0  # It no longer waits for a lower tier.
        has_turn = memory.space_queue.is_turn_of(self._space)
        found = (
            self._sources.find(order, shelf, pages, local_pages, has_turn) if pages else m.Obstacle.POOL_FULL
        )
        if isinstance(found, ClaimedPiece):
            self._take(found)
        elif found is m.Obstacle.POOL_FULL:
            could_fit = shelf.page_bytes <= memory.host.capacity_bytes
            self._inbox.appendleft(m.Refused(found, memory.explain_full(self.shelf), has_turn, could_fit))
        else:
            self._inbox.appendleft(m.Refused(found))

    def _next_bytes(self) -> int:
        return self._sizes.next_bytes(self._loop.time() - self._started_s, len(self._loads.acquiring) <= 1)

    def _take(self, piece: ClaimedPiece) -> None:
        self._loads.memory.space_queue.leave(self._space)
        self._sizes.grow()
        for batch in filter(None, (piece.batch, piece.local)):
            batch.users[piece] = partial(self._on_landed, piece)
            batch.linger |= self._request.linger
        if piece.batch.has_landed:
            self._report(piece, piece.landing(self._loads.memory, self._space.region), self._inbox.appendleft)
        else:
            self._in_flight.append(piece)
        self._inbox.appendleft(m.Acquired(piece))

    def _on_landed(self, piece: ClaimedPiece) -> None:
        if piece not in self._in_flight:
            return
        self._in_flight.remove(piece)
        landed = piece.landing(self._loads.memory, self._space.region)
        if landed.shortfall is m.Shortfall.FAILED:
            self._sources.shunned.add(landed.owner)
            # A link's failure may have been found by another load, in the middle of its own step.
            self._loop.call_soon(self._handle, landed)
        else:
            if piece.batch.link:
                self._loads.links.trust(piece.batch.link)
            self._report(piece, landed, self._handle)

    def _report(self, piece: ClaimedPiece, landed: m.Landed, tell: Callable[[m.Landed], None]) -> None:
        """A last band waits until its pages are assembled, so that they are kept when the load returns."""
        assembly = self._cache.assembly
        if not assembly or piece.batch.shelf.band != self._machine.terms.passes - 1:
            tell(landed)
            return
        batch, taken, pages = list(piece.parts())[-1]
        pages = pages[pages < piece.first_page + landed.pages]
        assembly.add(piece.band, pages, batch.rows[taken][: len(pages)], batch.linger)
        assembly.when_copied(partial(self._handle, landed))

    def _flush(self) -> None:
        """The receiver is told first, so that the bookkeeping overlaps its copy."""
        events = self._outbox
        self._outbox = []
        pieces = self._unnoted
        self._unnoted = []
        self._uncounted += pieces
        self._receiver.emit(events)
        for piece in pieces:
            self._note(piece)
            if not self._receiver.confirms:
                self._count(self._uncounted.popleft())

    def _note(self, piece: ClaimedPiece) -> None:
        self._sizes.arrived_bytes += piece.pages * piece.shelf.page_bytes
        for batch, taken, pages in piece.parts():
            rows = batch.rows[taken]
            if batch.origin is None and not batch.in_place:
                self._cache.touch(rows, pages)
            # A page that came from a peer is its owner's to write.
            if self._loads.memory.on_reuse and self._receiver.is_engine and not batch.is_remote:
                self._loads.memory.on_reuse(self.shelf, batch.hashes[taken])
            if batch.is_remote:
                # A whole page is kept where it landed, and not where this load had it copied to.
                if batch.origin is not None and batch.shelf.band is None:
                    rows = batch.origin[taken]
                self._cache.fetched(batch.shelf, rows, pages, batch.linger)
            elif batch.origin is not None and batch.shelf.band is None:
                self._cache.staged(batch.origin[taken], rows)

    def _count(self, piece: ClaimedPiece) -> None:
        metrics = self._loads.metrics
        local_pages = 0 if piece.is_local is None else int(np.count_nonzero(piece.is_local[: piece.pages]))
        remote_pages = piece.pages - local_pages if piece.batch.is_remote else 0
        for source, pages in (("remote", remote_pages), ("local", piece.pages - remote_pages)):
            metrics.transfer_bytes[f"{source}_deliver"] += pages * piece.shelf.page_bytes
            if piece.band == self._machine.terms.passes - 1:
                metrics.load_pages[source] += pages
                self.delivered_pages += pages

    async def _locate(self) -> None:
        hint_json = self._hint_json
        self._hint_json = ""
        left_s = self._started_s + self._machine.terms.timeout_s - self._loop.time()
        found = await self._loads.finder.locate(
            self.shelf.spec, self.hashes, left_s, hint_json, list(self._request.avoid)
        )
        self._locating = None
        self._handle(found)

    def _on_woken(self) -> None:
        self._is_woken = False
        self._handle(
            m.SpaceChanged(self._loads.memory.is_spilling(self._space.region, self._space.size_bytes))
        )

    def _set_timer(self, at_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at_s = at_s
        self._timer = self._loop.call_at(at_s, self._on_timer) if at_s < math.inf else None

    def _on_timer(self) -> None:
        self._set_timer(math.inf)
        for piece in self._in_flight:
            if link := piece.batch.link:
                self._inbox.append(
                    m.OwnerSilent(piece, link.incarnation, link.address, link.quiet_s, link.failure)
                )
        self._handle(m.Tick())

    def _stop(self) -> None:
        self._loads.acquiring.pop(self, None)
        self._loads.memory.space_queue.leave(self._space)
        if self._locating:
            self._locating.cancel()
