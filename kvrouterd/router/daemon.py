"""The router daemon: puts the parts together, and takes them apart in reverse."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

from kvrouterd.router import http
from kvrouterd.router.directory import Directory, MemoryDirectory
from kvrouterd.router.queries import Queries
from kvrouterd.router.service import RouterService
from kvrouterd.serving.daemon import background_tasks, new_registry, spawn
from kvrouterd.serving.servers import grpc_server, http_server, tcp_listener
from kvrouterd.serving.settings.schema import RouterSettings
from kvrouterd_client._protocol.generated.router_pb2_grpc import (
    add_RouterServiceServicer_to_server as add_router_service,
)

log = logging.getLogger(__name__)


@asynccontextmanager
async def running_router(settings: RouterSettings) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        directory: Directory
        if settings.index_url != "memory":
            from kvrouterd.router.redis_directory import redis_directory
            from kvrouterd.router.redis_server import Server

            server = Server(settings.index_url, settings.index_password_file, settings.sentinel_password_file)
            stack.push_async_callback(server.close)
            directory = await stack.enter_async_context(redis_directory(server, settings.node_expiry_s))
        else:
            directory = MemoryDirectory()
        registry, queries = new_registry("router"), Queries(directory, settings.weights)
        listener = stack.enter_context(closing(tcp_listener(settings.listen.host, settings.tcp_port)))
        service = RouterService(directory, queries, settings.node_expiry_s, registry, listener)
        for part in (
            background_tasks(),
            grpc_server(settings.listen, {add_router_service: service}, service.ready),
            http_server(settings.http, registry, service.ready, http.routes(queries)),
        ):
            await stack.enter_async_context(part)
        if settings.https:
            await stack.enter_async_context(
                http_server(settings.https, registry, service.ready, http.routes(queries), tls=True)
            )
        stack.callback(service.begin_stop)
        spawn(service.warm_up())
        log.info(
            "router listening: gRPC on %s, HTTP on %s, TCP on port %d",
            settings.listen,
            settings.http,
            listener.port,
        )
        yield
