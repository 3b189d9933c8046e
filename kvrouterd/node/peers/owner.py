"""The owner's end of a link: claims the pages that a reader asks for, and sends them."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Coroutine
from typing import Any

import numpy as np

from kvrouterd.node.memory import Shelf
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.staging import can_stage, stage
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.peers import protocol
from kvrouterd.node.peers.packing import Buffers, PackingBuffers
from kvrouterd.node.peers.reply import Reply, needs_staging
from kvrouterd.node.peers.transports import Transports
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.servers import serve_stream
from kvrouterd.serving.streams import StreamError, messages, read, until_first_ends
from kvrouterd.transport.interface import Endpoint, frame, unframe
from kvrouterd.transport.pace import Pace
from kvrouterd_client._protocol import tracing
from kvrouterd_client._protocol.generated import common_pb2, peer_pb2, router_pb2
from kvrouterd_client._protocol.results import status_from_wire
from kvrouterd_client._protocol.spans import NO_SPAN
from kvrouterd_client._protocol.wire import MAX_REQUEST_PAGES, Integers, split_hashes

log = logging.getLogger(__name__)

# A reader's further pulls wait while this much is in flight, which is more than the largest pull.
_MAX_LINK_BYTES = 96 << 20
_MAX_LINK_PULLS = 256
_REMEMBERED_LOADS = 256
_STAGING_PATIENCE_S = 0.25
# Packing more than this would hold up the event loop, so it is done on a thread.
_INLINE_PACKING_BYTES = 1 << 20
_NO_ROWS = np.zeros(0, np.int64)


class PeerService:
    """The gRPC service for other nodes: it opens links, and answers a hinted reader's lookups."""

    def __init__(
        self, memory: Memory, transports: Transports, pace: Pace, metrics: NodeMetrics, incarnation: int
    ) -> None:
        self._memory = memory
        self._transports = transports
        self._pace = pace
        self._metrics = metrics
        self._incarnation = incarnation
        self._buffers = PackingBuffers()

    async def Link(self, _: Any, context: Any) -> None:
        await serve_stream(context, self._serve(context))

    async def ListTransports(self, *_: Any) -> peer_pb2.ListTransportsResponse:
        return peer_pb2.ListTransportsResponse(tcp=self._transports.tcp_offer is not None)

    async def Survey(self, _: Any, context: Any) -> None:
        async def answer() -> None:
            async for request in messages(context):
                response = peer_pb2.SurveyResponse()
                for query in request.queries:
                    response.answers.append(self._holdings(query))
                    await asyncio.sleep(0)
                await context.write(response)

        await serve_stream(context, answer())

    def _holdings(self, query: peer_pb2.SurveyQuery) -> router_pb2.Holdings:
        answer = router_pb2.Holdings()
        own = router_pb2.Node(incarnation=self._incarnation)
        for shard, flags, rows in self._memory.present(query.namespace, split_hashes(query.hashes)):
            on_disk = flags & self._memory.on_disk(rows)
            for tier, held in ((common_pb2.TIER_HOST, flags & ~on_disk), (common_pb2.TIER_DISK, on_disk)):
                if edges := np.flatnonzero(np.diff(held, prepend=False, append=False)).tolist():
                    answer.holdings.add(node=own, shard=shard.to_message(), tier=tier, runs=edges)
        return answer

    async def _serve(self, context: Any) -> None:
        theirs = (await read(context)).greeting
        async with self._transports.accept(context, theirs) as (endpoint, pull_tag, pinned_buffers):
            pace = self._pace if theirs.express else None
            buffers = pinned_buffers or self._buffers
            link = _LinkToReader(self._memory, buffers, self._metrics, endpoint, pull_tag, pace)
            await link.serve(context)


class _LinkToReader:
    """Answers one reader's pulls, in order. An express link is given the pace, which its pulls hurry."""

    def __init__(
        self,
        memory: Memory,
        buffers: Buffers,
        metrics: NodeMetrics,
        endpoint: Endpoint,
        pull_tag: int,
        pace: Pace | None,
    ) -> None:
        self._memory = memory
        self._buffers = buffers
        self._metrics = metrics
        self._endpoint = endpoint
        self._pace = pace
        # Longer than the reader's, so that the end that waits for the pages decides first.
        self._watchdog = protocol.Watchdog(2 * protocol.STALL_S, lambda: endpoint.progressed_at_s)
        self._use_by_load: OrderedDict[int, int] = OrderedDict()
        self._sending_bytes = 0
        self._pull_tag = pull_tag
        self._pull_buffer = protocol.frame_buffer(protocol.MAX_PULL_PAGES)
        # Set while a pull is awaited, staged or packed. Pulls are answered in order.
        self._is_occupied = False
        # Of the pull that is being answered.
        self._span = NO_SPAN
        self._failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self, context: Any) -> None:
        self._listen()
        reader = context.peer()
        try:
            await until_first_ends(self._read_notices(context), self._failed, self._watchdog.watch())
        except StreamError as error:
            if self._watchdog.in_flight:
                log.warning("gave up sending to reader %s: %s", reader, error)
            raise

    async def _read_notices(self, context: Any) -> None:
        async for request in messages(context):
            for suspect in request.suspects:
                self._check(suspect)
                await asyncio.sleep(0)
            for settlement in request.settlements:
                self._memory.offers.settle(settlement)

    def _listen(self) -> None:
        is_full = self._sending_bytes >= _MAX_LINK_BYTES or self._watchdog.in_flight >= _MAX_LINK_PULLS
        if not (self._is_occupied or is_full or self._failed.done()):
            self._is_occupied = True
            self._endpoint.receive([self._pull_buffer], self._pull_tag, self._on_pull, is_standing=True)

    def _on_pull(self, error: str | None) -> None:
        if self._failed.done():
            return
        try:
            if error:
                raise StreamError(error)
            self._answer(peer_pb2.Pull.FromString(unframe(self._pull_buffer)))
        except Exception as refusal:  # It ends the link's stream, which reports it.
            self._failed.set_exception(refusal)

    def _check(self, suspect: peer_pb2.Suspect) -> None:
        hashes = split_hashes(suspect.hashes)
        if shelf := self._memory.shelves.by_id.get(suspect.shelf_id):
            _check_size(len(hashes), shelf.page_bytes)
            self._metrics.checksum_failures.inc(self._memory.drop_if_corrupt(shelf, hashes))

    def _answer(self, pull: peer_pb2.Pull) -> None:
        memory = self._memory
        hashes = split_hashes(pull.hashes)
        started_s = time.monotonic()
        self._span = tracing.span_under(pull.traceparent, "node.send") if tracing.tracer else NO_SPAN
        if self._pace:
            self._pace.hurry()
        shelf = memory.shelves.by_id.get(pull.shelf_id)
        _check_pull(pull, len(hashes), shelf)
        rows = shelf.find_leading(hashes) if shelf else _NO_ROWS
        memory.claim(rows)
        shelf = shelf and shelf.of_band(pull.band if pull.HasField("band") else None)
        if shelf and needs_staging(memory, shelf, rows, pull, self._endpoint.sends_from_devices):
            self._in_background(self._stage_and_send(shelf, rows, pull, started_s))
        else:
            reply = Reply(memory, self._buffers, self._metrics, shelf, rows, pull, self._endpoint.gathers)
            if reply.packed_bytes > _INLINE_PACKING_BYTES:
                self._in_background(self._pack_and_send(reply, pull, started_s))
            else:
                reply.pack()
                self._send(reply, pull, started_s)
        memory.touch(rows, self._use(pull.load_id), np.arange(pull.position, pull.position + len(rows)))
        if memory.on_reuse and len(rows):
            memory.on_reuse(memory.shelves.by_id[pull.shelf_id], hashes[: len(rows)])

    def _in_background(self, job: Coroutine[Any, Any, None]) -> None:
        """The job outlasts the link, because its copy must end before its rows are released."""

        def on_done(task: asyncio.Task[None]) -> None:
            if not (task.cancelled() or self._failed.done()) and task.exception():
                self._failed.set_exception(StreamError("it could not stage the pages"))

        spawn(job).add_done_callback(on_done)

    async def _stage_and_send(
        self, shelf: Shelf, origin: Integers, pull: peer_pb2.Pull, started_s: float
    ) -> None:
        memory = self._memory
        size_bytes = len(origin) * shelf.page_bytes
        span = self._span.child("node.stage")
        if span.is_recording:
            span.set(from_disk=bool(memory.on_disk(origin).any()))
        give_up_at_s = asyncio.get_running_loop().time() + 2 * _STAGING_PATIENCE_S

        def need_not_wait() -> bool:
            """Other links and loads give their space back within moments, and nobody else may."""
            has_room = can_stage(memory) and memory.unclaimed_bytes >= size_bytes
            return has_room or not (self._watchdog.in_flight or memory.staging_bytes or memory.open_loads)

        await memory.make_room(memory.host, size_bytes, _STAGING_PATIENCE_S)
        await memory.space_queue.wait(memory.host, 0, need_not_wait, lambda: give_up_at_s)
        rows = memory.reserve(shelf, len(origin) if can_stage(memory) else 0, memory.host, is_copy=True)
        is_busy = not len(rows)
        if len(rows) and not await stage(memory, self._metrics, shelf, origin[: len(rows)], rows):
            memory.release(rows)
            rows = _NO_ROWS
        span.end("busy" if is_busy else "ok" if len(rows) else "unavailable", pages=len(rows))
        memory.release(origin)
        reply = Reply(memory, self._buffers, self._metrics, shelf, rows, pull)
        reply.answer.may_have_more |= 0 < len(rows) < len(origin)
        reply.answer.is_busy = is_busy
        await self._pack_and_send(reply, pull, started_s)

    async def _pack_and_send(self, reply: Reply, pull: peer_pb2.Pull, started_s: float) -> None:
        if reply.packed_bytes:
            await asyncio.get_running_loop().run_in_executor(self._memory.pools.threads, reply.pack)
        self._send(reply, pull, started_s)

    def _send(self, reply: Reply, pull: peer_pb2.Pull, started_s: float) -> None:
        size_bytes = reply.answer.pages * reply.page_bytes
        span = self._span

        def on_sent(error: str | None) -> None:
            reply.release()
            self._sending_bytes -= size_bytes
            self._watchdog.ended()
            self._listen()
            self._metrics.transfer_bytes["source_write"] += 0 if error else size_bytes
            status = common_pb2.STATUS_UNAVAILABLE if error else _status_of(reply.answer, pull)
            self._metrics.finished("source_write", status, time.monotonic() - started_s)
            if span.is_recording:
                span.end(status_from_wire(status).value, pages=reply.answer.pages, bytes=size_bytes)

        self._sending_bytes += size_bytes
        self._watchdog.began()
        self._endpoint.send([frame(reply.answer), *reply.messages], pull.first_tag, on_sent)
        self._is_occupied = False
        self._listen()

    def _use(self, load_id: int) -> int:
        if load_id not in self._use_by_load:
            self._use_by_load[load_id] = self._memory.begin_use()
            if len(self._use_by_load) > _REMEMBERED_LOADS:
                self._use_by_load.popitem(last=False)
        return self._use_by_load[load_id]


def _status_of(answer: peer_pb2.Pulled, pull: peer_pb2.Pull) -> common_pb2.Status:
    if answer.pages == sum(pull.message_pages):
        return common_pb2.STATUS_OK
    return common_pb2.STATUS_FULL if answer.is_busy or answer.may_have_more else common_pb2.STATUS_MISS


def _check_pull(pull: peer_pb2.Pull, pages: int, shelf: Shelf | None) -> None:
    if not pages or sum(pull.message_pages) != pages or not all(pull.message_pages):
        raise ValueError(f"a pull's messages must each have pages, and {pages} together")
    if len(pull.spare_pages) not in (0, len(pull.message_pages)) or sum(pull.spare_pages) > pages:
        raise ValueError("spare room must be given for each message or none, and at most double the pull")
    if pull.position + pages > MAX_REQUEST_PAGES:
        raise ValueError(f"position {pull.position} is past the limit of {MAX_REQUEST_PAGES} pages")
    if shelf and pull.band >= shelf.bands:
        raise ValueError(f"band {pull.band} does not exist: the pages have {shelf.bands}")
    _check_size(pages, shelf.of_band(pull.band if pull.HasField("band") else None).page_bytes if shelf else 0)


def _check_size(pages: int, page_bytes: int) -> None:
    if pages > protocol.MAX_PULL_PAGES or (pages > 1 and pages * page_bytes > protocol.MAX_PULL_BYTES):
        raise ValueError(
            f"a request is limited to {protocol.MAX_PULL_PAGES} pages and {protocol.MAX_PULL_BYTES} bytes"
        )
