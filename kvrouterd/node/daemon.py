"""The node daemon: puts the parts together, and takes them apart in reverse."""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial

from kvrouterd.node.control.fleet import Fleet
from kvrouterd.node.control.service import ControlService
from kvrouterd.node.engine.commands import Commands
from kvrouterd.node.engine.handoff import Handoffs
from kvrouterd.node.engine.lookup import Lookups
from kvrouterd.node.engine.session import EngineService
from kvrouterd.node.engine.signals import signal_server
from kvrouterd.node.faults import Faults
from kvrouterd.node.load.driver import Loads
from kvrouterd.node.load.finder import OwnerFinder
from kvrouterd.node.memory.allocations import Allocations
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.metrics import MemoryCollector
from kvrouterd.node.memory.recovery import recover, save_ranks
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.objects.metrics import ObjectCollector
from kvrouterd.node.peers.links import Links
from kvrouterd.node.peers.owner import PeerService
from kvrouterd.node.peers.pulls import PullPlanner
from kvrouterd.node.peers.reader import LinkToOwner
from kvrouterd.node.peers.startup import open_transports
from kvrouterd.node.routing.event_sources import EventSources
from kvrouterd.node.routing.inventory import Inventory
from kvrouterd.node.routing.journal import Journals
from kvrouterd.node.routing.locator import Locator
from kvrouterd.node.routing.owners import OBJECT_STORE
from kvrouterd.node.status import StatusService
from kvrouterd.pools.objects import check_installed
from kvrouterd.pools.pools import open_pools
from kvrouterd.pools.topology import describe_devices
from kvrouterd.serving.daemon import background_tasks, spawn
from kvrouterd.serving.routers import Routers
from kvrouterd.serving.servers import grpc_server, http_server
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd.transport.pace import Pace
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.generated.control_pb2_grpc import (
    add_ControlServiceServicer_to_server as add_control_service,
)
from kvrouterd_client._protocol.generated.engine_pb2_grpc import (
    add_EngineServiceServicer_to_server as add_engine_service,
)
from kvrouterd_client._protocol.generated.peer_pb2_grpc import (
    add_PeerServiceServicer_to_server as add_peer_service,
)
from kvrouterd_client._protocol.generated.status_pb2 import ListEnginesResponse
from kvrouterd_client._protocol.generated.status_pb2_grpc import (
    add_StatusServiceServicer_to_server as add_status_service,
)

log = logging.getLogger(__name__)


@asynccontextmanager
async def running_node(settings: NodeSettings) -> AsyncIterator[None]:
    incarnation = 1 + secrets.randbelow(OBJECT_STORE - 1)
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
                settings.numa_node,
            )
        )
        pace = Pace()
        transports = await stack.enter_async_context(open_transports(settings, pools, pace, incarnation))
        await stack.enter_async_context(background_tasks())

        metrics = NodeMetrics()
        journals = Journals()
        memory = Memory(pools, settings.eviction, settings.quota_bytes, journals.record)
        metrics.registry.register(MemoryCollector(memory))
        allocations = Allocations(memory, incarnation)
        metrics.allocated_bytes.set_function(allocations.size_bytes)
        recover(memory, metrics, allocations, settings.verify_checksums)
        stack.callback(save_ranks, memory)

        routers = Routers(settings.routers)
        identity = router_pb2.Node(
            incarnation=incarnation,
            address=str(settings.advertise),
            host=settings.host,
            zone=settings.zone,
            engine_url=next(iter(settings.engine_urls), ""),
            engine_model=settings.engine_model,
        )
        event_sources = stack.enter_context(closing(EventSources(settings, journals, metrics)))
        inventory = Inventory(memory, journals, metrics, identity, event_sources)
        locator = Locator(routers, identity, metrics)

        objects = None
        if settings.object_store_url:
            check_installed()
            from kvrouterd.node.objects.tier import open_object_tier

            objects = await stack.enter_async_context(open_object_tier(settings, memory, metrics))
            locator.stored, memory.on_reuse = objects.catalog.owners, objects.writer.offer
        metrics.registry.register(ObjectCollector(objects))

        links = Links(partial(LinkToOwner, transports, metrics), pace, objects.link if objects else None)
        metrics.watch_peers(lambda: (link.transports or "" for link in links.live()))
        planner = PullPlanner(pools, pace, settings.span_gaps)
        loads = Loads(memory, links, planner, OwnerFinder(memory, locator, links), metrics)

        lookups = Lookups(memory, locator, metrics)
        open_commands = partial(
            Commands, memory, allocations, loads, lookups, Handoffs(locator, links), journals, metrics
        )
        signals = stack.enter_context(signal_server(settings.state_dir))
        engines = EngineService(
            open_commands, incarnation, pools, metrics, signals, settings.verify_checksums
        )
        faults = Faults(settings, pools, transports, objects.failures if objects else tuple)
        status = StatusService(
            metrics,
            memory,
            journals.connectors,
            faults,
            identity.address,
            links,
            routers,
            inventory,
            lambda: describe_devices(transports.nics, settings.gpu_pool_bytes),
            pools.host.numa_nodes,
            lambda: ListEnginesResponse(
                engine_urls=settings.engine_urls,
                connectors=journals.connectors.listed(),
                event_sources=event_sources.listed(),
                drained=memory.is_drained,
            ),
        )
        fleet = Fleet(memory, routers, locator, identity.address)
        control = ControlService(memory, loads, locator, fleet, status.namespaces, journals.wake, objects)
        for_operators = {add_control_service: control, add_status_service: status}
        if settings.client_listen:
            remote = {add_engine_service: replace(engines, streams_only=True), **for_operators}
            await stack.enter_async_context(grpc_server(settings.client_listen, remote))
        for part in (
            grpc_server(
                settings.listen,
                {
                    add_peer_service: PeerService(memory, transports, pace, metrics, incarnation),
                    **for_operators,
                },
            ),
            grpc_server(settings.socket, {add_engine_service: engines, **for_operators}),
        ):
            await stack.enter_async_context(part)
        faults.watch_files()
        for problem in faults.problems():
            log.warning("%s. %s", problem.what, problem.fix)
        await stack.enter_async_context(http_server(settings.http, metrics.registry, fault=faults.lost_file))
        spawn(routers.follow(inventory.report_to))
        log.info(
            "node ready: engines on unix:%s, peers on %s, HTTP on %s, host pool of %d bytes, %s, %s",
            *(settings.socket, settings.listen, settings.http, settings.host_pool_bytes),
            f"TCP links on port {offer.listener.port}"
            if (offer := transports.tcp_offer)
            else f"UCX {(await transports.ucx()).version}",
            "routers " + ", ".join(map(str, settings.routers))
            if settings.routers
            else "no router (a local cache)",
        )
        yield
