"""The reader's end of a link: asks the owner for pages, and receives them into the pool."""

import logging
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from kvrouterd.node import peer_link
from kvrouterd.node.context import NodeContext
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.streams import (
    STREAM_ERRORS,
    Outbox,
    StreamError,
    describe,
    open_channel,
    read,
    until_first_ends,
)
from kvrouterd.transport.worker import Endpoint
from kvrouterd_client._proto import common_pb2, peer_pb2, peer_pb2_grpc
from kvrouterd_client._wire import Bytes

log = logging.getLogger(__name__)

Notice = peer_pb2.Suspect | common_pb2.Settlement


@dataclass(eq=False, slots=True)
class Request:
    pull: peer_pb2.Pull
    buffers: Sequence[Bytes]
    size_bytes: int
    # Called once, when nothing can write the buffers any more. None means that the link failed.
    on_done: Callable[[peer_pb2.Pulled | None], None]


class OwnerLink:
    """Lasts until its first error or stall. Then every request on it fails, and their loads try again."""

    def __init__(self, node: NodeContext, incarnation: int, address: str, is_express: bool) -> None:
        self.incarnation, self.address, self.is_express = incarnation, address, is_express
        self.failure: str | None = None
        self.transports: str | None = None
        self.watchdog = peer_link.Watchdog(
            peer_link.STALL_S, lambda: self._endpoint.progressed_at_s if self._endpoint else 0.0
        )
        self._node = node
        self._endpoint: Endpoint | None = None
        self._outbox: Outbox[Notice] = Outbox(max_items=1)
        self._unposted: deque[Request] = deque()
        self._pull_tag = 0
        self.in_flight_bytes = 0
        # Tags are matched across all of a worker's endpoints, so each link starts at a random one.
        self._next_tag = secrets.randbits(63)
        self._task = spawn(self._run())

    def request(self, request: Request) -> None:
        self.watchdog.began()
        self.in_flight_bytes += request.size_bytes
        if self._endpoint:
            self._post(self._endpoint, request)
        else:
            self._unposted.append(request)

    def notify(self, notice: Notice) -> None:
        """Best effort: a notice is lost with its link."""
        self._outbox.put(notice)

    def fail(self, cause: str) -> None:
        if self.failure:
            return
        self.failure = f"peer {self.address}: {cause}"
        if self.watchdog.in_flight:
            log.warning("%s", self.failure)
            self._node.metrics.peer_failures.inc()
        self._task.cancel()
        if self._endpoint:
            self._endpoint.close()
        while self._unposted:
            self._settle(self._unposted.popleft(), None)

    async def _run(self) -> None:
        try:
            async with open_channel(Address.parse(self.address)) as channel:
                call = peer_pb2_grpc.PeerServiceStub(channel).Link()
                await until_first_ends(self._converse(call), self.watchdog.watch())
        except STREAM_ERRORS as error:
            self.fail(describe(error))
        finally:
            self.fail("the link was closed")

    async def _converse(self, call: Any) -> None:
        transport = self._node.transport
        worker = transport.express("receiver") if self.is_express else transport.receiver
        ours = peer_link.greeting(self._node.incarnation, worker)
        ours.express = self.is_express
        ours.takes_long_segments = transport.has_long_segments and not self.is_express
        await call.write(peer_pb2.LinkRequest(greeting=ours))
        theirs = (await read(call)).greeting
        if theirs.incarnation != self.incarnation:
            raise StreamError("it has restarted since the router heard from it")
        self._endpoint, self._pull_tag = peer_link.connect(worker, theirs), theirs.pull_tag
        self.transports = self._endpoint.transports
        log.info("linked to peer %s over %s", self.address, self.transports)
        while self._unposted:
            self._post(self._endpoint, self._unposted.popleft())
        await until_first_ends(read(call), self._outbox.pump(lambda notices: _write(call, notices)))

    def _post(self, endpoint: Endpoint, request: Request) -> None:
        pull = request.pull
        pull.first_tag = first_tag = self._next_tag
        self._next_tag += 1 + len(request.buffers)
        # The owner gets to work while the receives are posted, which is still before UCX reads any answer.
        # A frozen owner's socket takes pulls too, so sending one is no progress.
        endpoint.send([peer_link.frame(pull)], self._pull_tag, self._check, is_progress=False)
        framed = peer_link.frame_buffer(sum(pull.message_pages))

        def on_received(error: str | None) -> None:
            answer = None
            try:
                answer = None if error else peer_pb2.Pulled.FromString(peer_link.unframe(framed))
            except DecodeError:
                error = "it sent a malformed answer"
            self._check(error)
            self._settle(request, None if self.failure else answer)

        endpoint.receive([framed, *request.buffers], first_tag, on_received)

    def _check(self, error: str | None) -> None:
        if error:
            self.fail(error)

    def _settle(self, request: Request, answer: peer_pb2.Pulled | None) -> None:
        self.watchdog.ended()
        self.in_flight_bytes -= request.size_bytes
        request.on_done(answer)


async def _write(call: Any, notices: list[Notice]) -> None:
    await call.write(
        peer_pb2.LinkRequest(
            suspects=[notice for notice in notices if isinstance(notice, peer_pb2.Suspect)],
            settlements=[notice for notice in notices if isinstance(notice, common_pb2.Settlement)],
        )
    )
