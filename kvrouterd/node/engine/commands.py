"""Carries out one client's commands."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from operator import contains
from typing import Any

import numpy as np

from kvrouterd.node.engine import streaming
from kvrouterd.node.engine.admission import Admission
from kvrouterd.node.engine.handoff import Handoffs
from kvrouterd.node.engine.lookup import Lookups
from kvrouterd.node.hits import CountedLoad
from kvrouterd.node.load.driver import Load, Loads, Receiver
from kvrouterd.node.memory import ABSENT, Shelf
from kvrouterd.node.memory.allocations import Allocation, Allocations
from kvrouterd.node.memory.memory import DRAINED, Memory
from kvrouterd.node.memory.pending_store import PendingStore
from kvrouterd.node.memory.room import make_room, needs_room
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.routing.journal import Journals
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol import tracing
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.wire import MAX_OPERATIONS, MAX_TIMEOUT_S, Integers, split_hashes

log = logging.getLogger(__name__)

_MAX_SHELVES = 4096
_MAX_AWAITED_PAGES = 4096
# A client that has not finished this long after its deadline is frozen, and loses its claims.
_CLAIM_GRACE_S = 1.0
_OK = engine_pb2.End(status=common_pb2.STATUS_OK)


class Commands:
    """One client's registrations and operations. All that they hold is taken back when it is closed."""

    def __init__(
        self,
        memory: Memory,
        allocations: Allocations,
        loads: Loads,
        lookups: Lookups,
        handoffs: Handoffs,
        journals: Journals,
        metrics: NodeMetrics,
        generation_index: int,
        send: Callable[[list[engine_pb2.Event]], None],
        close_session: Callable[[], None],
    ) -> None:
        # Whether page bytes travel in the stream.
        self.is_streamed = False
        self.loads: dict[int, Load] = {}
        self._memory = memory
        self._host = memory.pools.host
        self._all_allocations = allocations
        self._all_loads = loads
        self._lookups = lookups
        self._handoffs = handoffs
        self._journals = journals
        self._metrics = metrics
        self._generation_index = generation_index
        self._send = send
        self._close_session = close_session
        self._shelves: dict[int, Shelf | str] = {}  # A string says why the registration was refused.
        # Lookups, retractions and stores that wait for room. Finish cancels them.
        self._waits: dict[int, asyncio.Task[None]] = {}
        self._waiting_stores: dict[int, Callable[[], None]] = {}
        self._settlements: set[int] = set()
        self._stores: dict[int, PendingStore] = {}
        self._lapses: dict[int, asyncio.TimerHandle] = {}
        self._allocations: dict[int, Allocation] = {}
        self._admission = Admission(self._memory, self._shelf, self._start, self._refuse)
        self._retry_turn = asyncio.Lock()
        self._counted_loads: dict[int, CountedLoad] = {}
        self._journals.connectors.add(self)
        self._metrics.client_kernels.report(self, engine_pb2.Kernels())
        self._in_progress: tuple[Collection[int], ...] = (
            *(self._waits, self._stores, self.loads),
            *(self._settlements, self._allocations, self._admission.waiting),
        )

    @property
    def owes_answers(self) -> bool:
        return bool(self.loads or self._waits or self._admission.waiting)

    @property
    def specs(self) -> list[ShelfSpec]:
        return [shelf.spec for shelf in self._shelves.values() if not isinstance(shelf, str)]

    def close(self) -> None:
        self._host.advance_generation(self._generation_index)
        self._journals.set_load(self, 0)
        self._journals.connectors.forget(self)
        self._metrics.client_kernels.forget(self)
        self._admission.close()
        for task in self._waits.values():
            task.cancel()
        for operation in list(self.loads):
            self.close_load(operation, common_pb2.STATUS_CANCELLED)
        for store in self._stores.values():
            spawn(_close_store(store))
        for allocation in self._allocations.values():
            self._all_allocations.abandon(allocation)

    def close_load(self, operation: int, status: int, has_lapsed: bool = False) -> None:
        self._lapses.pop(operation).cancel()
        load = self.loads.pop(operation)
        load.close(status, has_lapsed)
        if counted := self._counted_loads.pop(operation, None):
            self._count_hits(counted, load, status, has_lapsed)
        self._admission.end(operation)

    def handle(self, command: engine_pb2.Command) -> None:
        try:
            self._obey(command)
        except ValueError as error:
            self._refuse(command, common_pb2.STATUS_INVALID, str(error))

    def _obey(self, command: engine_pb2.Command) -> None:
        operation = command.id
        kind = command.WhichOneof("kind")
        match kind:
            case "release":
                # A load whose claims lapsed is gone, and its late releases mean nothing.
                if operation in self.loads and not self.is_streamed:
                    self.loads[operation].release_oldest()
            case "seal":
                self._seal(operation, command.seal)
            case "finish":
                self._finish(operation, command.finish)
            case "busy_requests":
                self._journals.set_load(self, command.busy_requests)
            case "engine":
                self._journals.connectors.report(self, command.engine)
                self._memory.pools.notes.add_names(command.engine.model, command.engine.served_names)
            case "kernels":
                self._metrics.client_kernels.report(self, command.kernels)
            case "stream_pages":
                if any(self._in_progress):
                    raise ValueError("stream_pages must come before any operation")
                self.is_streamed |= command.stream_pages
            case "register":
                self._register(operation, command.register)
            case "lookup" | "store" | "load" | "settle" | "allocate" | "retract":
                if self._is_in_progress(operation):
                    raise ValueError(f"operation {operation} is in progress already")
                if sum(map(len, self._in_progress)) >= MAX_OPERATIONS:
                    self._refuse(
                        command, common_pb2.STATUS_FULL, f"{MAX_OPERATIONS} operations are in flight"
                    )
                else:
                    self._admission.submit(command)
            case _:
                raise ValueError(f"unexpected command: {kind}")

    def _count_hits(self, counted: CountedLoad, load: Load, status: int, has_lapsed: bool) -> None:
        pages = 0 if has_lapsed else min(load.delivered_pages, load.first_corrupt_page)
        short_pages = 0 if status == common_pb2.STATUS_CANCELLED else len(load.hashes) - pages
        # A claim's pages count when they are loaded.
        asked_pages = short_pages if load.is_claim else short_pages + pages
        has_failed = status not in (common_pb2.STATUS_OK, common_pb2.STATUS_MISS, common_pb2.STATUS_CANCELLED)
        self._metrics.hits.end_load(counted, asked_pages, short_pages, has_failed)

    def _is_in_progress(self, operation: int) -> bool:
        return any(map(contains, self._in_progress, repeat(operation)))

    def _start(self, command: engine_pb2.Command) -> None:
        getattr(self, f"_start_{command.WhichOneof('kind')}")(command)

    def _register(self, handle: int, request: engine_pb2.Register) -> None:
        if len(self._shelves) >= _MAX_SHELVES:
            raise ValueError(f"a client may register at most {_MAX_SHELVES} shelves at a time")
        try:
            shelf = self._shelves[handle] = self._memory.shelves.of_spec(ShelfSpec.from_message(request))
        except ValueError as error:
            self._shelves[handle] = str(error)
            raise
        spec = shelf.spec
        log.info(
            "a client registered model %r, shard %d of %d: namespace %s, pages of %d bytes",
            *(spec.identity.get("model"), spec.shard.rank, spec.shard.ranks),
            *(spec.namespace[:8].hex(), spec.page_bytes),
        )
        if spec.page_bytes > self._memory.host.capacity_bytes:
            log.warning("those pages are larger than the pool: raise --host-pool")
        self._tell(handle, end=_OK)

    def _start_store(self, command: engine_pb2.Command) -> None:
        memory = self._memory
        request = command.store
        operation = command.id
        shelf = self._page_shelf(request)
        timeout_s = _timeout_s(request.timeout_ms)
        _timeout_s(request.hold.ttl_ms)
        region = memory.region(request.pool)
        slots = self._slot_rows(request.slots, shelf)
        # A handoff belongs to a request that is under way, and ends with it.
        if memory.is_drained and not request.HasField("hold"):
            self._refuse(command, common_pb2.STATUS_UNAVAILABLE, DRAINED)
            return

        def begin(kept_up: bool = True) -> None:
            store = self._stores[operation] = PendingStore(
                memory, self._metrics, shelf, request, timeout_s + _CLAIM_GRACE_S, slots
            )
            store.shed |= not kept_up
            self._tell(operation, reserved=store.reserved(self._generation))

        def begin_early(room: ExitStack) -> None:
            room.close()
            begin()

        async def begin_with_room(hashes: list[bytes], room: ExitStack) -> None:
            kept_up = await make_room(memory, shelf, hashes, region, timeout_s / 2, room)
            del self._waits[operation], self._waiting_stores[operation]
            try:
                begin(kept_up)
            except ValueError as error:
                self._refuse(command, common_pb2.STATUS_INVALID, str(error))

        most_pages = len(request.hashes.joined) // max(1, request.hashes.hash_bytes)
        if slots is None and needs_room(memory, shelf, most_pages, region):
            hashes = split_hashes(request.hashes)
            if needs_room(memory, shelf, int(np.count_nonzero(shelf.find(hashes) == ABSENT)), region):
                self._waits[operation] = spawn(begin_with_room(hashes, room := ExitStack()))
                self._waiting_stores[operation] = partial(begin_early, room)
                return
        begin()

    def _seal(self, operation: int, seal: engine_pb2.Seal) -> None:
        # A streaming client need not wait for Reserved.
        if self._admission.waiting.get(operation) == "store":
            self._admission.hurry(operation)
        if begin := self._waiting_stores.pop(operation, None):
            self._waits.pop(operation).cancel()
            begin()
        if operation not in self._stores:
            raise ValueError(f"operation {operation} is not a store in progress")
        if self.is_streamed:
            self._stores[operation].write(seal)
        elif seal.data:
            raise ValueError("page bytes in a Seal need stream_pages first")
        else:
            self._stores[operation].seal(seal.checksums)

    def _start_lookup(self, command: engine_pb2.Command) -> None:
        request = command.lookup
        shelves = [self._shelf(handle) for handle in request.shelves]
        if len({shelf.spec.namespace for shelf in shelves}) != 1:
            raise ValueError("a lookup must name shelves of exactly one namespace")
        if len(request.first_pages) not in (0, len(shelves)):
            raise ValueError(f"got {len(request.first_pages)} first pages for {len(shelves)} shelves")
        first_pages = dict(zip(shelves, request.first_pages or [0] * len(shelves), strict=True))
        hashes = split_hashes(request.hashes)
        timeout_s = _timeout_s(request.timeout_ms)
        if request.wait and len(hashes) > _MAX_AWAITED_PAGES:
            raise ValueError(f"a lookup may wait for at most {_MAX_AWAITED_PAGES} pages")

        async def answer() -> dict[str, Any]:
            turn = self._retry_turn if request.wait else None
            with tracing.span_under(request.traceparent, "node.lookup") as span:
                return {
                    "coverage": await self._lookups.look_up(
                        first_pages, hashes, timeout_s, turn, request.hint_json, span
                    )
                }

        self._wait(command.id, answer)

    def _start_settle(self, command: engine_pb2.Command) -> None:
        settlement = command.settle.settlement
        spec = self._shelf(command.settle.shelf).spec
        held_here = self._memory.offers.settle(settlement)

        async def pass_on() -> None:
            end = await self._handoffs.tell_owners(spec, settlement, held_here)
            self._settlements.discard(command.id)
            if not settlement.takers:
                self._tell(command.id, end=end)

        # Neither a taker nor its session waits for the owners to hear.
        self._settlements.add(command.id)
        spawn(pass_on())
        if settlement.takers:
            self._tell(command.id, end=_OK)

    def _start_allocate(self, command: engine_pb2.Command) -> None:
        request = command.allocate
        allocations = self._all_allocations
        if self.is_streamed:
            raise ValueError("a streamed session cannot allocate")
        shelf = self._shelf(request.shelf)
        if request.HasField("resume"):
            if any(each.start == request.resume.offset for each in self._allocations.values()):
                raise ValueError("this session has that allocation already")
            allocation = allocations.resume(shelf, request.slots, request.resume)
            refusal = "its pool is gone"
        else:
            allocation = allocations.create(shelf, request.slots, self._memory.region(request.pool))
            refusal = f"the pool has no room for {request.slots} slots of {shelf.page_bytes} bytes in a row"
        if not allocation:
            self._refuse(command, common_pb2.STATUS_FULL, refusal)
            return
        allocation.close_session = self._close_session
        self._allocations[command.id] = allocation
        place = engine_pb2.Allocated(
            offset=allocation.start,
            pool_id=allocations.pool_id(allocation.start),
            generation=self._generation,
        )
        self._tell(command.id, allocated=place)

    def _start_retract(self, command: engine_pb2.Command) -> None:
        rows = self._slot_rows(command.retract, None)

        async def answer() -> dict[str, Any]:
            if rows is not None:
                await self._all_allocations.retract(
                    rows, lambda: command.retract.allocation in self._allocations
                )
            return {"end": _OK}

        self._wait(command.id, answer)

    def _start_load(self, command: engine_pb2.Command) -> None:
        request = command.load
        operation = command.id
        lapse_s = _timeout_s(request.timeout_ms) + _timeout_s(request.hold_ms) + _CLAIM_GRACE_S
        shelf = self._page_shelf(request)
        emit = partial(self._emit_for_load, operation)
        if (slots := self._slot_rows(request.slots, shelf)) is not None:
            self._all_allocations.check_unpublished(slots)
        piece_bytes = streaming.PIECE_BYTES if self.is_streamed else None
        load = Load(self._all_loads, shelf, request, Receiver(emit, piece_bytes, self.is_streamed), slots)
        self.loads[operation] = load
        if counted := self._metrics.hits.start_load(shelf.spec, load.hashes, self, bool(request.avoid)):
            self._counted_loads[operation] = counted
        self._lapses[operation] = asyncio.get_running_loop().call_later(lapse_s, self._lapse, operation)
        load.start()

    def _wait(self, operation: int, answer: Callable[[], Coroutine[Any, Any, dict[str, Any]]]) -> None:
        async def run() -> None:
            event = await answer()
            del self._waits[operation]
            self._admission.end(operation)
            self._tell(operation, **event)

        self._waits[operation] = spawn(run())

    def _emit_for_load(self, operation: int, events: list[engine_pb2.Event]) -> None:
        for event in events:
            event.id = operation
            if event.HasField("chunk"):
                event.chunk.generation = self._generation
        self._send(events)

    def _finish(self, operation: int, finish: engine_pb2.Finish) -> None:
        if self._admission.waiting.get(operation) == "store":
            self._tell(operation, end=engine_pb2.End(status=common_pb2.STATUS_CANCELLED))
        self._admission.end(operation)
        if operation in self._stores:
            self._tell(operation, end=self._stores.pop(operation).close(finish.status))
        elif operation in self.loads:
            if finish.status == common_pb2.STATUS_CORRUPT:
                self.loads[operation].report_corrupt(finish.corrupt_page)
            self.close_load(operation, finish.status)
        elif operation in self._waits:
            self._waits.pop(operation).cancel()
            if self._waiting_stores.pop(operation, None):
                self._tell(operation, end=engine_pb2.End(status=common_pb2.STATUS_CANCELLED))
        elif allocation := self._allocations.pop(operation, None):
            for loading, load in list(self.loads.items()):
                if load.writes_to(allocation.rows):
                    self.close_load(loading, common_pb2.STATUS_CANCELLED)
            self._all_allocations.abandon(allocation)
        else:
            self._shelves.pop(operation, None)

    def _lapse(self, operation: int) -> None:
        log.warning("a client did not finish a load by its deadline; taking back its claims")
        self._host.advance_generation(self._generation_index)
        self.close_load(operation, common_pb2.STATUS_TIMEOUT, has_lapsed=True)
        self._send([])  # A session may be waiting for its last operation to end.

    @property
    def _generation(self) -> int:
        return self._host.generation(self._generation_index)

    def _shelf(self, handle: int) -> Shelf:
        shelf = self._shelves.get(handle, f"shelf {handle} is not registered")
        if isinstance(shelf, str):
            raise ValueError(shelf)
        return shelf

    def _page_shelf(self, request: engine_pb2.Load | engine_pb2.Store) -> Shelf:
        shelf = self._shelf(request.shelf)
        if self.is_streamed and (request.pool or shelf.page_bytes > streaming.MAX_PAGE_BYTES):
            raise ValueError(
                f"streamed pages must be in pool 0, and of at most {streaming.MAX_PAGE_BYTES} bytes"
            )
        return shelf

    def _slot_rows(self, slots: engine_pb2.Slots, shelf: Shelf | None) -> Integers | None:
        if not slots.allocation or not (allocation := self._allocations.get(slots.allocation)):
            return None
        if shelf and shelf is not allocation.shelf:
            raise ValueError("the slots were allocated for another shelf")
        return self._all_allocations.slot_rows(allocation, slots)

    def _tell(self, operation: int, **event: Any) -> None:
        self._send([engine_pb2.Event(id=operation, **event)])

    def _refuse(self, command: engine_pb2.Command, status: common_pb2.Status, detail: str) -> None:
        if not self._is_in_progress(command.id):
            self._admission.end(command.id)
        if (kind := command.WhichOneof("kind")) in ("lookup", "store", "load"):
            self._metrics.finished(str(kind), status, 0)
        self._tell(command.id, end=engine_pb2.End(status=status, detail=detail))


async def _close_store(store: PendingStore) -> None:
    """A broken stream does not prove that the client has stopped writing. Its lock does."""
    store.lapse()
    await store.until_unwritable()
    store.close(common_pb2.STATUS_CANCELLED)


def _timeout_s(timeout_ms: int) -> float:
    if timeout_ms > MAX_TIMEOUT_S * 1000:
        raise ValueError(f"a timeout of {timeout_ms} ms exceeds the limit of {MAX_TIMEOUT_S} s")
    return timeout_ms / 1000
