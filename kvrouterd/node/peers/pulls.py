"""Divides a pull into messages, each of which lands in one run of the reader's pool."""

from kvrouterd.node.memory import Shelf
from kvrouterd.pools.pools import Pools
from kvrouterd.transport.pace import Pace
from kvrouterd_client._protocol.generated import peer_pb2
from kvrouterd_client._protocol.wire import Bytes, Integers, runs

_MAX_SPAN_PAGE_BYTES = 1 << 20
# One band of several pages is never a run at its owner. From this size, a message each beats packing them.
_UNPACKED_BAND_BYTES = 192 << 10
# Whole pages are often apart in a pool that has turned over. From this size, a message each costs nothing.
_UNPACKED_PAGE_BYTES = 1 << 20


class PullPlanner:
    """Chooses message sizes. With `span_gaps`, it leaves room for an owner to send across its gaps."""

    def __init__(self, pools: Pools, pace: Pace, span_gaps: bool) -> None:
        self._pools = pools
        self._pace = pace
        self._span_gaps = span_gaps

    def wants_spare_room(self, shelf: Shelf) -> bool:
        """A span needs room for the gap pages too: up to one for each page that is wanted."""
        return self._span_gaps and shelf.band is None and shelf.page_bytes <= _MAX_SPAN_PAGE_BYTES

    def divide(
        self, pull: peer_pb2.Pull, shelf: Shelf, offsets: Integers, pages: int, has_spare_room: bool
    ) -> list[Bytes]:
        """Adds the messages to `pull`, for up to `pages` pages at `offsets`. Returns their buffers."""
        step = self._pace.message_bytes // shelf.page_bytes or 1
        if shelf.page_bytes > _UNPACKED_PAGE_BYTES or (
            shelf.band is not None and shelf.page_bytes >= _UNPACKED_BAND_BYTES
        ):
            step = 1
        starts = offsets.tolist()
        buffers = []
        for start, stop in runs(offsets, shelf.page_bytes):
            for page in range(start, stop, step):
                room = min(step, stop - page)
                if wanted := min(pages, (room + 1) // 2 if has_spare_room else room):
                    pages -= wanted
                    pull.message_pages.append(wanted)
                    if has_spare_room:
                        pull.spare_pages.append(min(wanted, room - wanted))
                    buffers.append(self._pools.message(starts[page], room * shelf.page_bytes))
        return buffers
