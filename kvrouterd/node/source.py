"""The owner's end of a link: claims the pages that a reader asks for, and sends them."""

import asyncio
import time
from collections import OrderedDict
from typing import Any

import numpy as np

from kvrouterd.node import peer_link
from kvrouterd.node.context import NodeContext
from kvrouterd.serving.servers import serve_stream
from kvrouterd.serving.streams import Outbox, messages, read, until_first_ends
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.transport.ucx import Endpoint
from kvrouterd_client._proto import common_pb2, peer_pb2
from kvrouterd_client._wire import MAX_REQUEST_PAGES, Bytes, Integers, leading_true, pack, runs, split_hashes

# A reader's further pulls wait in its stream while this much is in flight.
_MAX_LINK_BYTES = 64 << 20
_MAX_LINK_PULLS = 256
_REMEMBERED_LOADS = 256
_NOTHING = np.zeros(0, np.uint8)


class PeerService:
    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self._buffers = _PackingBuffers()

    async def Link(self, _: Any, context: Any) -> None:
        await serve_stream(context, self._serve(context))

    async def _serve(self, context: Any) -> None:
        worker = self._node.transport.sender
        endpoint = peer_link.connect(worker, (await read(context)).greeting)
        try:
            ours = peer_link.greeting(self._node.incarnation, worker)
            await context.write(peer_pb2.LinkResponse(greeting=ours))
            await _ReaderLink(self._node, endpoint, self._buffers).serve(context)
        finally:
            endpoint.close()


class _PackingBuffers:
    """Recycled and never freed, so that UCX registers each once, and it stays mapped for a late reader."""

    def __init__(self) -> None:
        self._idle: dict[int, list[Bytes]] = {}

    def take(self, size_bytes: int) -> Bytes:
        size_bytes = 1 << (size_bytes - 1).bit_length()
        return idle.pop() if (idle := self._idle.get(size_bytes)) else np.empty(size_bytes, np.uint8)

    def give_back(self, buffers: list[Bytes]) -> None:
        for buffer in buffers:
            self._idle.setdefault(len(buffer), []).append(buffer)


class _ReaderLink:
    def __init__(self, node: NodeContext, endpoint: Endpoint, buffers: _PackingBuffers) -> None:
        self._node, self._endpoint, self._buffers = node, endpoint, buffers
        self._outbox: Outbox[peer_pb2.Pulled] = Outbox(_MAX_LINK_PULLS)
        # Longer than the reader's, so that the end that waits for the pages decides first.
        self._watchdog = peer_link.Watchdog(2 * peer_link.STALL_S, lambda: endpoint.progressed_at_s)
        self._use_by_load: OrderedDict[int, int] = OrderedDict()
        self._sending_bytes = 0
        self._sent = asyncio.Event()

    async def serve(self, context: Any) -> None:
        await until_first_ends(
            self._read_requests(context),
            self._outbox.pump(lambda pulled: context.write(peer_pb2.LinkResponse(pulled=pulled))),
            self._watchdog.watch(),
        )

    async def _read_requests(self, context: Any) -> None:
        async for request in messages(context):
            for suspect in request.suspects:
                self._check(suspect)
                await asyncio.sleep(0)
            for pull in request.pulls:
                await self._outbox.room()
                while self._sending_bytes >= _MAX_LINK_BYTES or self._watchdog.in_flight >= _MAX_LINK_PULLS:
                    self._sent.clear()
                    await self._sent.wait()
                self._answer(pull)

    def _check(self, suspect: peer_pb2.Suspect) -> None:
        hashes = split_hashes(suspect.hashes)
        if shelf := self._node.shelves.get(suspect.shelf_id):
            _check_size(len(hashes), shelf.page_bytes)
            self._node.metrics.checksum_failures.inc(self._node.drop_if_corrupt(shelf, hashes))

    def _answer(self, pull: peer_pb2.Pull) -> None:
        node, hashes, started_s = self._node, split_hashes(pull.hashes), time.monotonic()
        shelf = node.shelves.get(pull.shelf_id)
        _check_pull(pull, len(hashes), shelf)
        rows = np.zeros(0, np.int64)
        buffers, borrowed = [_NOTHING] * len(pull.message_pages), list[Bytes]()
        answer = peer_pb2.Pulled()
        if shelf:
            rows = shelf.find(hashes)
            rows = rows[: leading_true(rows != ABSENT)]
            bands = slice(pull.band, pull.band + 1) if pull.HasField("band") else slice(0, shelf.bands)
            buffers = self._messages(shelf, rows, bands, pull, borrowed)
            answer = peer_pb2.Pulled(pages=len(rows), checksums=pack(node.store.table.checksums[rows, bands]))
        node.store.claim(rows)
        node.store.order.touch(rows, self._use(pull.load_id), pull.position + np.arange(len(rows)))
        size_bytes = sum(map(len, buffers))

        def on_sent(error: str | None) -> None:
            node.release(rows)
            self._buffers.give_back(borrowed)
            self._sending_bytes -= size_bytes
            self._watchdog.ended()
            self._sent.set()
            status = common_pb2.STATUS_OK if len(rows) == len(hashes) else common_pb2.STATUS_MISS
            status = common_pb2.STATUS_UNAVAILABLE if error else status
            node.metrics.transfer_bytes["source_write"].inc(0 if error else size_bytes)
            node.metrics.finished("source_write", status, time.monotonic() - started_s)

        self._sending_bytes += size_bytes
        self._watchdog.began()
        self._outbox.put(answer)
        self._endpoint.send(buffers, pull.first_tag, on_sent)

    def _messages(
        self, shelf: Shelf, rows: Integers, bands: slice, pull: peer_pb2.Pull, borrowed: list[Bytes]
    ) -> list[Bytes]:
        """Each message's bytes: in place where they are one run, otherwise packed into a buffer."""
        first_byte, end_byte = shelf.spec.band_starts[bands.start], shelf.spec.band_starts[bands.stop]
        all_offsets, first_page, buffers = self._node.store.table.offset[rows], 0, []
        for pages in pull.message_pages:
            offsets = all_offsets[first_page : first_page + pages]
            first_page += pages
            pieces = [
                self._node.page_run(shelf, int(offsets[start]), stop - start)[:, first_byte:end_byte]
                for start, stop in runs(offsets, shelf.page_bytes)
            ]
            if not pieces:
                buffers.append(_NOTHING)
            elif len(pieces) == 1 and pieces[0].flags.c_contiguous:
                buffers.append(pieces[0].reshape(-1))
            else:
                size_bytes = len(offsets) * (end_byte - first_byte)
                borrowed.append(self._buffers.take(size_bytes))
                buffers.append(borrowed[-1][:size_bytes])
                np.concatenate(pieces, out=buffers[-1].reshape(len(offsets), -1))
        return buffers

    def _use(self, load_id: int) -> int:
        if load_id not in self._use_by_load:
            self._use_by_load[load_id] = self._node.store.order.begin_use()
            if len(self._use_by_load) > _REMEMBERED_LOADS:
                self._use_by_load.popitem(last=False)
        return self._use_by_load[load_id]


def _check_pull(pull: peer_pb2.Pull, pages: int, shelf: Shelf | None) -> None:
    if sum(pull.message_pages) != pages or not all(pull.message_pages):
        raise ValueError(f"a pull's messages must each have pages, and {pages} together")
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
