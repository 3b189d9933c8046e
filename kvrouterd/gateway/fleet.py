"""Finds the engines, watches their health, and joins each to its node and its connector's report."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping

import grpc

from kvrouterd.gateway.engine import Engine, Server
from kvrouterd.gateway.index import POLL_S, Index
from kvrouterd.gateway.upstream import EngineError, Upstream
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.recipes import RecipeError, check_recipe
from kvrouterd.serving.streams import STREAM_ERRORS, describe, open_channel
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport
from kvrouterd_client._protocol.generated.status_pb2 import (
    GatewayStatus,
    ListEnginesRequest,
    ListEnginesResponse,
)
from kvrouterd_client._protocol.generated.status_pb2_grpc import StatusServiceStub

log = logging.getLogger(__name__)

_NODE_TIMEOUT_S = 2.0
_FIRST_ROUND_S = 5.0
_HEALTH_S = 2.0
# `status` and `doctor` hear of the gateway through these.
_INFORMED_NODES = 3


class Fleet:
    """The engines that the operator listed, by URL with their roles, and those that nodes name."""

    def __init__(
        self,
        index: Index,
        upstream: Upstream,
        listed: Mapping[str, str],
        tenant: str,
    ) -> None:
        self.servers: dict[str, Server] = {}
        # The URLs that are left out, with their tenants.
        self.other_tenants: dict[str, str] = {}
        # Set in a daemon, which tells a few nodes how it fares.
        self.own_status: Callable[[], GatewayStatus] | None = None
        self._index = index
        self._upstream = upstream
        self._listed = listed
        self._tenant = tenant
        # What each node last said, or else why it did not.
        self._listings: dict[str, ListEnginesResponse | str] = {}
        self._node_tasks: dict[str, asyncio.Task[None]] = {}
        self._server_tasks: dict[str, asyncio.Task[None]] = {}
        self._unexamined: set[Server] = set()
        self._informed_nodes: list[str] = []
        self._recipe_failures: dict[bytes, str] = {}
        # The gateway's own requests at each engine, at the last round.
        self._own_requests: dict[Engine, int] = {}

    def engines(self) -> Iterator[Engine]:
        for server in self.servers.values():
            yield from server.engines.values()

    async def start(self) -> None:
        """Returns once every node and engine has been asked, or after a few seconds."""
        spawn(self._index.run())
        deadline_s = asyncio.get_running_loop().time() + _FIRST_ROUND_S
        while asyncio.get_running_loop().time() < deadline_s:
            self._update()
            is_waiting = self._unexamined or self._node_tasks.keys() - self._listings.keys()
            if self._index.has_asked.is_set() and not is_waiting:
                break
            await asyncio.sleep(0.01)
        spawn(self._keep_updating())

    def mark_down(self, server: Server, cause: str) -> None:
        """It gets no requests until it passes a health check."""
        if not server.failure:
            log.warning("engine %s is down: %s", server.url, cause)
        server.failure = cause

    async def _keep_updating(self) -> None:
        while True:
            await asyncio.sleep(POLL_S / 2)
            self._update()

    def _update(self) -> None:
        nodes = self._index.nodes
        for address in nodes.keys() - self._node_tasks.keys():
            self._node_tasks[address] = spawn(self._follow_node(address))
        # A node that answers is kept while no router lists it, so that the routers may all be down.
        for address in self._node_tasks.keys() - nodes.keys():
            if isinstance(self._listings.get(address), str):
                self._node_tasks.pop(address).cancel()
                del self._listings[address]
        listings = {address: each for address, each in self._listings.items() if not isinstance(each, str)}
        self._informed_nodes = sorted(listings)[:_INFORMED_NODES]
        node_by_url = {
            node.engine_url: address for address, node in nodes.items() if address in self._listings
        }
        node_by_url |= {url: address for address, each in listings.items() for url in each.engine_urls}
        wanted = (node_by_url.keys() - {""}) | self._listed.keys()
        for url in wanted - self.servers.keys():
            self.servers[url] = server = Server(url)
            self._unexamined.add(server)
            self._server_tasks[url] = spawn(self._watch(server))
        self.other_tenants = {url: name for url, name in self.other_tenants.items() if url in self.servers}
        for url, server in list(self.servers.items()):
            # An engine outlives its node.
            if url not in wanted and server.failure:
                self._server_tasks.pop(url).cancel()
                self._unexamined.discard(self.servers.pop(url))
            else:
                self._join(server, node_by_url.get(url, ""), listings)
        self._own_requests = {engine: engine.backlog.requests for engine in self.engines()}

    def _join(self, server: Server, node: str, listings: Mapping[str, ListEnginesResponse]) -> None:
        """The probe finds the node of an engine that none names, and until then any connector may be its."""
        node = node or next((each.node for each in server.engines.values() if each.node), "")
        listing = listings.get(node, ListEnginesResponse())
        connectors = [
            connector
            for each in ([listing] if node else listings.values())
            for connector in each.connectors
            if _could_serve(connector.report, server)
        ]
        ours = [each for each in connectors if each.report.tenant == self._tenant]
        if server.url not in self._listed:
            if connectors and not ours:
                self.other_tenants[server.url] = connectors[-1].report.tenant
            elif ours:
                self.other_tenants.pop(server.url, None)
            connectors = ours
        if server.url in self.other_tenants:
            server.engines = {}
            return
        sources = {each.rank: each for each in listing.event_sources if each.engine_url == server.url}
        is_alone = node and len(listing.engine_urls) <= 1
        if is_alone:
            sources |= {each.rank: each for each in listing.event_sources if not each.engine_url}
        ranks = (
            {*sources, *(each.report.rank for each in connectors if is_alone)} or set(server.engines) or {0}
        )
        server.engines = {rank: server.engines.get(rank) or Engine(server, rank) for rank in sorted(ranks)}
        for rank, engine in server.engines.items():
            own = [each for each in connectors if each.report.rank == rank] or connectors
            engine.node = node
            self._take_reports(engine, [each.report for each in own])
            if not own and isinstance(cause := self._listings.get(node), str):
                engine.recipe_failure = f"its node {node} does not say: {cause}"
            source = sources.get(rank)
            engine.event_number = source.number if source else 0
            engine.source_failure = source.failure if source else "its node follows no events"
            own_requests = max(engine.backlog.requests, self._own_requests.get(engine, 0))
            engine.other_requests = (
                max(0, own[0].busy_requests - own_requests) if node and len(own) == 1 else 0
            )

    def _take_reports(self, engine: Engine, reports: list[EngineReport]) -> None:
        engine.candidates = list({each.SerializeToString(): each for each in reports}.values())
        if engine.report not in engine.candidates:
            engine.report = engine.candidates[-1] if engine.candidates else None
        engine.recipe_failure = self.recipe_failure(engine.report)
        # Several engines on one node may differ in their roles alone.
        roles = {each.role for each in engine.candidates}
        engine.role = self._listed.get(engine.server.url) or (roles.pop() if len(roles) == 1 else engine.role)

    def recipe_failure(self, report: EngineReport | None) -> str:
        if not report:
            return "no connector has reported a hash recipe"
        key = report.recipe.SerializeToString()
        if key not in self._recipe_failures:
            try:
                check_recipe(report)
                self._recipe_failures[key] = ""
            except RecipeError as error:
                self._recipe_failures[key] = str(error)
        return self._recipe_failures[key]

    async def _follow_node(self, address: str) -> None:
        while True:
            try:
                await self._keep_listing(address)
            except STREAM_ERRORS as error:
                is_old = (
                    isinstance(error, grpc.aio.AioRpcError) and error.code() is grpc.StatusCode.UNIMPLEMENTED
                )
                self._listings[address] = "it is of an earlier release" if is_old else describe(error)
            await asyncio.sleep(POLL_S)

    async def _keep_listing(self, address: str) -> None:
        async with open_channel(Address.parse(address)) as channel:
            stub = StatusServiceStub(channel)
            while True:
                request = ListEnginesRequest()
                if self.own_status and address in self._informed_nodes:
                    request.gateway.CopyFrom(self.own_status())
                self._listings[address] = await stub.ListEngines(request, timeout=_NODE_TIMEOUT_S)
                await asyncio.sleep(POLL_S)

    async def _watch(self, server: Server) -> None:
        while True:
            try:
                await self._upstream.examine(server)
                if server.failure:
                    log.info("engine %s is up", server.url)
                server.failure = ""
            except EngineError as error:
                self.mark_down(server, str(error))
            self._unexamined.discard(server)
            await asyncio.sleep(_HEALTH_S / 4 if server.failure else _HEALTH_S)


def _could_serve(report: EngineReport, server: Server) -> bool:
    return not (report.served_names and server.models) or not set(server.models).isdisjoint(
        report.served_names
    )
