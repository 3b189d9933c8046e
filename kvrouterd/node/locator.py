"""Asks the router who holds pages."""

import asyncio
import random
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvrouterd.node.routers import Routers
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.locality import distance
from kvrouterd.serving.streams import (
    STREAM_ERRORS,
    Outbox,
    StreamError,
    describe,
    open_channel,
    read,
    until_first_ends,
)
from kvrouterd_client._identity import Shard, ShelfSpec
from kvrouterd_client._proto import router_pb2, router_pb2_grpc
from kvrouterd_client._wire import Flags, pack

# A router that takes longer is treated as gone, and its stream is replaced.
_PATIENCE_S = 1.0
_MAX_QUERIES = 4096


@dataclass(eq=False)
class Owner:
    """Another node, and which pages of one request the router says it holds."""

    incarnation: int
    address: str
    shard: Shard
    holds: Flags
    distance: int


@dataclass
class Located:
    owners: list[Owner] = field(default_factory=list)
    # Why the router did not answer.
    failure: str = ""
    # The identity of another namespace of the model that has the pages.
    rival: Mapping[str, str] | None = None


class Locator:
    """Stays with one router until it fails, and then tries the others within the same call."""

    def __init__(self, routers: Routers, own: router_pb2.Node) -> None:
        self._routers, self._own = routers, own
        self._streams: dict[Address, _QueryStream] = {}
        self._order: list[Address] = []

    async def locate(self, spec: ShelfSpec, hashes: list[bytes], timeout_s: float) -> Located:
        """The holders of any shard of `spec`'s namespace. Leaves part of `timeout_s` for a local answer."""
        if not self._routers.given:
            return Located()
        routers = self._in_order()
        query = router_pb2.Query(
            keys=pack(spec.router_keys(hashes)), family=spec.family, probes=probes(hashes)
        )
        located = Located(failure=f"router {self._routers.given[0]}: the name does not resolve")
        for router in routers:
            attempt, is_settled = await self._ask(router, query, len(hashes), 0.8 * timeout_s / len(routers))
            located = attempt if located.failure or not attempt.failure else located
            if is_settled:
                break
            if router in self._order:
                self._order.remove(router)
                self._order.append(router)
        return located

    def _in_order(self) -> list[Address]:
        if (known := self._routers.addresses) != set(self._order):
            # Shuffled, so that a fleet's nodes spread over the replicas.
            self._order = random.sample(sorted(known), len(known))
            for gone in self._streams.keys() - known:
                self._streams.pop(gone).fail("it is no longer listed")
        return list(self._order)

    async def _ask(
        self, router: Address, query: router_pb2.Query, pages: int, timeout_s: float
    ) -> tuple[Located, bool]:
        """Also returns whether the answer is one that another router would not improve on."""
        if router not in self._streams or self._streams[router].failure:
            self._streams[router] = _QueryStream(router)
        stream, wait_s = self._streams[router], min(timeout_s, _PATIENCE_S)
        try:
            async with asyncio.timeout(wait_s):
                answer = await stream.ask(query)
            others = (
                holding for holding in answer.holdings if holding.node.incarnation != self._own.incarnation
            )
            owners = [_owner(holding, pages, distance(self._own, holding.node)) for holding in others]
            return Located(
                owners, rival=answer.rival.fields if answer.HasField("rival") else None
            ), not stream.warming_up
        except TimeoutError:
            cause = f"no answer in {wait_s:.3g} s"
            if wait_s == _PATIENCE_S:
                stream.fail(cause)
        except (StreamError, ValueError) as error:
            cause = str(error)
        return Located(failure=f"router {router}: {cause}"), False


def probes(hashes: list[bytes]) -> list[bytes]:
    """The pages to look for among rivals. A windowed group holds a prefix's last page, but not its first."""
    return hashes[:1] + hashes[-1:]


def _owner(holding: router_pb2.Holding, pages: int, steps: int) -> Owner:
    holds, runs = np.zeros(pages, np.bool_), list(holding.runs)
    for start, end in zip(runs[::2], runs[1::2], strict=True):
        holds[start:end] = True
    return Owner(
        holding.node.incarnation, holding.node.address, Shard.from_message(holding.shard), holds, steps
    )


class _QueryStream:
    def __init__(self, router: Address) -> None:
        self.failure: str | None = None
        self.warming_up = False
        self._outbox: Outbox[router_pb2.Query] = Outbox(_MAX_QUERIES)
        self._waiting: deque[asyncio.Future[router_pb2.Holdings]] = deque()
        self._task = spawn(self._run(router))

    def ask(self, query: router_pb2.Query) -> asyncio.Future[router_pb2.Holdings]:
        if len(self._waiting) >= _MAX_QUERIES:
            self.fail(f"{_MAX_QUERIES} queries are unanswered")
        if self.failure:
            raise StreamError(self.failure)
        self._waiting.append(asyncio.get_running_loop().create_future())
        self._outbox.put(query)
        return self._waiting[-1]

    def fail(self, cause: str) -> None:
        self.failure = cause
        self._task.cancel()
        while self._waiting:
            if not (future := self._waiting.popleft()).done():
                future.set_exception(StreamError(cause))

    async def _run(self, router: Address) -> None:
        async with open_channel(router) as channel:
            call = router_pb2_grpc.RouterServiceStub(channel).Locate()
            try:
                await until_first_ends(
                    self._read_answers(call),
                    self._outbox.pump(lambda queries: call.write(router_pb2.LocateRequest(queries=queries))),
                )
            except STREAM_ERRORS as error:
                self.fail(describe(error))

    async def _read_answers(self, call: Any) -> None:
        while True:
            response = await read(call)
            self.warming_up = response.warming_up
            for answer in response.answers:
                if not self._waiting:
                    raise StreamError("an answer came without a query")
                if not (future := self._waiting.popleft()).done():
                    future.set_result(answer)
