"""Starts the transports that a node's settings ask for."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

from kvrouterd.node.peers.transports import TcpOffer, Transports
from kvrouterd.pools.pools import Pools
from kvrouterd.serving.servers import tcp_listener
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd.transport.pace import Pace
from kvrouterd.transport.tcp.frames import PoolFile
from kvrouterd.transport.ucx import Transport, load_library
from kvrouterd_client._protocol.pool_file import HEADER_BYTES

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_transports(
    settings: NodeSettings, pools: Pools, pace: Pace, incarnation: int
) -> AsyncIterator[Transports]:
    with ExitStack() as stack:

        async def start_ucx() -> Transport:
            if settings.transport == "tcp":
                log.info("starting UCX, for a peer that does not have --transport tcp")
                await asyncio.to_thread(
                    load_library, settings.listen.is_loopback, settings.memory_pools_bytes
                )
            transport = stack.enter_context(
                closing(Transport(settings.listen.is_loopback, settings.memory_pools_bytes, pace))
            )
            if settings.require_rdma:
                transport.require_rdma()
            if settings.needs_cuda:
                transport.require_cuda()
            for pool in (pools.host.pages, *(device.memory for device in pools.devices)):
                transport.register(pool)
            return transport

        if settings.transport == "ucx":
            transports = Transports(incarnation, start_ucx)
            await transports.ucx()
        else:
            file = stack.enter_context(pools.host.path.open("rb", buffering=0))
            listener = stack.enter_context(closing(tcp_listener(settings.listen.host, settings.tcp_port)))
            offer = TcpOffer(listener, PoolFile(pools.host.pages, file.fileno(), HEADER_BYTES))
            fallback = start_ucx if settings.may_use_ucx else None
            transports = Transports(incarnation, fallback, prefers_tcp=True, tcp_offer=offer)
        yield transports
