"""Finds the pages that go next."""

from collections import deque
from collections.abc import Callable

import numpy as np

from kvrouterd.store.table import NO_ROWS, PageTable, State
from kvrouterd_client._protocol.wire import POOL_SHIFT, Flags, Integers


class EvictionOrder:
    """The pages that `covers` selects go in ascending order of `table.rank`.

    Using a page only writes its rank. Sorting is put off until space is short, and is then done for
    an eighth of the table at once.
    """

    def __init__(self, table: PageTable, covers: Callable[[], Flags]) -> None:
        self._table, self._covers = table, covers
        self._queue: deque[tuple[int, int, int]] = deque()  # of (row, its rank and pool when queued)

    def next_row(self) -> int | None:
        """The page that would go next."""
        if not len(rows := self.victims(0, 1)):
            return None
        self._put_back(row := int(rows[0]))
        return row

    def next_rank(self) -> int | None:
        return None if (row := self.next_row()) is None else int(self._table.rank[row])

    def became_evictable(self, rows: Integers) -> None:
        if self._queue and self._table.rank[rows].min() <= self._queue[-1][1]:
            self._queue.clear()

    def victims(self, wanted_bytes: int, wanted_pages: int, max_pages: int = 1 << 62) -> Integers:
        """The next unclaimed pages, until both amounts are met or the queue ends. Empty if none exists."""
        rows = self._pop(wanted_bytes, wanted_pages, max_pages)
        if not rows:
            self._refill()
            rows = self._pop(wanted_bytes, wanted_pages, max_pages)
        return np.array(rows, np.int64)

    def victims_within(self, max_bytes: int) -> Integers:
        """Like `victims`, but never more than `max_bytes` of them."""
        rows = self.victims(max_bytes, 0) if max_bytes > 0 else NO_ROWS
        if sum(shelf.page_bytes for shelf in self._table.shelf[rows].tolist()) <= max_bytes:
            return rows
        if len(rows):
            self._put_back(int(rows[-1]))
        return rows[:-1]

    def _put_back(self, row: int) -> None:
        self._queue.appendleft((row, int(self._table.rank[row]), int(self._table.offset[row]) >> POOL_SHIFT))

    def _pop(self, wanted_bytes: int, wanted_pages: int, max_pages: int) -> list[int]:
        table = self._table
        rows: list[int] = []
        while self._queue and (wanted_bytes > 0 or len(rows) < wanted_pages) and len(rows) < max_pages:
            row, rank, pool = self._queue.popleft()
            unchanged = table.rank[row] == rank and table.offset[row] >> POOL_SHIFT == pool
            if unchanged and not table.claims[row] and table.state[row]:
                rows.append(row)
                wanted_bytes -= table.shelf[row].page_bytes
        return rows

    def _refill(self) -> None:
        table = self._table
        rows = np.flatnonzero((table.state != State.UNUSED) & (table.claims == 0) & self._covers())
        count = max(len(rows) // 8, 256)
        if len(rows) > count:
            rows = rows[np.argpartition(table.rank[rows], count)[:count]]
        rows = rows[np.argsort(table.rank[rows])]
        self._queue = deque(
            zip(
                rows.tolist(),
                table.rank[rows].tolist(),
                (table.offset[rows] >> POOL_SHIFT).tolist(),
                strict=True,
            )
        )
