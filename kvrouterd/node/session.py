"""A client's stream: turns commands into operations, and takes everything back when it ends."""

import asyncio
import logging
import secrets
from functools import partial
from typing import Any

import grpc

from kvrouterd.node.context import NodeContext
from kvrouterd.node.fetcher import Fetcher
from kvrouterd.node.intake import Intake
from kvrouterd.node.load import Load
from kvrouterd.node.locator import Locator
from kvrouterd.node.lookup import look_up
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.servers import serve_stream
from kvrouterd.serving.streams import Outbox, check_version, messages, until_first_ends
from kvrouterd.store.shelf import Shelf
from kvrouterd_client._identity import ShelfSpec
from kvrouterd_client._pool import MAX_SESSIONS
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import MAX_OPERATIONS, MAX_TIMEOUT_S, split_hashes

log = logging.getLogger(__name__)

_MAX_SHELVES = 4096
_MAX_QUEUED_EVENTS = 1024
# A client that has not finished this long after its deadline is frozen, and loses its claims.
_CLAIM_GRACE_S = 1.0
_LOCK_POLL_S = 0.1
_ANNOUNCEMENT_S = 0.1


class EngineService:
    def __init__(self, node: NodeContext, fetcher: Fetcher, locator: Locator, verify_checksums: bool) -> None:
        self.node, self.fetcher, self.locator, self.verify_checksums = (
            node,
            fetcher,
            locator,
            verify_checksums,
        )
        self._free_generations = list(range(MAX_SESSIONS))

    async def Session(self, _: Any, context: Any) -> None:
        if not self._free_generations:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the node has {MAX_SESSIONS} clients")
        session = _Session(self, self._free_generations.pop())
        try:
            with self.node.metrics.clients.track_inprogress():
                await serve_stream(context, session.serve(context))
        finally:
            session.close()
            self._free_generations.append(session.generation_index)


class _Session:
    def __init__(self, service: EngineService, generation_index: int) -> None:
        self.generation_index = generation_index
        self._service, self._node = service, service.node
        self._lock_offset = secrets.randbits(62)
        self._greeted = self._closed = False
        self._outbox: Outbox[engine_pb2.Event] = Outbox(_MAX_QUEUED_EVENTS)
        self._shelves: dict[int, Shelf | str] = {}  # A string says why the registration was refused.
        self._lookups: dict[int, asyncio.Task[None]] = {}
        self._settling: set[int] = set()
        self._stores: dict[int, Intake] = {}
        self._loads: dict[int, tuple[Load, asyncio.TimerHandle]] = {}

    async def serve(self, context: Any) -> None:
        await until_first_ends(
            self._read_commands(context),
            self._outbox.pump(lambda events: context.write(engine_pb2.SessionResponse(events=events))),
        )

    def close(self) -> None:
        self._closed = True
        self._node.pool.advance_generation(self.generation_index)
        self._node.journals.set_load(self, 0)
        for task in self._lookups.values():
            task.cancel()
        for operation in list(self._loads):
            self._close_load(operation, common_pb2.STATUS_CANCELLED)
        if self._stores:
            spawn(self._close_stores())

    async def _close_stores(self) -> None:
        """A broken stream does not prove that the client has stopped writing. Its lock does."""
        for store in self._stores.values():
            store.lapse()
        writable = any(store.may_be_written for store in self._stores.values())
        while writable and self._node.pool.is_locked(self._lock_offset):
            await asyncio.sleep(_LOCK_POLL_S)
        for store in self._stores.values():
            store.close(common_pb2.STATUS_CANCELLED)

    async def _read_commands(self, context: Any) -> None:
        async for request in messages(context):
            for command in request.commands:
                await self._outbox.room()
                if self._closed:
                    return
                if not self._greeted:
                    self._greet(command)
                    continue
                try:
                    self._obey(command)
                except ValueError as error:
                    self._refuse(command, common_pb2.STATUS_INVALID, str(error))

    def _greet(self, command: engine_pb2.Command) -> None:
        if not command.HasField("hello"):
            raise ValueError("a session must start with Hello")
        check_version(command.hello.protocol_version)
        self._greeted = True
        welcome = engine_pb2.Welcome(
            incarnation=self._node.incarnation,
            pool_path=str(self._node.pool.path),
            generation_index=self.generation_index,
            lock_offset=self._lock_offset,
            verify_checksums=self._service.verify_checksums,
        )
        self._outbox.put(engine_pb2.Event(id=command.id, welcome=welcome))

    def _obey(self, command: engine_pb2.Command) -> None:
        operation, kind = command.id, command.WhichOneof("kind")
        match kind:
            case "release":
                # A load whose claims lapsed is gone, and its late releases mean nothing.
                if operation in self._loads:
                    self._loads[operation][0].release_oldest()
            case "seal":
                if operation not in self._stores:
                    raise ValueError(f"operation {operation} is not a store in progress")
                self._stores[operation].seal(command.seal.checksums)
            case "finish":
                self._finish(operation, command.finish)
            case "busy_requests":
                self._node.journals.set_load(self, command.busy_requests)
            case "register":
                self._register(operation, command.register)
            case "lookup" | "store" | "load" | "settle":
                self._start(command)
            case _:
                raise ValueError(f"unexpected command: {kind}")

    def _register(self, handle: int, request: engine_pb2.Register) -> None:
        if len(self._shelves) >= _MAX_SHELVES:
            raise ValueError(f"a client may register at most {_MAX_SHELVES} shelves")
        try:
            shelf = self._shelves[handle] = self._node.shelf(ShelfSpec.from_message(request))
        except ValueError as error:
            self._shelves[handle] = str(error)
            raise
        spec = shelf.spec
        log.info(
            "a client registered model %r, shard %d of %d: namespace %s, pages of %d bytes",
            *(spec.identity.get("model"), spec.shard.rank, spec.shard.ranks),
            *(spec.namespace[:8].hex(), spec.page_bytes),
        )
        if spec.page_bytes > self._node.store.capacity_bytes:
            log.warning("those pages are larger than the pool: raise --host-pool")
        self._outbox.put(engine_pb2.Event(id=handle, end=engine_pb2.End(status=common_pb2.STATUS_OK)))

    def _start(self, command: engine_pb2.Command) -> None:
        operation, running = command.id, (self._lookups, self._stores, self._loads, self._settling)
        if any(operation in operations for operations in running):
            raise ValueError(f"operation {operation} is in progress already")
        if sum(len(operations) for operations in running) >= MAX_OPERATIONS:
            self._refuse(command, common_pb2.STATUS_FULL, f"{MAX_OPERATIONS} operations are in flight")
        elif command.HasField("load"):
            self._start_load(operation, command.load)
        elif command.HasField("store"):
            request = command.store
            _timeout_s(request.hold.ttl_ms)
            hold = request.hold if request.HasField("hold") else None
            store = Intake(
                self._node,
                self._shelf(request.shelf),
                split_hashes(request.hashes),
                hold,
                _timeout_s(request.timeout_ms) + _CLAIM_GRACE_S,
            )
            self._stores[operation] = store
            self._outbox.put(engine_pb2.Event(id=operation, reserved=store.reserved()))
        elif command.HasField("lookup"):
            self._start_lookup(operation, command.lookup)
        else:
            self._start_settling(operation, command.settle)

    def _start_lookup(self, operation: int, request: engine_pb2.Lookup) -> None:
        shelves = [self._shelf(handle) for handle in request.shelves]
        if len({shelf.spec.namespace for shelf in shelves}) != 1:
            raise ValueError("a lookup must name shelves of exactly one namespace")
        if len(request.first_pages) not in (0, len(shelves)):
            raise ValueError(f"got {len(request.first_pages)} first pages for {len(shelves)} shelves")
        first_pages = dict(zip(shelves, request.first_pages or [0] * len(shelves), strict=True))
        hashes, timeout_s = split_hashes(request.hashes), _timeout_s(request.timeout_ms)

        async def answer() -> None:
            coverage = await look_up(
                self._node,
                self._service.locator,
                first_pages,
                hashes,
                timeout_s,
                request.wait,
                request.hint_json,
            )
            del self._lookups[operation]
            self._outbox.put(engine_pb2.Event(id=operation, coverage=coverage))

        self._lookups[operation] = spawn(answer())

    def _start_settling(self, operation: int, request: engine_pb2.Settle) -> None:
        service, settlement, spec = self._service, request.settlement, self._shelf(request.shelf).spec
        held_here = self._node.holds.settle(settlement)

        async def tell_owners() -> None:
            found = held_here
            # A withdrawal may come before the router has heard of the offer, so it looks twice.
            for delay_s in (0,) if settlement.takers or settlement.offer_ids else (0, _ANNOUNCEMENT_S):
                await asyncio.sleep(delay_s)
                located = await service.locator.locate(spec, [settlement.name], MAX_TIMEOUT_S)
                for owner in located.owners:
                    service.fetcher.link(owner).notify(settlement)
                found |= bool(located.owners)
            end = engine_pb2.End(status=common_pb2.STATUS_OK)
            if not found:
                end.status = common_pb2.STATUS_UNAVAILABLE if located.failure else common_pb2.STATUS_MISS
                end.detail = located.failure or "nothing is on offer under this id"
            self._settling.discard(operation)
            if not settlement.takers:
                self._outbox.put(engine_pb2.Event(id=operation, end=end))

        # Neither a taker nor its session waits for the owners to hear.
        self._settling.add(operation)
        spawn(tell_owners())
        if settlement.takers:
            self._outbox.put(engine_pb2.Event(id=operation, end=engine_pb2.End(status=common_pb2.STATUS_OK)))

    def _start_load(self, operation: int, request: engine_pb2.Load) -> None:
        service, lapse_s = (
            self._service,
            _timeout_s(request.timeout_ms) + _timeout_s(request.hold_ms) + _CLAIM_GRACE_S,
        )
        emit = partial(self._emit_for_load, operation)
        load = Load(self._node, service.fetcher, service.locator, self._shelf(request.shelf), request, emit)
        self._loads[operation] = load, asyncio.get_running_loop().call_later(lapse_s, self._lapse, operation)

    def _emit_for_load(self, operation: int, news: engine_pb2.Chunk | engine_pb2.End) -> None:
        if isinstance(news, engine_pb2.End):
            self._outbox.put(engine_pb2.Event(id=operation, end=news))
        else:
            news.generation = self._node.pool.generation(self.generation_index)
            self._outbox.put(engine_pb2.Event(id=operation, chunk=news))

    def _finish(self, operation: int, finish: engine_pb2.Finish) -> None:
        if operation in self._stores:
            self._outbox.put(
                engine_pb2.Event(id=operation, end=self._stores.pop(operation).close(finish.status))
            )
        elif operation in self._loads:
            if finish.status == common_pb2.STATUS_CORRUPT:
                self._loads[operation][0].report_corrupt(finish.corrupt_page)
            self._close_load(operation, finish.status)
        elif operation in self._lookups:
            self._lookups.pop(operation).cancel()

    def _lapse(self, operation: int) -> None:
        log.warning("a client did not finish a load by its deadline; taking back its claims")
        self._node.pool.advance_generation(self.generation_index)
        self._close_load(operation, common_pb2.STATUS_TIMEOUT)

    def _close_load(self, operation: int, status: int) -> None:
        load, timer = self._loads.pop(operation)
        timer.cancel()
        load.close(status)

    def _shelf(self, handle: int) -> Shelf:
        shelf = self._shelves.get(handle, f"shelf {handle} is not registered")
        if isinstance(shelf, str):
            raise ValueError(shelf)
        return shelf

    def _refuse(self, command: engine_pb2.Command, status: common_pb2.Status, detail: str) -> None:
        if (kind := command.WhichOneof("kind")) in ("lookup", "store", "load"):
            self._node.metrics.finished(str(kind), status, 0)
        self._outbox.put(engine_pb2.Event(id=command.id, end=engine_pb2.End(status=status, detail=detail)))


def _timeout_s(timeout_ms: int) -> float:
    if timeout_ms > MAX_TIMEOUT_S * 1000:
        raise ValueError(f"a timeout of {timeout_ms} ms exceeds the limit of {MAX_TIMEOUT_S} s")
    return timeout_ms / 1000
