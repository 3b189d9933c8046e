"""The reader's end of a link: asks the owner for pages, and receives them into the pool."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.peers import protocol
from kvrouterd.node.peers.transports import Transports
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.streams import (
    STREAM_ERRORS,
    Outbox,
    describe,
    open_channel,
    read,
    until_first_ends,
)
from kvrouterd.transport.interface import Endpoint, frame, unframe
from kvrouterd_client._protocol import tracing
from kvrouterd_client._protocol.generated import common_pb2, peer_pb2
from kvrouterd_client._protocol.spans import NO_SPAN, Span
from kvrouterd_client._protocol.wire import Bytes

log = logging.getLogger(__name__)

# A link holds sockets at both ends, and with RDMA pinned memory, so one that is not used is closed.
_IDLE_S = 300.0

Notice = peer_pb2.Suspect | common_pb2.Settlement


@dataclass(eq=False, slots=True)
class Request:
    """A pull, and the buffers that its messages land in."""

    pull: peer_pb2.Pull
    buffers: Sequence[Bytes]
    size_bytes: int
    # The checksums that each page has.
    bands: int
    # Called once, when nothing can write the buffers any more. None means that the link failed.
    on_done: Callable[[peer_pb2.Pulled | None], None]
    span: Span = NO_SPAN


class Source(Protocol):
    """What a load needs of the link to an owner: a peer, or the object store."""

    incarnation: int
    address: str
    transports: str | None
    in_flight_bytes: int

    @property
    def failure(self) -> str | None: ...

    @property
    def quiet_s(self) -> float: ...

    def request(self, request: Request) -> None: ...

    def notify(self, notice: Notice) -> None: ...

    def fail(self, cause: str) -> None: ...


class LinkToOwner:
    """A reader's link to one owner.

    It lasts until its first error or stall. Then every request on it fails, and their loads try again.
    """

    def __init__(
        self,
        transports: Transports,
        metrics: NodeMetrics,
        incarnation: int,
        address: str,
        is_express: bool,
        on_end: Callable[["LinkToOwner"], None],
    ) -> None:
        self.incarnation = incarnation
        self.address = address
        self.is_express = is_express
        self.failure: str | None = None
        self.transports: str | None = None
        self._watchdog = protocol.Watchdog(protocol.STALL_S, self._progressed_at_s)
        self._transports = transports
        self._metrics = metrics
        # What to check if the link fails before the owner has sent anything on it.
        self._advice = ""
        self._on_end = on_end
        self._was_used = True
        self._endpoint: Endpoint | None = None
        self._outbox: Outbox[Notice] = Outbox(max_items=1)
        self._unposted: deque[Request] = deque()
        self._pull_tag = 0
        self.in_flight_bytes = 0
        # Tags are matched across all of a worker's endpoints, so each link starts at a random one.
        self._next_tag = secrets.randbits(63)
        self._task = spawn(self._run())

    @property
    def quiet_s(self) -> float:
        return self._watchdog.quiet_s

    def _progressed_at_s(self) -> float:
        """The greeting is progress too, so that setting up takes nothing from the first pull's time."""
        return max(self._endpoint.opened_at_s, self._endpoint.progressed_at_s) if self._endpoint else 0.0

    def request(self, request: Request) -> None:
        self._was_used = True
        self._watchdog.began()
        self.in_flight_bytes += request.size_bytes
        if self._endpoint:
            self._post(self._endpoint, request)
        else:
            self._unposted.append(request)

    def notify(self, notice: Notice) -> None:
        """Best effort: a notice is lost with its link."""
        self._was_used = True
        self._outbox.put(notice)

    def fail(self, cause: str) -> None:
        if self.failure:
            return
        self.failure = f"peer {self.address}: {cause}"
        if self._advice and not (self._endpoint and self._endpoint.progressed_at_s):
            self.failure += f" ({self._advice})"
        if self._watchdog.in_flight:
            log.warning("%s", self.failure)
            self._metrics.peer_failures.inc()
        self._on_end(self)
        self._task.cancel()
        if self._endpoint:
            self._endpoint.close()
        while self._unposted:
            self._settle(self._unposted.popleft(), None)

    async def _run(self) -> None:
        try:
            address = Address.parse(self.address)
            async with open_channel(address) as channel:
                conversation = self._converse(channel, address.host)
                await until_first_ends(conversation, self._watchdog.watch(), self._until_idle())
        except STREAM_ERRORS as error:
            self.fail(describe(error))
        finally:
            self.fail("the link was closed")

    async def _until_idle(self) -> None:
        while self._was_used or self._watchdog.in_flight:
            self._was_used = False
            await asyncio.sleep(_IDLE_S)

    async def _converse(self, channel: Any, host: str) -> None:
        call, self._endpoint, self._pull_tag = await self._transports.dial(
            channel, host, self.incarnation, self.is_express, partial(setattr, self, "_advice")
        )
        self.transports = self._endpoint.transports
        log.info("linked to peer %s over %s", self.address, self.transports)
        while self._unposted:
            self._post(self._endpoint, self._unposted.popleft())
        await until_first_ends(read(call), self._outbox.pump(lambda notices: _write(call, notices)))

    def _post(self, endpoint: Endpoint, request: Request) -> None:
        pull = request.pull
        pull.first_tag = first_tag = self._next_tag
        self._next_tag += 1 + len(request.buffers)
        if pull.traceparent:
            request.span = tracing.span_under(pull.traceparent, "node.wire", "client")
            request.span.set(peer=self.address, transport=endpoint.transports, asked_bytes=request.size_bytes)
            pull.traceparent = request.span.traceparent
        # The owner gets to work while the receives are posted, which is still before any answer is read.
        # A frozen owner's socket takes pulls too, so sending one is no progress.
        endpoint.send([frame(pull)], self._pull_tag, self._check, is_progress=False)
        framed = protocol.frame_buffer(sum(pull.message_pages))

        def on_received(error: str | None) -> None:
            answer = None
            try:
                answer = None if error else peer_pb2.Pulled.FromString(unframe(framed))
            except DecodeError:
                error = "it sent a malformed answer"
            if answer and not _is_well_formed(answer, request):
                error = "it sent a malformed answer"
            self._check(error)
            self._settle(request, None if self.failure else answer)

        endpoint.receive([framed, *request.buffers], first_tag, on_received)

    def _check(self, error: str | None) -> None:
        if error:
            self.fail(error)

    def _settle(self, request: Request, answer: peer_pb2.Pulled | None) -> None:
        self._watchdog.ended()
        self.in_flight_bytes -= request.size_bytes
        if request.span.is_recording:
            request.span.end("ok" if answer else "unavailable", pages=answer.pages if answer else 0)
        request.on_done(answer)


def _is_well_formed(answer: peer_pb2.Pulled, request: Request) -> bool:
    pages = sum(request.pull.message_pages)
    places = set(answer.places)
    return (
        answer.pages <= pages
        and len(answer.checksums) == 8 * answer.pages * request.bands
        and len(places) == len(answer.places) in (0, answer.pages)
        and max(places, default=0) < pages + sum(request.pull.spare_pages)
    )


async def _write(call: Any, notices: list[Notice]) -> None:
    await call.write(
        peer_pb2.LinkRequest(
            suspects=[notice for notice in notices if isinstance(notice, peer_pb2.Suspect)],
            settlements=[notice for notice in notices if isinstance(notice, common_pb2.Settlement)],
        )
    )
