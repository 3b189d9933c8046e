"""Finds the pages that go next."""

from collections import deque
from collections.abc import Callable

import numpy as np

from kvrouterd.store.table import PageTable, State
from kvrouterd_client._protocol.wire import Flags, Integers


class EvictionOrder:
    """The pages that `covers` selects go in ascending order of `table.rank`.

    Using a page only writes its rank. Sorting is put off until space is short, and is then done for
    an eighth of the table at once.
    """

    def __init__(self, table: PageTable, covers: Callable[[], Flags]) -> None:
        self._table, self._covers = table, covers
        self._queue: deque[tuple[int, int, int]] = deque()  # of (row, its rank and offset when queued)

    def next_rank(self) -> int | None:
        """The rank of the page that would go next."""
        if not len(rows := self.victims(0, 1)):
            return None
        row = int(rows[0])
        self._queue.appendleft((row, rank := int(self._table.rank[row]), int(self._table.offset[row])))
        return rank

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

    def _pop(self, wanted_bytes: int, wanted_pages: int, max_pages: int) -> list[int]:
        table = self._table
        rows: list[int] = []
        while self._queue and (wanted_bytes > 0 or len(rows) < wanted_pages) and len(rows) < max_pages:
            row, rank, offset = self._queue.popleft()
            unchanged = table.rank[row] == rank and table.offset[row] == offset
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
            zip(rows.tolist(), table.rank[rows].tolist(), table.offset[rows].tolist(), strict=True)
        )
