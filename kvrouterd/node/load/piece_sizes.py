"""How much of a load is acquired at a time."""

from kvrouterd.node.load.machine import WINDOW_PIECES
from kvrouterd.node.memory import Shelf
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.peers.protocol import MAX_PULL_BYTES, MAX_PULL_PAGES

# The first piece is this fraction of the load, within the bounds below.
_FIRST_SHARE = 64
_MIN_FIRST_BYTES = 2 << 20
_MAX_FIRST_BYTES = 8 << 20
# The longest that the largest piece may take at the load's rate so far. A deadline wastes up to one piece.
_LARGEST_PIECE_S = 0.25
# A client's other bulk loads wait while it copies one piece.
_MAX_LOCAL_BYTES = 256 << 20


class PieceSizes:
    """The size of one load's next piece.

    Pieces start small, so that the client can start early, and double, since each costs both nodes.

    They stop at a third of the node's window, unless the load is fast and has the node to itself.
    """

    def __init__(self, memory: Memory, load_bytes: int, limit_bytes: int | None) -> None:
        self._memory = memory
        self._limit_bytes = limit_bytes
        self.arrived_bytes = 0
        pool_share_bytes = memory.host.capacity_bytes // 4
        self._largest_bytes = min(limit_bytes or MAX_PULL_BYTES, pool_share_bytes // WINDOW_PIECES)
        self.usual_bytes = min(self._largest_bytes, memory.window_bytes // WINDOW_PIECES)
        self._wanted_bytes = min(max(_MIN_FIRST_BYTES, load_bytes // _FIRST_SHARE), _MAX_FIRST_BYTES)

    def next_bytes(self, elapsed_s: float, is_alone: bool) -> int:
        is_fast = self.arrived_bytes * _LARGEST_PIECE_S >= self._largest_bytes * elapsed_s
        may_be_large = is_alone and is_fast and self.arrived_bytes > 0
        return min(self._wanted_bytes, self._largest_bytes if may_be_large else self.usual_bytes)

    def local_pages(self, shelf: Shelf, left_pages: int, protected_pages: int) -> int:
        """How many pages to hand over at once, when the load has claimed the next `protected_pages` here.

        There is no wire to overlap with, and each piece costs a busy engine's client a wait for the GIL.
        """
        most_pages = min((self._limit_bytes or _MAX_LOCAL_BYTES) // shelf.page_bytes, MAX_PULL_PAGES)
        unprotected_bytes = (left_pages - protected_pages) * shelf.spec.page_bytes
        if left_pages <= most_pages and self._may_claim(unprotected_bytes):
            return left_pages
        # The window's other pieces then claim nothing new either.
        return min(most_pages, protected_pages - (WINDOW_PIECES - 1) * self.usual_bytes // shelf.page_bytes)

    def grow(self) -> None:
        self._wanted_bytes = min(2 * self._wanted_bytes, self._largest_bytes)

    def _may_claim(self, size_bytes: int) -> bool:
        """If this client then hangs, any other load must still have room for a window of pieces."""
        if size_bytes <= 0:
            return True
        page_sizes = (shelf.page_bytes for shelf in self._memory.shelves.by_id.values())
        return size_bytes + WINDOW_PIECES * max(_MIN_FIRST_BYTES, *page_sizes) <= self._memory.unclaimed_bytes
