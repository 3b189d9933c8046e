"""Turns a pull into messages: in place where the pages allow, and packed otherwise."""

from itertools import zip_longest

import numpy as np

from kvrouterd.node.memory import Shelf
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.peers.packing import Buffers
from kvrouterd.transport.interface import Gathered
from kvrouterd_client._protocol.generated import peer_pb2
from kvrouterd_client._protocol.rows import pack_rows
from kvrouterd_client._protocol.wire import POOL_SHIFT, Bytes, Integers, pack, runs

# From this mean length, a system call for each run costs less than packing them.
_GATHERED_RUN_BYTES = 192 << 10
_NOTHING = np.zeros(0, np.uint8)


def needs_staging(
    memory: Memory, shelf: Shelf, rows: Integers, pull: peer_pb2.Pull, sends_from_devices: bool
) -> bool:
    """Only host pages can be packed, so a GPU's pages go as they are only if each message is a run."""
    if not (memory.pools.devices or memory.pools.disk) or not len(rows):
        return False
    offsets = memory.offsets(shelf, rows)
    if not offsets.max() >> POOL_SHIFT:
        return False
    if not sends_from_devices:
        return True
    breaks = np.flatnonzero(np.diff(offsets) != shelf.page_bytes) + 1
    return bool(memory.on_disk(rows).any() or not np.isin(breaks, np.cumsum(pull.message_pages)).all())


class Reply:
    """An owner's answer to one pull, and its messages. They are complete once `pack` has run.

    It takes over the claims on `rows`, and claims every other page whose bytes it sends, until `release`.
    """

    def __init__(
        self,
        memory: Memory,
        buffers: Buffers,
        metrics: NodeMetrics,
        shelf: Shelf | None,
        rows: Integers,
        pull: peer_pb2.Pull,
        may_gather: bool = False,
    ) -> None:
        self._may_gather = may_gather
        self._memory = memory
        self._buffers = buffers
        self._forms = metrics.source_messages
        self.messages: list[Bytes | Gathered] = [_NOTHING] * len(pull.message_pages)
        self.answer = peer_pb2.Pulled()
        self.page_bytes = shelf.page_bytes if shelf else 0
        self._claimed = [rows]
        # For each message that must be packed: its pages' offsets.
        self._scattered: dict[int, Integers] = {}
        self.packed_bytes = 0
        self._buffer: Bytes | None = None
        if shelf and len(rows):
            self.answer.pages = self._arrange(shelf, memory.offsets(shelf, rows), pull)
            self.answer.may_have_more = self.answer.pages < len(rows)
            self.answer.checksums = pack(memory.checksums(shelf, rows[: self.answer.pages]))
        if self._scattered:
            self._buffer = buffers.take(self.packed_bytes)

    def pack(self) -> None:
        """It touches only claimed pages and its own buffer, so any thread may run it."""
        if self._buffer is None:
            return
        packed = self._buffer[: self.packed_bytes].reshape(-1, self.page_bytes)
        pack_rows(self._memory.pools.host.pages, np.concatenate(list(self._scattered.values())), packed)
        for index, offsets in self._scattered.items():
            self.messages[index] = packed[: len(offsets)].ravel()
            packed = packed[len(offsets) :]

    def release(self) -> None:
        for rows in self._claimed:
            self._memory.release(rows)
        if self._buffer is not None:
            self._buffers.give_back(self._buffer)

    def _arrange(self, shelf: Shelf, all_offsets: Integers, pull: peer_pb2.Pull) -> int:
        """Chooses each message's form. Returns how many leading pages they carry."""
        if max(pull.message_pages) == 1 and not pull.spare_pages:
            # A page to a message, so each is a run. This saves the loop's cost where messages are many.
            pools = self._memory.pools
            self.messages[: len(all_offsets)] = [
                pools.message(at, shelf.page_bytes) for at in all_offsets.tolist()
            ]
            self._forms["run"] += len(all_offsets)
            return len(all_offsets)
        first_page = first_place = 0
        for index, (pages, spare) in enumerate(
            zip_longest(pull.message_pages, pull.spare_pages, fillvalue=0)
        ):
            offsets = all_offsets[first_page : first_page + pages]
            places = self._add_message(index, shelf, offsets, pages + spare) if len(offsets) else None
            if places is None:
                break
            if pull.spare_pages:
                self.answer.places.extend(first_place + place for place in places)
            first_page += len(places)
            if len(places) < len(offsets):
                break
            first_place += pages + spare
        return first_page

    def _add_message(
        self, index: int, shelf: Shelf, offsets: Integers, room_pages: int
    ) -> range | list[int] | None:
        """Returns the place of each page that the message carries. Without a buffer, it may carry fewer."""
        memory = self._memory
        size_bytes = len(offsets) * shelf.page_bytes
        if len(page_runs := runs(offsets, shelf.page_bytes)) == 1:
            self._forms["run"] += 1
            self.messages[index] = memory.pools.message(offsets.item(0), size_bytes)
            return range(len(offsets))
        if room_pages > len(offsets) and shelf.band is None:
            first_offset = int(offsets.min())
            places, misaligned = np.divmod(offsets - first_offset, shelf.page_bytes)
            span_pages = int(places.max()) + 1
            fits = span_pages <= room_pages and not misaligned.any()
            # The gaps are claimed too, or another namespace could be written there mid-send.
            if fits and (span := memory.claim_span(shelf, first_offset, span_pages)) is not None:
                self._claimed.append(span)
                self._forms["span"] += 1
                self.messages[index] = memory.pools.message(first_offset, span_pages * shelf.page_bytes)
                return list(places.tolist())
        if self._may_gather and size_bytes >= len(page_runs) * _GATHERED_RUN_BYTES:
            self._forms["gathered"] += 1
            self.messages[index] = Gathered(
                [
                    memory.pools.message(offsets.item(start), (stop - start) * shelf.page_bytes)
                    for start, stop in page_runs
                ]
            )
            return range(len(offsets))
        if not self._buffers.can_pack(self.packed_bytes + size_bytes, is_first_message=not self._scattered):
            if index:
                return None
            # The leading run needs no buffer, so every pull brings its reader a page.
            _, run_pages = next(iter(page_runs))
            return self._add_message(index, shelf, offsets[:run_pages], room_pages)
        self._forms["packed"] += 1
        self._scattered[index] = offsets
        self.packed_bytes += size_bytes
        return range(len(offsets))
