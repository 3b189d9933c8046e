"""The router's gRPC service."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, Counter, Gauge

from kvrouterd.router.directory import Directory, DirectoryUnavailableError, MemoryDirectory
from kvrouterd.router.queries import Queries
from kvrouterd.router.reports import Reports
from kvrouterd.router.roster import Member, StaleInventoryError
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.direct_queries import answer_directly
from kvrouterd.serving.security import refused_nodes
from kvrouterd.serving.servers import serve_stream
from kvrouterd.serving.streams import (
    ROUTER_RETRY_S,
    StreamError,
    check_version,
    messages,
    until_first_ends,
)
from kvrouterd.serving.tallies import Durations
from kvrouterd.transport.tcp.connections import Listener
from kvrouterd.transport.tcp.endpoint import TcpEndpoint
from kvrouterd_client._protocol.generated import router_pb2

log = logging.getLogger(__name__)

_HEARTBEATS_PER_EXPIRY = 4
# A message costs as much as hundreds of page events. Nodes space theirs by 1 ms for each node, up to this.
_MAX_REPORT_INTERVAL_MS = 30
# A large batch lets other streams in after this many answers, or queries of this size. Slow ones take fewer.
_TURN_S = 0.005
_ANSWERS_PER_TURN, _BYTES_PER_TURN = 16, 256 << 10


class RouterService:
    def __init__(
        self,
        directory: Directory,
        queries: Queries,
        node_expiry_s: float,
        registry: CollectorRegistry,
        listener: Listener | None = None,
    ) -> None:
        self.ready = asyncio.Event()
        self._stopping = False
        self._listener = listener
        # What the last answers took of the event loop. Those from a shared index mostly wait.
        self._answer_s, self._is_local = 0.0, isinstance(directory, MemoryDirectory)
        self._directory, self._queries, self._node_expiry_s = directory, queries, node_expiry_s
        self._snapshotting: set[Member] = set()
        self._node_count = 0
        nodes = Gauge("kvrouterd_router_nodes", "Nodes that report to this router.", registry=registry)
        nodes.set_function(lambda: self._node_count)
        # Inventory streams, also those that have only greeted: after a restart, all nodes greet at once.
        self._stream_count = 0
        if isinstance(directory, MemoryDirectory):
            pages = Gauge("kvrouterd_router_pages", "Distinct pages in the index.", registry=registry)
            pages.set_function(lambda: directory.index.pages)
        self._page_events = Counter(
            "kvrouterd_router_page_events", "Pages reported as added or removed.", registry=registry
        )
        resets = Counter(
            "kvrouterd_router_inventory_resets",
            "Inventory streams that the router ended.",
            ["reason"],
            registry=registry,
        )
        self._resets = {reason: resets.labels(reason) for reason in ("stale", "silent", "index")}
        self._seconds = Durations(
            registry,
            "kvrouterd_router_query_seconds",
            "Time to answer a gRPC query, with those of its batch.",
            "call",
            ("locate", "match", "route"),
        )

    async def warm_up(self) -> None:
        """Ready once every live node has had time to reconnect, and their snapshots are in."""
        await asyncio.sleep(1.5 * ROUTER_RETRY_S)
        for _ in range(int(self._node_expiry_s / 0.02)):
            if not self._snapshotting:
                break
            await asyncio.sleep(0.02)
        self.ready.set()
        log.info("router ready")

    def begin_stop(self) -> None:
        """From now on a stream's end says nothing about its node, which a shared index should keep."""
        self._stopping = True

    async def Inventory(self, _: Any, context: Any) -> None:
        self._stream_count += 1
        try:
            with closing(Reports(context, self._node_expiry_s, self._resets["silent"].inc)) as reports:
                await serve_stream(context, self._follow(context, reports))
        finally:
            self._stream_count -= 1

    async def Locate(self, _: Any, context: Any) -> None:
        respond = partial(self._respond, "locate", self._queries.locate, router_pb2.LocateResponse)

        async def answer() -> None:
            async for request in messages(context):
                response = await respond(request)
                if request.wants_tcp and self._listener:
                    response.tcp_port = self._listener.port
                    with self._listener.expecting() as (response.tcp_key, arrival):
                        await context.write(response)
                        await until_first_ends(
                            _answer_stream(context, respond), _answer_tcp(arrival, respond)
                        )
                    return
                await context.write(response)

        await _serve(context, answer())

    async def Match(self, _: Any, context: Any) -> None:
        respond = partial(self._respond, "match", self._queries.match, router_pb2.MatchResponse)
        await _serve(context, _answer_stream(context, respond))

    async def Route(self, _: Any, context: Any) -> None:
        respond = partial(self._respond, "route", self._queries.route, router_pb2.RouteResponse)
        await _serve(context, _answer_stream(context, respond))

    async def ListNodes(self, _: Any, context: Any) -> router_pb2.ListNodesResponse:
        try:
            members = (await self._directory.roster()).members
        except DirectoryUnavailableError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        nodes = [members[address].node for address in sorted(members)]
        return router_pb2.ListNodesResponse(
            nodes=nodes, warming_up=not self.ready.is_set(), refused_hosts=refused_nodes()
        )

    async def _respond(
        self, call: str, ask: Callable[[Any], Awaitable[Any]], response_type: Any, request: Any
    ) -> Any:
        response = response_type(warming_up=not self.ready.is_set())
        for number, batch in enumerate(self._batches(request.queries)):
            if number:
                await asyncio.sleep(0)
            started_s = time.perf_counter()
            for answer in await ask(batch):
                response.answers.add().MergeFromString(answer)
            duration_s = time.perf_counter() - started_s
            self._seconds.observe(call, duration_s, len(batch))
            self._answer_s = duration_s / len(batch) if self._is_local else 0
        return response

    def _batches(self, queries: Iterable[Any]) -> Iterator[list[Any]]:
        batch, size_bytes = [], 0
        for query in queries:
            batch.append(query)
            size_bytes += query.ByteSize()
            is_long = len(batch) == _ANSWERS_PER_TURN or len(batch) * self._answer_s > _TURN_S
            if is_long or size_bytes >= _BYTES_PER_TURN:
                yield batch
                batch, size_bytes = [], 0
        if batch:
            yield batch

    async def _follow(self, context: Any, reports: Reports) -> None:
        hello = await reports.next()
        check_version(hello.protocol_version)
        member = Member(hello.node)
        await context.write(
            router_pb2.InventoryResponse(
                heartbeat_ms=int(self._node_expiry_s * 1000 / _HEARTBEATS_PER_EXPIRY),
                index_id=self._directory.index_id,
                report_interval_ms=min(self._stream_count, _MAX_REPORT_INTERVAL_MS),
            )
        )
        # A node that feeds this index on another stream hangs up here, and must not replace itself.
        report, reason = await reports.next(), "its stream closed"
        self._node_count += 1
        try:
            await self._directory.join(member)
            log.info("node %s joined, incarnation %016x", member.address, member.node.incarnation)
            for sequence in count(1):
                if report.sequence != sequence:
                    raise StaleInventoryError(f"expected sequence {sequence}, got {report.sequence}")
                self._snapshotting.add(member)
                await self._directory.apply(member, report)
                if key_bytes := sum([len(change.added or change.removed) for change in report.changes]):
                    self._page_events.inc(key_bytes // 8)
                if not report.more_snapshot:
                    self._snapshotting.discard(member)
                report = await reports.next()
        except (StaleInventoryError, DirectoryUnavailableError, StreamError) as error:
            self._resets["stale"].inc(isinstance(error, StaleInventoryError))
            self._resets["index"].inc(isinstance(error, DirectoryUnavailableError))
            reason = str(error)
            raise StreamError(reason) from None
        finally:
            self._node_count -= 1
            self._snapshotting.discard(member)
            log.info("node %s left: %s", member.address, reason)
            # In a task of its own, since gRPC has cancelled this one if the node went away.
            if not self._stopping:
                spawn(self._directory.leave(member))


async def _serve(context: Any, answering: Awaitable[None]) -> None:
    try:
        await serve_stream(context, answering)
    except DirectoryUnavailableError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))


async def _answer_stream(context: Any, respond: Callable[[Any], Awaitable[Any]]) -> None:
    async for request in messages(context):
        await context.write(await respond(request))


async def _answer_tcp(arrival: Awaitable[socket.socket], respond: Callable[[Any], Awaitable[Any]]) -> None:
    await answer_directly(TcpEndpoint(await arrival, None), respond)
    await asyncio.Event().wait()  # The stream goes on alone.
