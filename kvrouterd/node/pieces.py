"""How much of a load is asked for at a time."""

import time

from kvrouterd.node.context import NodeContext
from kvrouterd.node.peer_link import MAX_PULL_BYTES, MAX_PULL_PAGES
from kvrouterd.store.shelf import Shelf

WINDOW_PIECES = 3
_FIRST_SHARE, _MIN_FIRST_BYTES, _MAX_FIRST_BYTES = 64, 2 << 20, 8 << 20
# The longest that the largest piece may take at the load's rate so far. A deadline wastes up to one piece.
_LARGEST_PIECE_S = 0.25
# A client's other bulk loads wait while it copies one piece.
_MAX_LOCAL_BYTES = 256 << 20


class PieceSizes:
    """Pieces start small, so that the client can start early, and double, since each costs both nodes.

    They stop at a third of the node's window, unless the load is fast and has the node to itself.
    """

    def __init__(self, node: NodeContext, load_bytes: int, limit_bytes: int | None) -> None:
        self._node, self._started_s = node, time.monotonic()
        self.arrived_bytes = 0
        self._limit_bytes = limit_bytes
        pool_share_bytes = node.store.host.capacity_bytes // 4
        self._largest_bytes = min(limit_bytes or MAX_PULL_BYTES, pool_share_bytes // WINDOW_PIECES)
        self.usual_bytes = min(self._largest_bytes, node.window_bytes // WINDOW_PIECES)
        self._wanted_bytes = min(max(_MIN_FIRST_BYTES, load_bytes // _FIRST_SHARE), _MAX_FIRST_BYTES)

    @property
    def next_bytes(self) -> int:
        may_be_large = self._wanted_bytes > self.usual_bytes and self._is_fast and self._is_alone
        return min(self._wanted_bytes, self._largest_bytes if may_be_large else self.usual_bytes)

    def local_pages(self, shelf: Shelf, left_pages: int, protected_pages: int) -> int:
        """How many pages to hand over at once, when the load has claimed the next `protected_pages` here.

        There is no wire to overlap with, and each piece costs a busy engine's client a wait for the GIL.
        """
        most_pages = min((self._limit_bytes or _MAX_LOCAL_BYTES) // shelf.page_bytes, MAX_PULL_PAGES)
        if left_pages <= most_pages and self._may_claim(
            (left_pages - protected_pages) * shelf.spec.page_bytes
        ):
            return left_pages
        # The window's other pieces then claim nothing new either.
        return min(most_pages, protected_pages - (WINDOW_PIECES - 1) * self.usual_bytes // shelf.page_bytes)

    def grow(self) -> None:
        self._wanted_bytes = min(2 * self._wanted_bytes, self._largest_bytes)

    def _may_claim(self, size_bytes: int) -> bool:
        """If this client then hangs, any other load must still have room for a window of pieces."""
        if size_bytes <= 0:
            return True
        node, host = self._node, self._node.store.host
        least_piece_bytes = max(_MIN_FIRST_BYTES, *(each.page_bytes for each in node.shelves.values()))
        return size_bytes + WINDOW_PIECES * least_piece_bytes <= host.capacity_bytes - host.claimed_bytes

    @property
    def _is_alone(self) -> bool:
        return sum(not load.is_over for load in self._node.loads) <= 1

    @property
    def _is_fast(self) -> bool:
        elapsed_s = time.monotonic() - self._started_s
        return self.arrived_bytes * _LARGEST_PIECE_S >= self._largest_bytes * elapsed_s
