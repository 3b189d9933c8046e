"""Finds the engines, and keeps asking their nodes about them and watching their health."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping

import grpc

from kvrouterd.gateway.engine import Engine, Server
from kvrouterd.gateway.index import POLL_S, Index
from kvrouterd.gateway.joining import join, learn_tenant
from kvrouterd.gateway.upstream import EngineError, Upstream
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.streams import STREAM_ERRORS, describe, open_channel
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
        # The gateway's own requests at each engine, at the last round.
        self._own_requests: dict[Engine, int] = {}

    def engines(self) -> Iterator[Engine]:
        """Those that it may use: the listed ones, and its own tenant's."""
        for server in self.servers.values():
            if server.tenant == self._tenant or server.url in self._listed:
                yield from server.engines.values()

    def undecided_engines(self) -> Iterator[Engine]:
        """Those that only a probe can show to be its tenant's."""
        for server in self.servers.values():
            if server.tenant is None and server.url not in self._listed:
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
        # It may come back as another's.
        server.probed_tenant = None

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
        urls_by_node = {
            address: [node.engine_url] for address, node in nodes.items() if address in self._listings
        }
        urls_by_node |= {address: list(each.engine_urls) for address, each in listings.items()}
        nodes_by_url: dict[str, list[str]] = {}
        for address, urls in urls_by_node.items():
            for url in filter(None, urls):
                nodes_by_url.setdefault(url, []).append(address)
        wanted = nodes_by_url.keys() | self._listed.keys()
        for url in wanted - self.servers.keys():
            self.servers[url] = server = Server(url)
            self._unexamined.add(server)
            self._server_tasks[url] = spawn(self._watch(server))
        for url, server in list(self.servers.items()):
            # An engine outlives its node.
            if url not in wanted and server.failure:
                self._server_tasks.pop(url).cancel()
                self._unexamined.discard(self.servers.pop(url))
            else:
                self._join(server, nodes_by_url.get(url, []), listings)
        self._own_requests = {engine: engine.backlog.requests for engine in self.engines()}

    def _join(self, server: Server, nodes: list[str], listings: Mapping[str, ListEnginesResponse]) -> None:
        """The probe finds the node of an engine that none names, and until then any connector may be its."""
        nodes = nodes or [each.node for each in server.engines.values() if each.node]
        own = {node: listings[node] for node in nodes if node in listings}
        join(server, own if nodes else listings, bool(nodes), self._own_requests)
        learn_tenant(server, own, self._tenant)
        for engine in server.engines.values():
            engine.role = self._listed.get(server.url) or engine.role
            engine.node = engine.node or next(iter(nodes), "")
            if not engine.report and isinstance(cause := self._listings.get(engine.node), str):
                engine.recipe_failure = f"its node {engine.node} does not say: {cause}"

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
