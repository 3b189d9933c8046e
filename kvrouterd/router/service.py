"""The router daemon."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kvrouterd.router.fleet import Fleet, StaleInventoryError
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import LATENCY_BUCKETS_S, new_registry
from kvrouterd.serving.servers import grpc_server, http_server, serve_stream
from kvrouterd.serving.streams import StreamError, check_version, messages, read
from kvrouterd_client._proto import router_pb2, router_pb2_grpc

log = logging.getLogger(__name__)

_HEARTBEATS_PER_EXPIRY = 4


@dataclass(frozen=True)
class RouterSettings:
    listen: Address
    http: Address
    node_expiry_s: float


class RouterService:
    def __init__(self, node_expiry_s: float, registry: CollectorRegistry) -> None:
        self._fleet = fleet = Fleet()
        self._node_expiry_s = node_expiry_s
        nodes = Gauge("kvrouterd_router_nodes", "Nodes that are reporting.", registry=registry)
        nodes.set_function(lambda: len(fleet.members))
        pages = Gauge("kvrouterd_router_pages", "Distinct pages in the index.", registry=registry)
        pages.set_function(lambda: len(fleet.index))
        self._page_events = Counter(
            "kvrouterd_router_page_events", "Pages reported as added or removed.", registry=registry
        )
        resets = Counter(
            "kvrouterd_router_inventory_resets",
            "Inventory streams that the router ended.",
            ["reason"],
            registry=registry,
        )
        self._stale, self._silent = resets.labels("stale"), resets.labels("silent")
        self._match_seconds = Histogram(
            "kvrouterd_router_match_seconds",
            "Time to answer a query.",
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )

    async def Inventory(self, _: Any, context: Any) -> None:
        await serve_stream(context, self._follow(context))

    async def Match(self, _: Any, context: Any) -> None:
        await serve_stream(context, self._answer(context))

    async def _follow(self, context: Any) -> None:
        report = await self._next_report(context)
        check_version(report.protocol_version)
        member = self._fleet.join(report.node)
        log.info("node %s joined, incarnation %016x", member.node.address, member.node.incarnation)
        reason = "its stream closed"
        try:
            heartbeat_ms = int(self._node_expiry_s * 1000 / _HEARTBEATS_PER_EXPIRY)
            await context.write(router_pb2.InventoryResponse(heartbeat_ms=heartbeat_ms))
            while True:
                self._page_events.inc(self._fleet.apply(member, report))
                report = await self._next_report(context)
        except (StaleInventoryError, StreamError) as error:
            self._stale.inc(isinstance(error, StaleInventoryError))
            reason = str(error)
            raise StreamError(reason) from None
        finally:
            self._fleet.leave(member)
            log.info("node %s left: %s", member.node.address, reason)

    async def _next_report(self, context: Any) -> router_pb2.InventoryRequest:
        try:
            async with asyncio.timeout(self._node_expiry_s):
                report: router_pb2.InventoryRequest = await read(context)
                return report
        except TimeoutError:
            self._silent.inc()
            raise StreamError(f"silent for {self._node_expiry_s:g} s") from None

    async def _answer(self, context: Any) -> None:
        async for request in messages(context):
            response = router_pb2.MatchResponse()
            for query in request.queries:
                with self._match_seconds.time():
                    response.answers.append(self._fleet.match(query))
            await context.write(response)


@asynccontextmanager
async def running_router(settings: RouterSettings) -> AsyncIterator[None]:
    registry = new_registry("router")
    service = RouterService(settings.node_expiry_s, registry)
    add = router_pb2_grpc.add_RouterServiceServicer_to_server
    async with (
        grpc_server(settings.listen, "RouterService", add, service),
        http_server(settings.http, registry),
    ):
        log.info("router ready: gRPC on %s, HTTP on %s", settings.listen, settings.http)
        yield
