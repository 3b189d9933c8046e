"""Eviction policies. A policy gives each page a rank when it is used, and the lowest rank goes first."""

import numpy as np

from kvrouterd.store.table import PageTable
from kvrouterd_client._protocol.wire import MAX_REQUEST_PAGES, Digests, Integers

_REMEMBERED_PAGES = 1 << 19


class History:
    """When pages were last seen and how often, also once they are gone. A newer page may replace an entry."""

    def __init__(self, entries: int = _REMEMBERED_PAGES) -> None:
        self._keys = np.zeros(entries, np.uint64)
        self._last_use = np.zeros(entries, np.int64)
        self._uses = np.zeros(entries, np.int32)

    def note(self, keys: Digests, use: int) -> tuple[Integers, Integers]:
        """Returns each page's previous use or 0, and how many uses it has had with this one."""
        places = keys % np.uint64(len(self._keys))
        known = self._keys[places] == keys
        last_use = self._last_use[places] * known
        uses = self._uses[places] * known + (last_use < use)
        self._keys[places], self._last_use[places], self._uses[places] = keys, np.maximum(last_use, use), uses
        return last_use, uses


class Lru:
    """Least recently used goes first, and within one use, a prefix's tail goes before its head."""

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self._last_use = 0

    def begin_use(self, after_rank: int = 0) -> int:
        """Returns the rank of a request's first page, above that of every use so far."""
        self._last_use = max(self._last_use, after_rank) + MAX_REQUEST_PAGES
        return self._last_use

    def touch(self, rows: Integers, use: int, positions: Integers) -> None:
        """The rows must be sealed."""
        if len(rows):
            ranks = use - positions + self._bonus(rows, use)
            self._table.rank[rows] = np.maximum(self._table.rank[rows], ranks)

    def _bonus(self, rows: Integers, use: int) -> Integers | int:
        return 0


class Frequency(Lru):
    """Each doubling of a page's uses keeps it for one more mean gap between reuses."""

    _GAP_WEIGHT = 0.01

    def __init__(self, table: PageTable) -> None:
        super().__init__(table)
        self._history = History()
        self._mean_gap = 0.0

    def _bonus(self, rows: Integers, use: int) -> Integers:
        keys = self._table.shelf[rows[0]].spec.page_keys(self._table.page_hash[rows].tolist())
        last_use, uses = self._history.note(keys, use)
        if len(gaps := use - last_use[(last_use > 0) & (last_use < use)]):
            self._mean_gap += (float(gaps.mean()) - self._mean_gap) * self._GAP_WEIGHT
        bonus: Integers = (self._mean_gap * np.log2(uses)).astype(np.int64)
        return bonus


POLICIES = {"lru": Lru, "frequency": Frequency}
