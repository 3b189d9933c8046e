"""The reader's end of a link: posts receives into the pool, then asks the owner to send."""

import logging
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
from kvrouterd.transport.ucx import Endpoint
from kvrouterd_client._proto import common_pb2, peer_pb2, peer_pb2_grpc
from kvrouterd_client._wire import Bytes

log = logging.getLogger(__name__)

Notice = peer_pb2.Suspect | common_pb2.Settlement


@dataclass(eq=False)
class Request:
    pull: peer_pb2.Pull
    buffers: Sequence[Bytes]
    # Called once, when nothing can write the buffers any more. None means that the link failed.
    on_done: Callable[[peer_pb2.Pulled | None], None]
    answer: peer_pb2.Pulled | None = None
    receiving: bool = False


class OwnerLink:
    """Lasts until its first error or stall. Then every request on it fails, and their loads try again."""

    def __init__(self, node: NodeContext, incarnation: int, address: str) -> None:
        self.incarnation, self.address = incarnation, address
        self.failure: str | None = None
        self.transports: str | None = None
        self.watchdog = peer_link.Watchdog(
            peer_link.STALL_S, lambda: self._endpoint.progressed_at_s if self._endpoint else 0.0
        )
        self._node = node
        self._endpoint: Endpoint | None = None
        self._outbox: Outbox[peer_pb2.Pull | Notice] = Outbox(max_items=1)
        self._unanswered: deque[Request] = deque()
        # Tags are matched across all of a worker's endpoints, so each link starts at a random one.
        self._next_tag = secrets.randbits(63)
        self._task = spawn(self._run())

    def request(self, request: Request) -> None:
        self.watchdog.began()
        self._unanswered.append(request)
        if self._endpoint:
            self._post(self._endpoint, request)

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
        while self._unanswered:
            self._settle(self._unanswered.popleft())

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
        worker = self._node.transport.receiver
        await call.write(peer_pb2.LinkRequest(greeting=peer_link.greeting(self._node.incarnation, worker)))
        theirs = (await read(call)).greeting
        if theirs.incarnation != self.incarnation:
            raise StreamError("it has restarted since the router heard from it")
        self._endpoint = peer_link.connect(worker, theirs)
        self.transports = self._endpoint.transports()
        log.info("linked to peer %s over %s", self.address, self.transports)
        for request in self._unanswered:
            self._post(self._endpoint, request)
        await until_first_ends(self._read_answers(call), self._outbox.pump(lambda items: _write(call, items)))

    async def _read_answers(self, call: Any) -> None:
        while True:
            for answer in (await read(call)).pulled:
                if not self._unanswered:
                    raise StreamError("an answer came without a request")
                request = self._unanswered.popleft()
                request.answer = answer
                self._settle(request)

    def _post(self, endpoint: Endpoint, request: Request) -> None:
        def on_received(error: str | None) -> None:
            if error:
                self.fail(error)
            request.receiving = False
            if request.answer is not None or self.failure:
                self._settle(request)

        request.receiving = True
        request.pull.first_tag = self._next_tag
        self._next_tag += len(request.buffers)
        endpoint.receive(request.buffers, request.pull.first_tag, on_received)
        self._outbox.put(request.pull)

    def _settle(self, request: Request) -> None:
        if not request.receiving:
            self.watchdog.ended()
            request.on_done(None if self.failure else request.answer)


async def _write(call: Any, items: list[peer_pb2.Pull | Notice]) -> None:
    await call.write(
        peer_pb2.LinkRequest(
            pulls=[item for item in items if isinstance(item, peer_pb2.Pull)],
            suspects=[item for item in items if isinstance(item, peer_pb2.Suspect)],
            settlements=[item for item in items if isinstance(item, common_pb2.Settlement)],
        )
    )
