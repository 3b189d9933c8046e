"""The control service: prefetching, pinning and clearing here, and the entry to what acts on the fleet."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import compress
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np

from kvrouterd.node.control.fleet import Fleet, outcome_of, seconds_until
from kvrouterd.node.control.steering import Steering
from kvrouterd.node.load.driver import Load, Loads, Receiver
from kvrouterd.node.memory import ABSENT, Shelf
from kvrouterd.node.memory.memory import DRAINED, Memory
from kvrouterd.node.memory.pins import MAX_SHARE
from kvrouterd.node.routing.locator import Locator
from kvrouterd.serving.streams import StreamError
from kvrouterd_client._protocol.generated import common_pb2, control_pb2, engine_pb2, router_pb2
from kvrouterd_client._protocol.generated.status_pb2 import GetStatusResponse
from kvrouterd_client._protocol.identity import ShelfSpec, any_of
from kvrouterd_client._protocol.wire import (
    MAX_PIN_S,
    MAX_QUEUED_PAGES,
    MAX_TIMEOUT_S,
    Flags,
    join_hashes,
    split_hashes,
)

if TYPE_CHECKING:
    from kvrouterd.node.objects.tier import ObjectTier

_MAX_CALLS = 256
_MAX_SHELVES = 4096
_CLEAR_PAGES = 8192


async def _pins_noted() -> None:
    """Changed pins are written in the loop's next turn, and the answer must not overtake that."""
    await asyncio.sleep(0)


class ControlService(Steering):
    """The gRPC service for operators."""

    def __init__(
        self,
        memory: Memory,
        loads: Loads,
        locator: Locator,
        fleet: Fleet,
        namespaces: Callable[[], list[GetStatusResponse.Namespace]],
        tell_routers: Callable[[], None],
        objects: "ObjectTier | None",
    ) -> None:
        super().__init__(memory, fleet, namespaces, tell_routers, objects.catalog.specs if objects else tuple)
        self._objects = objects
        self._loads = loads
        self._locator = locator
        self._calls = 0

    async def ListModels(self, request: Any, context: Any) -> control_pb2.ListModelsResponse:
        response = await super().ListModels(request, context)
        if self._objects and self._objects.catalog.failure and not response.outcome.detail:
            response.outcome.status = common_pb2.STATUS_UNAVAILABLE
            response.outcome.detail = f"the object store may have others: {self._objects.catalog.failure}"
        return response

    async def Prefetch(
        self, request: control_pb2.PrefetchRequest, context: Any
    ) -> control_pb2.PrefetchResponse:
        await self._refuse_if_drained(context)
        outcome = await self._run(context, lambda deadline_s: self._prefetch(request.pages, None, deadline_s))
        return control_pb2.PrefetchResponse(outcome=outcome)

    async def Pin(self, request: control_pb2.PinRequest, context: Any) -> control_pb2.PinResponse:
        await self._refuse_if_drained(context)
        ttl_s = request.ttl_ms / 1000
        outcome = await self._run(
            context, lambda deadline_s: self._prefetch(request.pages, ttl_s, deadline_s)
        )
        await _pins_noted()
        return control_pb2.PinResponse(outcome=outcome)

    async def Unpin(self, request: control_pb2.UnpinRequest, context: Any) -> control_pb2.UnpinResponse:
        outcome = await self._run(context, lambda _: self._unpin(request.pages))
        await _pins_noted()
        return control_pb2.UnpinResponse(outcome=outcome)

    async def Replicate(
        self, request: control_pb2.ReplicateRequest, context: Any
    ) -> control_pb2.ReplicateResponse:
        async def replicate(deadline_s: float) -> control_pb2.Outcome:
            hashes = split_hashes(request.pages.hashes)
            shelves = await self._shelves(request.pages, deadline_s)
            return await self._fleet.replicate(shelves, hashes, request.nodes, deadline_s)

        return control_pb2.ReplicateResponse(outcome=await self._run(context, replicate))

    async def Drain(self, request: control_pb2.DrainRequest, context: Any) -> control_pb2.DrainResponse:
        outcome = await self._run(
            context, lambda deadline_s: self._fleet.drain(request.max_bytes, deadline_s)
        )
        return control_pb2.DrainResponse(outcome=outcome)

    async def Clear(self, request: control_pb2.ClearRequest, context: Any) -> control_pb2.ClearResponse:
        outcome = await self._run(context, lambda deadline_s: self._clear(request, deadline_s))
        return control_pb2.ClearResponse(outcome=outcome)

    async def ListShelves(
        self, request: control_pb2.ListShelvesRequest, _: Any
    ) -> control_pb2.ListShelvesResponse:
        shelves = self._shelves_here(request.model, request.tenant)
        return control_pb2.ListShelvesResponse(
            shelves=[shelf.spec.to_message() for shelf in shelves], address=self._fleet.address
        )

    async def FindPages(
        self, request: control_pb2.FindPagesRequest, context: Any
    ) -> control_pb2.FindPagesResponse:
        holders: list[router_pb2.Prefix] = []

        async def find(deadline_s: float) -> control_pb2.Outcome:
            hashes = split_hashes(request.pages.hashes)
            found = await self._fleet.match(request.pages, deadline_s)
            found = self._match_here(request.pages, hashes) if found is None else found
            holders.extend(found.prefixes)
            return control_pb2.Outcome(status=common_pb2.STATUS_OK, pages=found.fleet_pages)

        outcome = await self._run(context, find)
        return control_pb2.FindPagesResponse(outcome=outcome, holders=holders)

    async def _refuse_if_drained(self, context: Any) -> None:
        """As an error, so that a peer which is handing pages over turns to another node."""
        if self._memory.is_drained:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, DRAINED)

    async def _run(
        self, context: Any, work: Callable[[float], Awaitable[control_pb2.Outcome]]
    ) -> control_pb2.Outcome:
        if self._calls >= _MAX_CALLS:
            return control_pb2.Outcome(
                status=common_pb2.STATUS_FULL, detail=f"{_MAX_CALLS} control calls are in flight"
            )
        # Early enough for the answer to arrive, with what was done by then.
        deadline_s = time.monotonic() + 0.9 * min(context.time_remaining() or MAX_TIMEOUT_S, MAX_TIMEOUT_S)
        self._calls += 1
        try:
            return await work(deadline_s)
        except StreamError as error:
            return control_pb2.Outcome(status=common_pb2.STATUS_UNAVAILABLE, detail=str(error))
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            raise
        finally:
            self._calls -= 1

    def _shelves_here(self, model: str, tenant: str) -> list[Shelf]:
        return [
            shelf
            for shelf in self._memory.shelves.by_id.values()
            if shelf.row_by_hash
            and (shelf.spec.identity.get("model"), shelf.spec.identity.get("tenant", "")) == (model, tenant)
        ]

    def _match_here(self, pages: control_pb2.Pages, hashes: list[bytes]) -> router_pb2.Prefixes:
        """A page counts if any shelf has it, as in the other calls' outcomes."""
        held, in_memory = np.zeros((2, len(hashes) + 1), np.bool_)
        for shelf in self._shelves_here(pages.model, pages.tenant):
            rows = shelf.find(hashes)
            positions = np.flatnonzero(rows != ABSENT)
            held[positions] = True
            in_memory[positions] |= ~self._memory.on_disk(rows[positions])
        own = router_pb2.Prefix(
            nodes=[self._fleet.address],
            host_pages=int(in_memory.argmin()),
            disk_pages=int(held.argmin()),
            held_pages=int(held.sum()),
        )
        return router_pb2.Prefixes(fleet_pages=own.disk_pages, prefixes=[own] if own.held_pages else [])

    async def _shelves(self, pages: control_pb2.Pages, deadline_s: float | None) -> list[Shelf]:
        """With a deadline, a model's shelves include those that only other nodes have."""
        if len(pages.shelves) > _MAX_SHELVES or not (pages.shelves or pages.model):
            raise ValueError(f"name a model, or 1 to {_MAX_SHELVES} shelves")
        named = list(pages.shelves)
        here = []
        if not named:
            here = self._shelves_here(pages.model, pages.tenant)
            named = await self._fleet.shelves_of(pages, deadline_s) if deadline_s else []
            here += (
                self._memory.shelves.of_spec(spec)
                for spec in (self._stored_specs() if deadline_s else ())
                if (spec.identity.get("model"), spec.identity.get("tenant", ""))
                == (pages.model, pages.tenant)
            )
        shelves = dict.fromkeys(
            [*here, *(self._memory.shelves.of_spec(ShelfSpec.from_message(each)) for each in named)]
        )
        if len(shelves) * len(pages.hashes.joined) > MAX_QUEUED_PAGES * pages.hashes.hash_bytes > 0:
            raise ValueError(
                f"a call may name {MAX_QUEUED_PAGES} pages over all of its {len(shelves)} shelves"
            )
        return list(shelves)

    async def _prefetch(
        self, pages: control_pb2.Pages, ttl_s: float | None, deadline_s: float
    ) -> control_pb2.Outcome:
        if ttl_s is not None and not 0 < ttl_s <= MAX_PIN_S:
            raise ValueError(f"a pin must last more than 0 and at most {MAX_PIN_S} s, not {ttl_s:g}")
        memory = self._memory
        hashes = split_hashes(pages.hashes)
        failure = None
        exists, failed = np.zeros((2, len(hashes)), np.bool_)
        for shelf in await self._shelves(pages, deadline_s):
            available = shelf.find(hashes) != ABSENT
            if not available.all():
                located = await self._locator.locate(
                    shelf.spec, hashes, seconds_until(deadline_s), pages.hint_json
                )
                available |= any_of(
                    (each.holds for each in located.owners if each.shard == shelf.spec.shard), len(hashes)
                )
                if located.failure:
                    failure = engine_pb2.End(status=common_pb2.STATUS_UNAVAILABLE, detail=located.failure)
            # A windowed group lacks a prompt's leading pages, so holes do not stop it.
            positions = np.flatnonzero(available)
            end = await self._load(
                shelf, [hashes[page] for page in positions.tolist()], pages.hint_json, deadline_s
            )
            rows = shelf.find(hashes)
            done = rows != ABSENT
            done[done] = ~memory.on_disk(rows[done])
            if end.status == common_pb2.STATUS_OK and (available & ~done).any():
                end = engine_pb2.End(
                    status=common_pb2.STATUS_FULL, detail="the pages do not fit in memory together"
                )
            if ttl_s and (
                pinned := memory.pins.add(rows[done], ttl_s, memory.spare_pages(shelf))
            ) < np.count_nonzero(done):
                done[np.flatnonzero(done)[pinned:]] = False
                end = engine_pb2.End(
                    status=common_pb2.STATUS_FULL,
                    detail=f"pins may take {MAX_SHARE:.0%} of the host pool, and must leave room for loads",
                )
            if ttl_s and memory.on_reuse:
                memory.on_reuse(shelf, list(compress(hashes, done)))
            failure = failure if end.status == common_pb2.STATUS_OK else end
            exists = exists | available
            failed = failed | (available & ~done)
        return outcome_of(exists & ~failed, failure)

    async def _load(
        self, shelf: Shelf, hashes: list[bytes], hint_json: str, deadline_s: float
    ) -> engine_pb2.End:
        """A load with no client. Whoever reads the pages later checks them."""
        ended: asyncio.Future[engine_pb2.End] = asyncio.get_running_loop().create_future()

        def emit(events: list[engine_pb2.Event]) -> None:
            for event in events:
                if event.HasField("chunk"):
                    load.release_oldest()
                elif not ended.done():
                    ended.set_result(event.end)

        timeout_ms = int(1000 * seconds_until(deadline_s))
        request = engine_pb2.Load(
            hashes=join_hashes(hashes), timeout_ms=timeout_ms, keep=True, hint_json=hint_json
        )
        load = Load(self._loads, shelf, request, Receiver(emit, is_engine=False))
        status = common_pb2.STATUS_CANCELLED
        try:
            load.start()
            status = (await ended).status
            return ended.result()
        finally:
            load.close(status)

    async def _unpin(self, pages: control_pb2.Pages) -> control_pb2.Outcome:
        hashes = split_hashes(pages.hashes)
        pinned: list[Flags] = [
            self._memory.pins.remove(shelf.find(hashes)) for shelf in await self._shelves(pages, None)
        ]
        return control_pb2.Outcome(status=common_pb2.STATUS_OK, pages=int(any_of(pinned, len(hashes)).sum()))

    async def _clear(self, request: control_pb2.ClearRequest, deadline_s: float) -> control_pb2.Outcome:
        if not request.model:
            raise ValueError("name the model to clear")
        memory = self._memory
        outcome = control_pb2.Outcome(status=common_pb2.STATUS_OK)
        stored_pages = self._objects.forget(request) if self._objects else 0
        for shelf in self._shelves_here(request.model, request.tenant):
            hashes = list(shelf.row_by_hash) if shelf.spec.namespace.startswith(request.namespace) else []
            for first in range(0, len(hashes), _CLEAR_PAGES):
                rows = shelf.find(hashes[first : first + _CLEAR_PAGES])
                rows = rows[rows != ABSENT]
                memory.drop(rows)
                outcome.pages += len(rows)
                await asyncio.sleep(0)
        if self._objects:
            self._objects.forget(request)  # A load may have reused the last pages meanwhile.
        if not request.this_node_only:
            await self._fleet.clear(request, outcome, deadline_s)
            if self._objects:
                await self._delete_objects(self._objects, request, outcome, stored_pages, deadline_s)
        return outcome

    async def _delete_objects(
        self,
        objects: "ObjectTier",
        request: control_pb2.ClearRequest,
        outcome: control_pb2.Outcome,
        pages: int,
        deadline_s: float,
    ) -> None:
        try:
            await asyncio.wait_for(objects.delete(request), seconds_until(deadline_s))
            outcome.pages += pages
        except (StreamError, TimeoutError) as error:
            outcome.status = common_pb2.STATUS_UNAVAILABLE
            cause = str(error) or "the time ran out while the object store was being cleared"
            outcome.detail = "; ".join(filter(None, (outcome.detail, cause)))
