"""Least recently used goes first, and within one use, a prefix's tail goes before its head."""

from collections import deque

import numpy as np

from kvrouterd.store.table import PageTable, State
from kvrouterd_client._wire import MAX_REQUEST_PAGES, Integers


class EvictionOrder:
    """Pages go in ascending order of `table.rank`.

    Using a page only writes its rank. Sorting is put off until space is short, and is then done for
    an eighth of the table at once.
    """

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self._last_use = 0
        self._queue: deque[tuple[int, int]] = deque()  # of (row, its rank when queued)

    def begin_use(self) -> int:
        """Returns the rank of a request's first page, above every rank so far."""
        self._last_use += MAX_REQUEST_PAGES
        return self._last_use

    def touch(self, rows: Integers, use: int, positions: Integers) -> None:
        self._table.rank[rows] = np.maximum(self._table.rank[rows], use - positions)

    def became_evictable(self, rows: Integers) -> None:
        if self._queue and self._table.rank[rows].min() <= self._queue[-1][1]:
            self._queue.clear()

    def victims(self, wanted_bytes: int, wanted_pages: int) -> Integers:
        """The next unclaimed pages, until both amounts are met or the queue ends. Empty if none exists."""
        rows = self._pop(wanted_bytes, wanted_pages)
        if not rows:
            self._refill()
            rows = self._pop(wanted_bytes, wanted_pages)
        return np.array(rows, np.int64)

    def _pop(self, wanted_bytes: int, wanted_pages: int) -> list[int]:
        table = self._table
        rows: list[int] = []
        while self._queue and (wanted_bytes > 0 or len(rows) < wanted_pages):
            row, rank = self._queue.popleft()
            if table.rank[row] == rank and not table.claims[row] and table.state[row]:
                rows.append(row)
                wanted_bytes -= table.shelf[row].page_bytes
        return rows

    def _refill(self) -> None:
        table = self._table
        rows = np.flatnonzero((table.state != State.UNUSED) & (table.claims == 0))
        count = max(len(rows) // 8, 256)
        if len(rows) > count:
            rows = rows[np.argpartition(table.rank[rows], count)[:count]]
        rows = rows[np.argsort(table.rank[rows])]
        self._queue = deque(zip(rows.tolist(), table.rank[rows].tolist(), strict=True))
