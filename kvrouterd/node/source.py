"""The owner's end of a link: claims the pages that a reader asks for, and sends them."""

import asyncio
import secrets
import time
from collections import OrderedDict
from typing import Any

import numpy as np

from kvrouterd.node import peer_link
from kvrouterd.node.context import NodeContext
from kvrouterd.node.shipment import PackingBuffers, Shipment, needs_staging
from kvrouterd.node.staging import Staging, can_stage
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.servers import serve_stream
from kvrouterd.serving.streams import StreamError, messages, read, until_first_ends
from kvrouterd.store.shelf import Shelf
from kvrouterd.store.table import NO_ROWS
from kvrouterd.transport.worker import Endpoint
from kvrouterd_client._proto import common_pb2, peer_pb2, router_pb2
from kvrouterd_client._wire import MAX_REQUEST_PAGES, Integers, split_hashes

# A reader's further pulls wait in UCX while this much is in flight, which is more than the largest pull.
_MAX_LINK_BYTES = 96 << 20
_MAX_LINK_PULLS = 256
_REMEMBERED_LOADS = 256
_STAGING_PATIENCE_S = 0.25


class PeerService:
    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self._buffers = PackingBuffers()

    async def Link(self, _: Any, context: Any) -> None:
        await serve_stream(context, self._serve(context))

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
        answer, own = router_pb2.Holdings(), router_pb2.Node(incarnation=self._node.incarnation)
        for shard, flags, rows in self._node.present(query.namespace, split_hashes(query.hashes)):
            on_disk = flags & self._node.on_disk(rows)
            for tier, held in ((common_pb2.TIER_HOST, flags & ~on_disk), (common_pb2.TIER_DISK, on_disk)):
                if edges := np.flatnonzero(np.diff(held, prepend=False, append=False)).tolist():
                    answer.holdings.add(node=own, shard=shard.to_message(), tier=tier, runs=edges)
        return answer

    async def _serve(self, context: Any) -> None:
        transport, theirs = self._node.transport, (await read(context)).greeting
        worker = transport.sender_for(theirs.express, theirs.takes_long_segments)
        endpoint = peer_link.connect(worker, theirs)
        try:
            ours = peer_link.greeting(self._node.incarnation, worker)
            link = _ReaderLink(self._node, endpoint, self._buffers, theirs.express)
            ours.pull_tag = link.pull_tag
            await context.write(peer_pb2.LinkResponse(greeting=ours))
            await link.serve(context)
        finally:
            endpoint.close()


class _ReaderLink:
    def __init__(
        self, node: NodeContext, endpoint: Endpoint, buffers: PackingBuffers, is_express: bool
    ) -> None:
        self._node, self._endpoint, self._buffers, self._is_express = node, endpoint, buffers, is_express
        # Longer than the reader's, so that the end that waits for the pages decides first.
        self._watchdog = peer_link.Watchdog(2 * peer_link.STALL_S, lambda: endpoint.progressed_at_s)
        self._use_by_load: OrderedDict[int, int] = OrderedDict()
        self._sending_bytes = 0
        self.pull_tag = secrets.randbits(63)
        self._pull_buffer = peer_link.frame_buffer(peer_link.MAX_PULL_PAGES)
        # Set while a pull is awaited or staged. Pulls are answered in order.
        self._is_occupied = False
        self._failed: asyncio.Future[None] = node.loop.create_future()

    async def serve(self, context: Any) -> None:
        self._listen()
        await until_first_ends(self._read_notices(context), self._failed, self._watchdog.watch())

    async def _read_notices(self, context: Any) -> None:
        async for request in messages(context):
            for suspect in request.suspects:
                self._check(suspect)
                await asyncio.sleep(0)
            for settlement in request.settlements:
                self._node.holds.settle(settlement)

    def _listen(self) -> None:
        is_full = self._sending_bytes >= _MAX_LINK_BYTES or self._watchdog.in_flight >= _MAX_LINK_PULLS
        if not (self._is_occupied or is_full or self._failed.done()):
            self._is_occupied = True
            self._endpoint.receive([self._pull_buffer], self.pull_tag, self._on_pull)

    def _on_pull(self, error: str | None) -> None:
        if self._failed.done():
            return
        try:
            if error:
                raise StreamError(error)
            self._answer(peer_pb2.Pull.FromString(peer_link.unframe(self._pull_buffer)))
        except Exception as refusal:  # It ends the link's stream, which reports it.
            self._failed.set_exception(refusal)

    def _on_staged(self, task: asyncio.Task[None]) -> None:
        if not (task.cancelled() or self._failed.done()) and task.exception():
            self._failed.set_exception(StreamError("it could not stage the pages"))

    def _check(self, suspect: peer_pb2.Suspect) -> None:
        hashes = split_hashes(suspect.hashes)
        if shelf := self._node.shelves.get(suspect.shelf_id):
            _check_size(len(hashes), shelf.page_bytes)
            self._node.metrics.checksum_failures.inc(self._node.drop_if_corrupt(shelf, hashes))

    def _answer(self, pull: peer_pb2.Pull) -> None:
        node, hashes, started_s = self._node, split_hashes(pull.hashes), time.monotonic()
        if self._is_express:
            node.transport.pace.hurry()
        shelf = node.shelves.get(pull.shelf_id)
        _check_pull(pull, len(hashes), shelf)
        rows = shelf.find_leading(hashes) if shelf else NO_ROWS
        node.store.claim(rows)
        shelf = shelf and shelf.of_band(pull.band if pull.HasField("band") else None)
        if shelf and needs_staging(node, shelf, rows, pull):
            # It outlasts the link, because the copy must end before its rows are released.
            spawn(self._stage_and_send(shelf, rows, pull, started_s)).add_done_callback(self._on_staged)
        else:
            self._send(shelf, rows, pull, started_s)
        positions = np.arange(pull.position, pull.position + len(rows))
        node.store.policy.touch(rows, self._use(pull.load_id), positions)

    async def _stage_and_send(
        self, shelf: Shelf, origin: Integers, pull: peer_pb2.Pull, started_s: float
    ) -> None:
        node, host = self._node, self._node.store.host
        await node.make_room(host, len(origin) * shelf.page_bytes, _STAGING_PATIENCE_S)
        # Other links and loads give their space back within moments.
        while time.monotonic() < started_s + 2 * _STAGING_PATIENCE_S and not (
            can_stage(node) and host.capacity_bytes - host.claimed_bytes >= len(origin) * shelf.page_bytes
        ):
            if not self._watchdog.in_flight and not node.staging_bytes and not node.loads:
                break
            await asyncio.sleep(0.002)
        rows = node.reserve(shelf, len(origin) * can_stage(node), host, is_copy=True)
        if len(rows) and not await Staging(node, shelf, origin[: len(rows)], rows).copy():
            node.release(rows)
            rows = rows[:0]
        node.release(origin)
        self._send(shelf, rows, pull, started_s, is_cut=len(rows) < len(origin))

    def _send(
        self, shelf: Shelf | None, rows: Integers, pull: peer_pb2.Pull, started_s: float, is_cut: bool = False
    ) -> None:
        node, shipment = self._node, Shipment(self._node, self._buffers, shelf, rows, pull)
        shipment.answer.may_have_more = is_cut and len(rows) > 0
        size_bytes = len(rows) * shipment.page_bytes

        def on_sent(error: str | None) -> None:
            shipment.release()
            self._sending_bytes -= size_bytes
            self._watchdog.ended()
            self._listen()
            status = common_pb2.STATUS_OK if len(rows) == sum(pull.message_pages) else common_pb2.STATUS_MISS
            status = common_pb2.STATUS_UNAVAILABLE if error else status
            node.metrics.transfer_bytes["source_write"] += 0 if error else size_bytes
            node.metrics.finished("source_write", status, time.monotonic() - started_s)

        self._sending_bytes += size_bytes
        self._watchdog.began()
        self._endpoint.send([peer_link.frame(shipment.answer), *shipment.messages], pull.first_tag, on_sent)
        self._is_occupied = False
        self._listen()

    def _use(self, load_id: int) -> int:
        if load_id not in self._use_by_load:
            self._use_by_load[load_id] = self._node.store.policy.begin_use()
            if len(self._use_by_load) > _REMEMBERED_LOADS:
                self._use_by_load.popitem(last=False)
        return self._use_by_load[load_id]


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
    if pages > peer_link.MAX_PULL_PAGES or (pages > 1 and pages * page_bytes > peer_link.MAX_PULL_BYTES):
        raise ValueError(
            f"a request is limited to {peer_link.MAX_PULL_PAGES} pages and {peer_link.MAX_PULL_BYTES} bytes"
        )
