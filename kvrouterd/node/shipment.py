"""Turns a pull into UCX messages: in place where the pages allow, and packed otherwise."""

from itertools import zip_longest

import numpy as np

from kvrouterd.node.context import NodeContext
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._proto import peer_pb2
from kvrouterd_client._wire import Bytes, Integers, leading_true, pack, runs

_NOTHING = np.zeros(0, np.uint8)


class PackingBuffers:
    """Recycled and never freed, so that UCX registers each once, and it stays mapped for a late reader."""

    def __init__(self) -> None:
        self._idle: dict[int, list[Bytes]] = {}

    def take(self, size_bytes: int) -> Bytes:
        size_bytes = 1 << (size_bytes - 1).bit_length()
        return idle.pop() if (idle := self._idle.get(size_bytes)) else np.empty(size_bytes, np.uint8)

    def give_back(self, buffer: Bytes) -> None:
        self._idle.setdefault(len(buffer), []).append(buffer)


class Shipment:
    """Claims every page whose bytes it sends, until `release`."""

    def __init__(
        self,
        node: NodeContext,
        buffers: PackingBuffers,
        shelf: Shelf | None,
        hashes: list[bytes],
        pull: peer_pb2.Pull,
    ) -> None:
        self._node, self._buffers = node, buffers
        self.rows: Integers = np.zeros(0, np.int64)
        self.messages: list[Bytes] = [_NOTHING] * len(pull.message_pages)
        self.answer = peer_pb2.Pulled()
        self.page_bytes = 0
        self._claimed: list[Integers] = []
        self._borrowed: list[Bytes] = []
        if shelf:
            self._load(shelf, hashes, pull)

    def release(self) -> None:
        for rows in self._claimed:
            self._node.release(rows)
        for buffer in self._borrowed:
            self._buffers.give_back(buffer)

    def _load(self, shelf: Shelf, hashes: list[bytes], pull: peer_pb2.Pull) -> None:
        table = self._node.store.table
        rows = shelf.find(hashes)
        self.rows = rows = rows[: leading_true(rows != ABSENT)]
        self._claim(rows)
        bands = slice(pull.band, pull.band + 1) if pull.HasField("band") else slice(0, shelf.bands)
        part = slice(shelf.spec.band_starts[bands.start], shelf.spec.band_starts[bands.stop])
        self.page_bytes = part.stop - part.start
        self.answer = peer_pb2.Pulled(pages=len(rows), checksums=pack(table.checksums[rows, bands]))
        all_offsets, first_page, first_place = table.offset[rows], 0, 0
        if len(pull.message_pages) == len(hashes) and not pull.spare_pages:
            # A page to a message, so each is a run. This saves the loop's cost where messages are many.
            memory, size_bytes = self._node.pool.pages, self.page_bytes
            starts = (all_offsets + part.start).tolist()
            self.messages[: len(rows)] = [memory[start : start + size_bytes] for start in starts]
            self._node.metrics.source_messages["run"].inc(len(rows))
            return
        for index, (pages, spare) in enumerate(
            zip_longest(pull.message_pages, pull.spare_pages, fillvalue=0)
        ):
            if not len(offsets := all_offsets[first_page : first_page + pages]):
                break
            self.messages[index], places = self._message(shelf, offsets, part, pages + spare)
            if pull.spare_pages:
                self.answer.places.extend(first_place + place for place in places)
            first_page, first_place = first_page + pages, first_place + pages + spare

    def _message(
        self, shelf: Shelf, offsets: Integers, part: slice, room_pages: int
    ) -> tuple[Bytes, range | list[int]]:
        """The message's bytes, and each page's place in them."""
        node, in_order = self._node, range(len(offsets))
        pieces = [
            node.page_run(shelf, int(offsets[start]), stop - start)[:, part]
            for start, stop in runs(offsets, shelf.page_bytes)
        ]
        if len(pieces) == 1 and pieces[0].flags.c_contiguous:
            node.metrics.source_messages["run"].inc()
            return pieces[0].reshape(-1), in_order
        if room_pages > len(offsets) and self.page_bytes == shelf.page_bytes:
            first_offset = int(offsets.min())
            places, misaligned = np.divmod(offsets - first_offset, shelf.page_bytes)
            span_pages = int(places.max()) + 1
            fits = span_pages <= room_pages and not misaligned.any()
            if fits and (span := node.store.span(shelf, first_offset, span_pages)) is not None:
                # The gaps are claimed too, or another namespace could be written there mid-send.
                self._claim(span)
                node.metrics.source_messages["span"].inc()
                return node.page_run(shelf, first_offset, span_pages).reshape(-1), places.tolist()
        size_bytes = len(offsets) * self.page_bytes
        self._borrowed.append(self._buffers.take(size_bytes))
        packed = self._borrowed[-1][:size_bytes]
        np.concatenate(pieces, out=packed.reshape(len(offsets), -1))
        node.metrics.source_messages["packed"].inc()
        return packed, in_order

    def _claim(self, rows: Integers) -> None:
        self._node.store.claim(rows)
        self._claimed.append(rows)
