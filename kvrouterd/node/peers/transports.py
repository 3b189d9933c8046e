"""Chooses a new link's transport, and exchanges the greetings that set it up."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from typing import Any, NamedTuple

import grpc

from kvrouterd.errors import StartupError
from kvrouterd.node.peers import protocol
from kvrouterd.serving import security
from kvrouterd.serving.streams import StreamError, check_version, read
from kvrouterd.transport.interface import Endpoint, TransportError
from kvrouterd.transport.pinned_buffers import PinnedBuffers
from kvrouterd.transport.tcp.connections import Listener, NotAdmittedError, dial
from kvrouterd.transport.tcp.endpoint import TcpEndpoint
from kvrouterd.transport.tcp.frames import PoolFile
from kvrouterd.transport.ucx import Transport
from kvrouterd_client._protocol.generated import peer_pb2, peer_pb2_grpc
from kvrouterd_client._protocol.wire import PROTOCOL_VERSION

_PLAINTEXT_REFUSAL = (
    "one end lacks --transport tcp, and UCX would send pages as plain text: "
    "give it to both, or --allow-plaintext-pages to the one that has it"
)


class TcpOffer(NamedTuple):
    """Where a node takes TCP links, and what it sends from."""

    listener: Listener
    pool: PoolFile


class Dialled(NamedTuple):
    """A link, at the reader."""

    call: Any
    endpoint: Endpoint
    pull_tag: int


class Accepted(NamedTuple):
    """A link, at the owner."""

    endpoint: Endpoint
    pull_tag: int
    # With RDMA, what scattered pages must be packed in.
    pinned_buffers: PinnedBuffers | None = None


class Transports:
    """A link uses TCP if both ends offer it, and otherwise UCX, which starts when it is first needed."""

    def __init__(
        self,
        incarnation: int,
        start_ucx: Callable[[], Awaitable[Transport]] | None,
        *,
        prefers_tcp: bool = False,
        tcp_offer: TcpOffer | None = None,
    ) -> None:
        """Without `start_ucx`, it refuses links that would need UCX."""
        self.tcp_offer = tcp_offer
        self._incarnation = incarnation
        self._start_ucx = start_ucx
        self._prefers_tcp = prefers_tcp
        self._ucx: asyncio.Future[Transport] | None = None

    @property
    def nics(self) -> list[str]:
        """Those of UCX, if it runs. The kernel picks a TCP link's by its routes."""
        return self._running_ucx.nics if self._running_ucx else []

    @property
    def network_failure(self) -> str:
        return self._running_ucx.network_failure if self._running_ucx else ""

    @property
    def _running_ucx(self) -> Transport | None:
        return self._ucx.result() if self._ucx and self._ucx.done() and not self._ucx.exception() else None

    async def ucx(self) -> Transport:
        """Raises StartupError if it cannot start, now and from then on."""
        if not self._start_ucx:
            raise StartupError(_PLAINTEXT_REFUSAL)
        self._ucx = self._ucx or asyncio.ensure_future(self._start_ucx())
        return await asyncio.shield(self._ucx)

    async def dial(
        self,
        channel: Any,
        host: str,
        incarnation: int | None,
        is_express: bool,
        on_step: Callable[[str], None],
    ) -> Dialled:
        """The reader's side. `on_step` is told what to check if the link gets no further, or nothing."""
        stub = peer_pb2_grpc.PeerServiceStub(channel)
        ours = self._greeting()
        ours.express = is_express
        ours.over_tcp = self._prefers_tcp and await _offers_tcp(stub)
        if not ours.over_tcp:
            ucx = await self._ucx_for_link()
            worker = ucx.express("receiver") if is_express else ucx.receiver
            ours.ucx_address = worker.address
            ours.takes_long_segments = ucx.has_long_segments and not is_express
        call = stub.Link()
        await call.write(peer_pb2.LinkRequest(greeting=ours))
        theirs = (await read(call)).greeting
        if incarnation not in (None, theirs.incarnation):
            raise StreamError("it has restarted since the router heard from it")
        check_version(theirs.protocol_version)
        if not ours.over_tcp:
            on_step(
                "gRPC works, but UCX does not: check UCX_NET_DEVICES, and open UCX_TCP_PORT_RANGE both ways"
            )
            return Dialled(call, protocol.connect(worker, theirs), theirs.pull_tag)
        on_step(f"gRPC works, but its --tcp-port does not: check that port {theirs.tcp_port} is open")
        try:
            connection = await dial(host, theirs.tcp_port, theirs.tcp_key, security.tls_client())
        except TransportError as error:
            if isinstance(error, NotAdmittedError):
                on_step("")
            raise StreamError(str(error)) from None
        on_step("")
        return Dialled(call, TcpEndpoint(connection, None), theirs.pull_tag)

    @asynccontextmanager
    async def accept(self, context: Any, theirs: peer_pb2.Greeting) -> AsyncIterator[Accepted]:
        """The owner's side. It closes the endpoint at the exit."""
        check_version(theirs.protocol_version)
        ours = self._greeting()
        ours.pull_tag = secrets.randbits(63)
        endpoint: Endpoint
        if not theirs.over_tcp:
            ucx = await self._ucx_for_link()
            worker = ucx.sender_for(theirs.express, theirs.takes_long_segments)
            ours.ucx_address = worker.address
            with closing(protocol.connect(worker, theirs)) as endpoint:
                await context.write(peer_pb2.LinkResponse(greeting=ours))
                yield Accepted(endpoint, ours.pull_tag, ucx.pinned_buffers)
            return
        if not self.tcp_offer:
            raise ValueError("this node does not have --transport tcp")
        ours.tcp_port = self.tcp_offer.listener.port
        with self.tcp_offer.listener.expecting() as (ours.tcp_key, arrival):
            await context.write(peer_pb2.LinkResponse(greeting=ours))
            if not (await asyncio.wait([arrival], timeout=2 * protocol.STALL_S))[0]:
                raise StreamError(f"the reader did not connect to port {ours.tcp_port}")
            with closing(TcpEndpoint(arrival.result(), self.tcp_offer.pool)) as endpoint:
                yield Accepted(endpoint, ours.pull_tag)

    def _greeting(self) -> peer_pb2.Greeting:
        return peer_pb2.Greeting(protocol_version=PROTOCOL_VERSION, incarnation=self._incarnation)

    async def _ucx_for_link(self) -> Transport:
        try:
            return await self.ucx()
        except StartupError as error:
            raise ValueError(str(error)) from None


async def _offers_tcp(stub: Any) -> bool:
    try:
        return bool((await stub.ListTransports(peer_pb2.ListTransportsRequest())).tcp)
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:  # An earlier release.
            return False
        raise
