"""Facts about pages, as parallel arrays with one row a page."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrouterd_client._protocol.wire import MAX_BANDS, Integers

NO_ROWS = np.zeros(0, np.int64)


class State:
    """Plain integers, because numpy takes several times as long over an enum."""

    UNUSED = 0
    # Being written, or dropped while claimed. Invisible; freed by its last release.
    HIDDEN = 1
    # Sealed and visible on this node, but not announced: fetched for a load that keeps no copy.
    TRANSIENT = 2
    # Sealed, visible and announced.
    KEPT = 3


def divide(rows: Integers, values: NDArray[Any], wanted: int) -> tuple[Integers, Integers]:
    """The rows whose value is `wanted`, and the others. Usually one is empty, which needs no masks."""
    if not (matches := values.tolist().count(wanted)):
        return NO_ROWS, rows
    if matches == len(rows):
        return rows, NO_ROWS
    return rows[values == wanted], rows[values != wanted]


class PageTable:
    def __init__(self) -> None:
        self.state = np.zeros(0, np.uint8)
        self.offset = np.zeros(0, np.int64)
        self.claims = np.zeros(0, np.int32)
        # Those of the claims that are no transfer's: pins, offers and allocations.
        self.standing = np.zeros(0, np.int16)
        # False for a page that must not outlive the node.
        self.durable = np.zeros(0, np.bool_)
        # The number of the quota that it counts against, or 0.
        self.quota = np.zeros(0, np.int16)
        self.rank = np.zeros(0, np.int64)
        self.checksums = np.zeros((0, MAX_BANDS), np.uint64)
        self.shelf = np.zeros(0, object)
        self.page_hash = np.zeros(0, object)
        self.unused_rows: list[int] = []

    @property
    def used_rows(self) -> int:
        return len(self.state) - len(self.unused_rows)

    def take(self, count: int) -> Integers:
        if count > len(self.unused_rows):
            self._grow(max(count, len(self.state) // 4, 64))
        first = len(self.unused_rows) - count
        rows = np.array(self.unused_rows[first:], np.int64)
        del self.unused_rows[first:]
        return rows

    def give_back(self, rows: Integers) -> None:
        self.state[rows] = State.UNUSED
        self.shelf[rows] = self.page_hash[rows] = None
        self.unused_rows += rows.tolist()

    def _grow(self, added: int) -> None:
        self.unused_rows += range(len(self.state), len(self.state) + added)
        for name, column in list(vars(self).items()):
            if isinstance(column, np.ndarray):
                setattr(
                    self, name, np.concatenate([column, np.zeros((added, *column.shape[1:]), column.dtype)])
                )
