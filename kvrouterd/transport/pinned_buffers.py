"""Packing buffers for RDMA: parts of one block, which is registered once."""

import contextlib
import mmap

import numpy as np

from kvrouterd_client._protocol.wire import Bytes


class PinnedBuffers:
    """It never grows, so the memlock limit that was checked at the start stays enough."""

    def __init__(self, size_bytes: int) -> None:
        block = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        # It holds pages, which a core dump must not.
        block.madvise(mmap.MADV_DONTDUMP)
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        self.memory = np.frombuffer(block, np.uint8)
        # The end of each lent buffer, by its start.
        self._lent: dict[int, int] = {}

    def can_pack(self, size_bytes: int, is_first_message: bool) -> bool:
        return self._find_gap(size_bytes) is not None

    def take(self, size_bytes: int) -> Bytes:
        """`can_pack` must have said that there is room."""
        start = self._find_gap(size_bytes)
        assert start is not None
        self._lent[start] = start + size_bytes
        return self.memory[start : start + size_bytes]

    def give_back(self, buffer: Bytes) -> None:
        del self._lent[buffer.ctypes.data - self.memory.ctypes.data]

    def _find_gap(self, size_bytes: int) -> int | None:
        start = 0
        for lent_start, lent_end in sorted(self._lent.items()):
            if start + size_bytes <= lent_start:
                return start
            start = lent_end + -lent_end % mmap.PAGESIZE
        return start if start + size_bytes <= len(self.memory) else None
