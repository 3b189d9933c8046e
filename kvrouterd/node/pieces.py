"""How much of a load is asked for at a time."""

import time

from kvrouterd.node.context import NodeContext
from kvrouterd.node.peer_link import MAX_PULL_BYTES

WINDOW_PIECES = 3
_FIRST_SHARE, _MIN_FIRST_BYTES, _MAX_FIRST_BYTES = 64, 2 << 20, 8 << 20
# The longest that the largest piece may take at the load's rate so far. A deadline wastes up to one piece.
_LARGEST_PIECE_S = 0.25


class PieceSizes:
    """Pieces start small, so that the client can start early, and double, since each costs both nodes.

    They stop at a third of the node's window, unless the load is fast and has the node to itself.
    """

    def __init__(self, node: NodeContext, load_bytes: int, limit_bytes: int | None) -> None:
        self._node, self._started_s = node, time.monotonic()
        self.arrived_bytes = 0
        pool_share_bytes = node.store.host.capacity_bytes // 4
        self._largest_bytes = min(limit_bytes or MAX_PULL_BYTES, pool_share_bytes // WINDOW_PIECES)
        self.usual_bytes = min(self._largest_bytes, node.window_bytes // WINDOW_PIECES)
        self._wanted_bytes = min(max(_MIN_FIRST_BYTES, load_bytes // _FIRST_SHARE), _MAX_FIRST_BYTES)

    @property
    def next_bytes(self) -> int:
        may_be_large = self._wanted_bytes > self.usual_bytes and self._is_fast and self._is_alone
        return min(self._wanted_bytes, self._largest_bytes if may_be_large else self.usual_bytes)

    def grow(self) -> None:
        self._wanted_bytes = min(2 * self._wanted_bytes, self._largest_bytes)

    @property
    def _is_alone(self) -> bool:
        return sum(not load.is_over for load in self._node.loads) <= 1

    @property
    def _is_fast(self) -> bool:
        elapsed_s = time.monotonic() - self._started_s
        return self.arrived_bytes * _LARGEST_PIECE_S >= self._largest_bytes * elapsed_s
