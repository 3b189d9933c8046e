"""Free space in a pool, as byte extents that merge with their neighbours."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

import numpy as np
from sortedcontainers import SortedList

from kvrouterd_client._protocol.wire import Integers


class Allocator:
    def __init__(self, start: int, end: int) -> None:
        self.free_bytes = 0
        self._end_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}
        self._by_size = SortedList()  # of (bytes, start)
        self._add(start, end)

    def allocate(self, page_bytes: int, pages: int) -> Integers:
        """Returns the offsets of up to `pages` pages, in as few runs as possible.

        The best fit keeps long extents whole, and hands just-freed space out again while it is in cache.
        """
        offsets: list[int] = []
        while (missing := pages - len(offsets)) and self._by_size:
            fit = self._by_size.bisect_left((missing * page_bytes, 0))
            size, start = self._by_size[min(fit, len(self._by_size) - 1)]
            taken_bytes = min(missing, size // page_bytes) * page_bytes
            if not taken_bytes:
                break
            self._remove(start)
            if taken_bytes < size:
                self._add(start + taken_bytes, start + size)
            offsets += range(start, start + taken_bytes, page_bytes)
        return np.array(offsets, np.int64)

    @property
    def largest_bytes(self) -> int:
        return int(self._by_size[-1][0]) if self._by_size else 0

    def largest(self, count: int) -> list[int]:
        """The starts of the largest extents."""
        return [start for _, start in self._by_size[: -count - 1 : -1]]

    def end_of(self, start: int) -> int:
        """The end of the free extent that starts here, or `start` if none does."""
        return self._end_by_start.get(start, start)

    def take(self, start: int) -> int:
        """Takes the whole extent that starts here, and returns its end."""
        return self._remove(start)

    def carve(self, wanted: Iterable[tuple[int, int]]) -> None:
        """Takes particular extents, which must be free, in ascending order."""
        starts, current = sorted(self._end_by_start), -1
        for start, end in wanted:
            current = max(current, starts[bisect_right(starts, start) - 1])
            free_end = self._remove(current)
            assert current <= start and end <= free_end, "carved space that is not free"
            if current < start:
                self._add(current, start)
            if end < free_end:
                self._add(current := end, free_end)

    def free(self, start: int, end: int) -> None:
        if start in self._start_by_end:
            start = self._start_by_end[start]
            self._remove(start)
        if end in self._end_by_start:
            end = self._remove(end)
        self._add(start, end)

    def extents(self) -> Iterator[tuple[int, int]]:
        return iter(self._end_by_start.items())

    def audit(self) -> None:
        extents = self._end_by_start
        assert self._start_by_end == {end: start for start, end in extents.items()}, "extent ends differ"
        assert list(self._by_size) == sorted((end - start, start) for start, end in extents.items())
        assert self.free_bytes == sum(size for size, _ in self._by_size), "free bytes are miscounted"
        assert not extents.keys() & self._start_by_end.keys(), "neighbouring extents are not merged"

    def _add(self, start: int, end: int) -> None:
        self._end_by_start[start] = end
        self._start_by_end[end] = start
        self._by_size.add((end - start, start))
        self.free_bytes += end - start

    def _remove(self, start: int) -> int:
        end = self._end_by_start.pop(start)
        del self._start_by_end[end]
        self._by_size.remove((end - start, start))
        self.free_bytes -= end - start
        return end
