"""The node daemon: puts the parts together, and takes them apart in reverse."""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace

from kvrouterd.node.allocations import Allocations
from kvrouterd.node.context import NodeContext
from kvrouterd.node.control import ControlService
from kvrouterd.node.engine_events import EngineCache, EngineEventSettings
from kvrouterd.node.fetcher import Fetcher
from kvrouterd.node.fleet import Fleet
from kvrouterd.node.inventory import Inventory
from kvrouterd.node.locator import Locator
from kvrouterd.node.recovery import recover
from kvrouterd.node.routers import Routers
from kvrouterd.node.services import Services
from kvrouterd.node.session import EngineService
from kvrouterd.node.signals import signal_server
from kvrouterd.node.source import PeerService
from kvrouterd.node.status import StatusService
from kvrouterd.pools.pools import open_pools
from kvrouterd.serving.daemon import background_tasks, spawn
from kvrouterd.serving.servers import grpc_server, http_server
from kvrouterd.settings.schema import NodeSettings
from kvrouterd.transport.ucx import Transport
from kvrouterd_client._proto import router_pb2
from kvrouterd_client._proto.control_pb2_grpc import (
    add_ControlServiceServicer_to_server as add_control_service,
)
from kvrouterd_client._proto.engine_pb2_grpc import add_EngineServiceServicer_to_server as add_engine_service
from kvrouterd_client._proto.peer_pb2_grpc import add_PeerServiceServicer_to_server as add_peer_service
from kvrouterd_client._proto.status_pb2_grpc import add_StatusServiceServicer_to_server as add_status_service

log = logging.getLogger(__name__)


@asynccontextmanager
async def running_node(settings: NodeSettings) -> AsyncIterator[None]:
    incarnation = 1 + secrets.randbelow((1 << 64) - 1)
    async with AsyncExitStack() as stack:
        pools = stack.enter_context(
            open_pools(
                settings.state_dir,
                settings.host_pool_bytes,
                settings.gpu_pool_bytes,
                settings.disk_pool_bytes,
                incarnation,
                settings.start_empty,
                settings.release_on_stop,
            )
        )
        transport = Transport(loopback_only=settings.listen.is_loopback)
        stack.callback(transport.close)
        if settings.require_rdma:
            transport.require_rdma()
        if settings.needs_cuda:
            transport.require_cuda()
        for memory in (pools.host.pages, *(device.memory for device in pools.devices)):
            transport.register(memory)
        await stack.enter_async_context(background_tasks())
        node = NodeContext(incarnation, pools, transport, settings.eviction, settings.quota_bytes)
        allocations = Allocations(node)
        recover(node, allocations, settings.verify_checksums)
        routers, engine = Routers(settings.routers), None
        identity = router_pb2.Node(
            incarnation=incarnation,
            address=str(settings.advertise),
            host=settings.host,
            zone=settings.zone,
            engine_url=settings.engine_url,
            engine_model=settings.engine_model,
        )
        if settings.engine_events:
            events = EngineEventSettings(
                settings.engine_events, settings.engine_events_bind, settings.engine, settings.engine_model
            )
            engine = stack.enter_context(closing(EngineCache(node, events)))
        fetcher = Fetcher(node, settings.span_gaps)
        node.metrics.watch_peers(fetcher.transports)
        inventory = Inventory(node, identity, engine)
        status = StatusService(node, identity.address, fetcher, routers, inventory)
        locator = Locator(routers, identity, node.metrics)
        signals = stack.enter_context(signal_server(settings.state_dir))
        services = Services(node, fetcher, locator, allocations)
        engines = EngineService(services, signals, settings.verify_checksums)
        control = ControlService(services, Fleet(node, routers, locator, identity.address))
        if settings.client_listen:
            remote = {add_engine_service: replace(engines, streams_only=True), add_control_service: control}
            await stack.enter_async_context(grpc_server(settings.client_listen, remote))
        for part in (
            grpc_server(
                settings.listen,
                {
                    add_peer_service: PeerService(node),
                    add_control_service: control,
                    add_status_service: status,
                },
            ),
            grpc_server(settings.socket, {add_engine_service: engines, add_control_service: control}),
            http_server(settings.http, node.metrics.registry),
        ):
            await stack.enter_async_context(part)
        spawn(routers.follow(inventory.report_to))
        if engine:
            spawn(engine.run())
        log.info(
            "node ready: engines on unix:%s, peers on %s, HTTP on %s, host pool of %d bytes, UCX %s, %s",
            *(settings.socket, settings.listen, settings.http, settings.host_pool_bytes, transport.version),
            "routers " + ", ".join(map(str, settings.routers))
            if settings.routers
            else "no router (a local cache)",
        )
        yield
