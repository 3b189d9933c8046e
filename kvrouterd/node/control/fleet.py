"""Control calls that act on other nodes."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvrouterd.node.memory import ABSENT, Shelf
from kvrouterd.node.memory.listings import hottest
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.routing.journal import ANNOUNCEMENT_S
from kvrouterd.node.routing.locator import Locator
from kvrouterd.serving.address import Address
from kvrouterd.serving.hints import write_hint
from kvrouterd.serving.routers import Routers
from kvrouterd.serving.streams import STREAM_ERRORS, StreamError, describe, open_channel, read
from kvrouterd_client._protocol.generated import (
    common_pb2,
    control_pb2,
    engine_pb2,
    router_pb2,
    router_pb2_grpc,
)
from kvrouterd_client._protocol.generated.control_pb2_grpc import ControlServiceStub
from kvrouterd_client._protocol.generated.status_pb2 import GetStatusRequest, GetStatusResponse
from kvrouterd_client._protocol.generated.status_pb2_grpc import StatusServiceStub
from kvrouterd_client._protocol.identity import any_of
from kvrouterd_client._protocol.wire import Flags, join_hashes

# For a call that moves no pages.
_ANSWER_S = 2.0
_CONCURRENT_CALLS = 64
_ASKED_FOR_SHELVES = 16
_DRAIN_BYTES = 256 << 20
_DRAIN_PAGES = 8192
_FAILURES = (*STREAM_ERRORS, TimeoutError)


def seconds_until(deadline_s: float) -> float:
    return max(0.0, deadline_s - time.monotonic())


def outcome_of(done: Flags, failure: engine_pb2.End | None) -> control_pb2.Outcome:
    if done.all():
        return control_pb2.Outcome(status=common_pb2.STATUS_OK, pages=len(done))
    failure = failure or engine_pb2.End(
        status=common_pb2.STATUS_MISS, detail=f"no node holds page {done.argmin()}"
    )
    return control_pb2.Outcome(status=failure.status, pages=int(done.sum()), detail=failure.detail)


def _explain_unreached(outcome: control_pb2.Outcome) -> None:
    if outcome.unreached:
        outcome.unreached.sort()
        outcome.status = common_pb2.STATUS_UNAVAILABLE
        outcome.detail = f"no answer from {', '.join(outcome.unreached)}"


class Fleet:
    """Clears, replicates and drains by calling the other nodes."""

    def __init__(self, memory: Memory, routers: Routers, locator: Locator, address: str) -> None:
        self._memory = memory
        self._routers = routers
        self._locator = locator
        self.address = address

    async def match(self, pages: control_pb2.Pages, deadline_s: float) -> router_pb2.Prefixes | None:
        """Who holds a prompt. None without a router."""
        if not self._routers.given:
            return None

        async def match(stub: Any) -> Any:
            prompt = router_pb2.Prompt(model=pages.model, tenant=pages.tenant, hashes=pages.hashes)
            return (await read(stub.Match(iter([router_pb2.MatchRequest(queries=[prompt])])))).answers[0]

        answer: router_pb2.Prefixes = await self._ask_router(match, deadline_s)
        return answer

    async def shelves_of(self, pages: control_pb2.Pages, deadline_s: float) -> list[engine_pb2.Register]:
        """The layouts that a model has on the nodes with most of a prompt."""
        if (answer := await self.match(pages, deadline_s)) is None:
            return []
        prefixes = sorted(answer.prefixes, key=lambda each: -each.held_pages)
        holders = [address for prefix in prefixes for address in prefix.nodes][:_ASKED_FOR_SHELVES]
        request = control_pb2.ListShelvesRequest(model=pages.model, tenant=pages.tenant)
        wait_s = min(_ANSWER_S, seconds_until(deadline_s) / 2)
        answers = await asyncio.gather(
            *(self._call(address, "ListShelves", request, wait_s) for address in holders)
        )
        return [shelf for answer in answers if answer for shelf in answer.shelves]

    async def clear(
        self, request: control_pb2.ClearRequest, outcome: control_pb2.Outcome, deadline_s: float
    ) -> None:
        """Adds the other nodes' results to `outcome`."""
        try:
            peers = await self._peers(deadline_s)
        except StreamError as error:
            outcome.status = common_pb2.STATUS_UNAVAILABLE
            outcome.detail = f"only this node was cleared: {error}"
            return
        request.this_node_only = True
        for peer, answer in (
            await self._call_all(peers, "Clear", request, seconds_until(deadline_s))
        ).items():
            if answer and answer.outcome.status == common_pb2.STATUS_OK:
                outcome.pages += answer.outcome.pages
            else:
                outcome.unreached.append(peer)
        _explain_unreached(outcome)

    async def statuses(self, outcome: control_pb2.Outcome, deadline_s: float) -> list[GetStatusResponse]:
        """Those of the other nodes. `outcome` is told of any that could not be asked."""
        try:
            peers = await self._peers(deadline_s)
        except StreamError as error:
            outcome.status = common_pb2.STATUS_UNAVAILABLE
            outcome.detail = f"only this node was asked: {error}"
            return []
        wait_s = min(_ANSWER_S, seconds_until(deadline_s))
        answers = await self._call_all(peers, "GetStatus", GetStatusRequest(), wait_s, StatusServiceStub)
        outcome.unreached.extend(peer for peer, answer in answers.items() if not answer)
        _explain_unreached(outcome)
        return list(filter(None, answers.values()))

    async def replicate(
        self, shelves: list[Shelf], hashes: list[bytes], nodes: int, deadline_s: float
    ) -> control_pb2.Outcome:
        if nodes < 1:
            raise ValueError("nodes must be at least 1")
        # By node, a row for each shelf: the pages that it holds.
        held: defaultdict[str, Flags] = defaultdict(lambda: np.zeros((len(shelves), len(hashes)), np.bool_))
        held[self.address][:] = np.reshape(
            [shelf.find(hashes) != ABSENT for shelf in shelves], held[self.address].shape
        )
        for index, shelf in enumerate(shelves):
            for owner in (
                await self._locator.locate_nodes(shelf.spec, hashes, seconds_until(deadline_s))
            ).owners:
                held[owner.address][index] |= owner.holds & (owner.shard == shelf.spec.shard)
        exists = np.logical_or.reduce(list(held.values()))
        if not exists.any():
            return outcome_of(np.zeros(len(hashes), np.bool_), None)
        lacking = [
            each for each in (self.address, *await self._peers(deadline_s)) if (exists & ~held[each]).any()
        ]
        lacking.sort(key=lambda each: int(held[each].sum()))
        copies = sum(not (exists & ~flags).any() for flags in held.values())
        unreached = []
        source = self.address if not (exists & ~held[self.address]).any() else ""
        while lacking and copies < nodes and seconds_until(deadline_s):
            chosen = [lacking.pop() for _ in range(min(nodes - copies, len(lacking), _CONCURRENT_CALLS))]
            # Half, so that there is time to turn to another node if one does not answer.
            wait_s = seconds_until(deadline_s) / (2 if lacking else 1)
            counts = await asyncio.gather(
                *(self._hand(each, shelves, hashes, source, wait_s) for each in chosen)
            )
            copies += counts.count(int(exists.any(axis=0).sum()))
            unreached += [each for each, count in zip(chosen, counts, strict=True) if count is None]
        if copies >= nodes:
            outcome = outcome_of(exists.any(axis=0), None)
        else:
            outcome = control_pb2.Outcome(
                status=common_pb2.STATUS_UNAVAILABLE, detail=f"only {copies} of {nodes} nodes hold the pages"
            )
        outcome.unreached.extend(unreached)
        return outcome

    async def drain(self, max_bytes: int, deadline_s: float) -> control_pb2.Outcome:
        peers = await self._peers(deadline_s)
        outcome = control_pb2.Outcome(status=common_pb2.STATUS_OK)
        batches = list(self._hottest(max_bytes or 1 << 62, len(peers)))
        handed: list[tuple[str, Shelf, list[bytes]]] = []
        for shelf, hashes in batches:
            if not seconds_until(deadline_s):
                break
            lacking = np.flatnonzero(~await self._elsewhere(shelf, hashes, seconds_until(deadline_s)))
            hashes = [hashes[page] for page in lacking.tolist()]
            while hashes and peers:
                wait_s = seconds_until(deadline_s) / min(2, len(peers))
                if await self._hand(peer := peers.pop(0), [shelf], hashes, self.address, wait_s) is not None:
                    handed.append((peer, shelf, hashes))
                    peers.append(peer)
                    break
                outcome.unreached.append(peer)
        # The hottest went first, in case time ran out. Asked for again last, they are also evicted last.
        for peer, shelf, hashes in reversed(handed):
            if peer in peers and seconds_until(deadline_s):
                await self._hand(peer, [shelf], hashes, self.address, seconds_until(deadline_s) / 2)
        await asyncio.sleep(ANNOUNCEMENT_S)
        for shelf, hashes in batches:
            outcome.pages += int((await self._elsewhere(shelf, hashes, _ANSWER_S)).sum())
        if outcome.pages < (chosen := sum(len(hashes) for _, hashes in batches)):
            outcome.status, outcome.detail = (
                (common_pb2.STATUS_TIMEOUT, "the time ran out")
                if not seconds_until(deadline_s)
                else (common_pb2.STATUS_FULL, "the peers have no room")
                if peers
                else (common_pb2.STATUS_UNAVAILABLE, "no other node answers, or all are drained")
            )
            outcome.detail += f", so {chosen - outcome.pages} of {chosen} pages were not handed over"
        return outcome

    async def _elsewhere(self, shelf: Shelf, hashes: list[bytes], timeout_s: float) -> Flags:
        owners = (await self._locator.locate_nodes(shelf.spec, hashes, timeout_s)).owners
        return any_of((each.holds for each in owners if each.shard == shelf.spec.shard), len(hashes))

    def _hottest(self, max_bytes: int, peers: int) -> Iterator[tuple[Shelf, list[bytes]]]:
        """Batches, hottest first, and small enough that every peer gets a share."""
        runs = hottest(self._memory, max_bytes)
        total_bytes = sum(len(run) * shelf.page_bytes for shelf, run in runs)
        batch_bytes = min(_DRAIN_BYTES, -(-total_bytes // max(1, peers)))
        for shelf, run in runs:
            step = min(_DRAIN_PAGES, max(1, batch_bytes // shelf.page_bytes))
            for first in range(0, len(run), step):
                hashes = run[first : first + step]
                for length in set(map(len, hashes)):
                    yield shelf, [each for each in hashes if len(each) == length]

    async def _hand(
        self, peer: str, shelves: list[Shelf], hashes: list[bytes], source: str, wait_s: float
    ) -> int | None:
        """Has a node prefetch pages. Returns how many it now holds, or None if it did not answer."""
        pages = control_pb2.Pages(
            hashes=join_hashes(hashes), shelves=[shelf.spec.to_message() for shelf in shelves]
        )
        # The router may not have heard of the newest pages yet.
        if source and len(shelves) == 1 and len(hashes) <= _DRAIN_PAGES:
            pages.hint_json = write_hint(source, hashes)
        answer = await self._call(peer, "Prefetch", control_pb2.PrefetchRequest(pages=pages), wait_s)
        return int(answer.outcome.pages) if answer else None

    async def _peers(self, deadline_s: float) -> list[str]:
        """In a random order."""
        if not self._routers.given:
            return []
        listed = await self._ask_router(
            lambda stub: stub.ListNodes(router_pb2.ListNodesRequest()), deadline_s
        )
        peers = [node.address for node in listed.nodes if node.address != self.address]
        return random.sample(peers, len(peers))

    async def _ask_router(self, ask: Any, deadline_s: float) -> Any:
        cause = f"router {self._routers.given[0]}: the name does not resolve"
        routers = self._routers.addresses
        for router in routers:
            try:
                async with asyncio.timeout(min(_ANSWER_S, seconds_until(deadline_s) / len(routers))):
                    async with open_channel(router, configured=True) as channel:
                        return await ask(router_pb2_grpc.RouterServiceStub(channel))
            except _FAILURES as error:
                cause = f"router {router}: {describe(error)}"
        raise StreamError(cause)

    async def _call_all(
        self, peers: list[str], method: str, request: Any, wait_s: float, stub: Any = ControlServiceStub
    ) -> dict[str, Any]:
        deadline_s, turns = time.monotonic() + wait_s, asyncio.Semaphore(_CONCURRENT_CALLS)

        async def call(peer: str) -> Any:
            async with turns:
                return await self._call(peer, method, request, seconds_until(deadline_s), stub)

        return dict(zip(peers, await asyncio.gather(*map(call, peers)), strict=True))

    async def _call(
        self, peer: str, method: str, request: Any, wait_s: float, stub: Any = ControlServiceStub
    ) -> Any:
        try:
            async with asyncio.timeout(wait_s), open_channel(Address.parse(peer)) as channel:
                return await getattr(stub(channel), method)(request, timeout=wait_s)
        except _FAILURES:
            return None
