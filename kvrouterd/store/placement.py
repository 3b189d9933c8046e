"""Makes holes of a wanted length in a pool whose free bytes are scattered.

Eviction decides which pages go, by rank alone. Placement then moves unclaimed pages out of the way, so that a
large page does not cost the small pages around it their lives.
"""

from collections.abc import Callable, Iterator

import numpy as np

from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import Shelf
from kvrouterd.store.table import PageTable
from kvrouterd_client._protocol.wire import POOL_SHIFT, Integers

# Copies pages from the given offsets to where the table now has them, in order. The two may overlap.
Mover = Callable[[Shelf, Integers, Integers], None]

_TRIED_HOLES = 16


class Placement:
    """Finds pages by their offsets, and moves them."""

    def __init__(self, table: PageTable) -> None:
        self._table = table
        # Built when first asked for, since a pool of one page size seldom needs it.
        self._row_by_offset: dict[int, int] | None = None

    @property
    def row_by_offset(self) -> dict[int, int]:
        if self._row_by_offset is None:
            used = np.flatnonzero(self._table.state)
            self._row_by_offset = dict(zip(self._table.offset[used].tolist(), used.tolist(), strict=True))
        return self._row_by_offset

    def note_added(self, offsets: Integers, rows: Integers) -> None:
        if self._row_by_offset is not None:
            self._row_by_offset.update(zip(offsets.tolist(), rows.tolist(), strict=True))

    def note_removed(self, offsets: Integers) -> None:
        if self._row_by_offset is not None:
            for offset in offsets.tolist():
                del self._row_by_offset[offset]

    def unclaimed_stretches(self, region: Region) -> tuple[Integers, Integers]:
        """The starts and ends of the space between claimed pages, which can neither move nor go."""
        table = self._table
        rows = np.flatnonzero(table.claims)
        rows = rows[table.offset[rows] >> POOL_SHIFT == region.number]
        rows = rows[np.argsort(table.offset[rows])]
        ends = table.offset[rows] + np.array(
            [each.page_bytes for each in table.shelf[rows].tolist()], np.int64
        )
        return np.append(region.start, ends), np.append(
            table.offset[rows], region.start + region.capacity_bytes
        )

    def pages_in_the_way(self, region: Region, size_bytes: int, coldest_row: int | None) -> Integers | None:
        """Those whose eviction leaves a hole of this size: from the coldest on, if no claim is in the way."""
        starts, ends = self.unclaimed_stretches(region)
        if not len(long := np.flatnonzero(ends - starts >= size_bytes)):
            return None
        start = int(starts[long[0]])
        if coldest_row is not None:
            coldest = int(self._table.offset[coldest_row])
            if ((starts <= coldest) & (coldest + size_bytes <= ends)).any():
                start = coldest
        rows, at = [], start
        while at < start + size_bytes:
            if (row := self.row_by_offset.get(at)) is None:
                at = region.allocator.end_of(at)
            else:
                rows.append(row)
                at += self._table.shelf[row].page_bytes
        return np.array(rows, np.int64)

    def widen_a_hole(self, region: Region, size_bytes: int, max_moved_bytes: int, move: Mover) -> bool:
        """Returns whether there is now a hole of this size."""
        limit_bytes = region.moved_bytes + max_moved_bytes
        for start in region.allocator.largest(_TRIED_HOLES):
            # Widening an earlier one may have filled it.
            if region.allocator.end_of(start) > start:
                self._widen(region, start, size_bytes, limit_bytes, move)
            if region.allocator.largest_bytes >= size_bytes:
                return True
        return False

    def audit(self) -> None:
        if self._row_by_offset is not None:
            used = np.flatnonzero(self._table.state)
            assert self._row_by_offset == {self._table.offset[row]: row for row in used}, (
                "offsets are mislisted"
            )

    def _widen(self, region: Region, start: int, size_bytes: int, limit_bytes: int, move: Mover) -> None:
        """The pages after the hole go to other holes. Those that fit in none slide to its start."""
        allocator, table = region.allocator, self._table
        end = allocator.take(start)
        while end - start < size_bytes:
            if allocator.end_of(end) > end:
                end = allocator.take(end)
                continue
            wanted_bytes = min(size_bytes - (end - start), limit_bytes - region.moved_bytes)
            if not len(rows := np.fromiter(self._movable_run(end, wanted_bytes), np.int64)):
                break
            shelf, sources = table.shelf[rows[0]], table.offset[rows]
            targets = allocator.allocate(shelf.page_bytes, len(rows))
            if len(targets):
                rows, sources = rows[: len(targets)], sources[: len(targets)]
            else:
                targets = sources - (end - start)
                start += len(rows) * shelf.page_bytes
            end += len(rows) * shelf.page_bytes
            self.note_removed(sources)
            self.note_added(targets, rows)
            table.offset[rows] = targets
            region.moved_bytes += len(rows) * shelf.page_bytes
            move(shelf, rows, sources)
        allocator.free(start, end)

    def _movable_run(self, start: int, wanted_bytes: int) -> Iterator[int]:
        """Unclaimed pages of one shelf that lie end to end, until they cover `wanted_bytes`."""
        table, at, shelf = self._table, start, None
        while at < start + wanted_bytes and (row := self.row_by_offset.get(at)) is not None:
            if table.claims[row] or shelf not in (None, table.shelf[row]):
                return
            shelf = table.shelf[row]
            at += shelf.page_bytes
            yield row
