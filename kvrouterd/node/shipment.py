"""Turns a pull into UCX messages: in place where the pages allow, and packed otherwise."""

from itertools import zip_longest

import numpy as np

from kvrouterd.node.context import NodeContext
from kvrouterd.node.staging import band_in
from kvrouterd.store.shelf import Shelf
from kvrouterd_client._copy.job import Direction
from kvrouterd_client._copy.rows import move_rows
from kvrouterd_client._proto import peer_pb2
from kvrouterd_client._wire import POOL_SHIFT, Bytes, Integers, pack, runs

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


def needs_staging(node: NodeContext, shelf: Shelf, rows: Integers, pull: peer_pb2.Pull) -> bool:
    """Only host pages can be packed, so a GPU's pages go as they are only if each message is a run."""
    if (
        len(node.store.regions) == 1
        or not (offsets := node.store.table.offset[rows]).max(initial=0) >> POOL_SHIFT
    ):
        return False
    breaks = np.flatnonzero(np.diff(offsets) != shelf.page_bytes) + 1
    return bool(node.on_disk(rows).any() or not np.isin(breaks, np.cumsum(pull.message_pages)).all())


class Shipment:
    """Takes over the claims on `rows`, and claims every other page whose bytes it sends, until `release`."""

    def __init__(
        self,
        node: NodeContext,
        buffers: PackingBuffers,
        shelf: Shelf | None,
        rows: Integers,
        pull: peer_pb2.Pull,
    ) -> None:
        self._node, self._buffers = node, buffers
        self.messages: list[Bytes] = [_NOTHING] * len(pull.message_pages)
        self.answer = peer_pb2.Pulled()
        self.page_bytes = 0
        self._claimed = [rows]
        self._borrowed: list[Bytes] = []
        if shelf and len(rows):
            self._load(shelf, rows, pull)

    def release(self) -> None:
        for rows in self._claimed:
            self._node.release(rows)
        for buffer in self._borrowed:
            self._buffers.give_back(buffer)

    def _load(self, shelf: Shelf, rows: Integers, pull: peer_pb2.Pull) -> None:
        node, self.page_bytes = self._node, shelf.page_bytes
        (all_offsets, columns), first_page, first_place = band_in(node, shelf, rows), 0, 0
        self.answer.pages, self.answer.checksums = len(rows), pack(node.store.table.checksums[rows, columns])
        if max(pull.message_pages) == 1 and not pull.spare_pages:
            # A page to a message, so each is a run. This saves the loop's cost where messages are many.
            self.messages[: len(rows)] = [
                node.pools.message(start, shelf.page_bytes) for start in all_offsets.tolist()
            ]
            node.metrics.source_messages["run"] += len(rows)
            return
        spacing_bytes = node.store.table.shelf[rows[0]].page_bytes
        for index, (pages, spare) in enumerate(
            zip_longest(pull.message_pages, pull.spare_pages, fillvalue=0)
        ):
            if not len(offsets := all_offsets[first_page : first_page + pages]):
                break
            self.messages[index], places = self._message(shelf, offsets, spacing_bytes, pages + spare)
            if pull.spare_pages:
                self.answer.places.extend(first_place + place for place in places)
            first_page, first_place = first_page + pages, first_place + pages + spare

    def _message(
        self, shelf: Shelf, offsets: Integers, spacing_bytes: int, room_pages: int
    ) -> tuple[Bytes, range | list[int]]:
        """The message's bytes, and each page's place in them."""
        node, in_order = self._node, range(len(offsets))
        stretches = runs(offsets, spacing_bytes)
        if len(stretches) == 1 and (spacing_bytes == shelf.page_bytes or len(offsets) == 1):
            node.metrics.source_messages["run"] += 1
            return node.pools.message(int(offsets[0]), len(offsets) * shelf.page_bytes), in_order
        if room_pages > len(offsets) and shelf.band is None:
            first_offset = int(offsets.min())
            places, misaligned = np.divmod(offsets - first_offset, shelf.page_bytes)
            span_pages = int(places.max()) + 1
            fits = span_pages <= room_pages and not misaligned.any()
            if fits and (span := node.store.span(shelf, first_offset, span_pages)) is not None:
                # The gaps are claimed too, or another namespace could be written there mid-send.
                self._claim(span)
                node.metrics.source_messages["span"] += 1
                return node.pools.message(first_offset, span_pages * shelf.page_bytes), places.tolist()
        size_bytes = len(offsets) * self.page_bytes
        self._borrowed.append(self._buffers.take(size_bytes))
        packed = self._borrowed[-1][:size_bytes]
        move_rows(node.pools.host.pages, offsets, packed.reshape(len(offsets), -1), Direction.LOAD)
        node.metrics.source_messages["packed"] += 1
        return packed, in_order

    def _claim(self, rows: Integers) -> None:
        self._node.store.claim(rows)
        self._claimed.append(rows)
