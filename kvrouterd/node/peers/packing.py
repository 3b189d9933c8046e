"""Buffers in which an owner packs scattered pages into one message."""

import asyncio
import contextlib
import mmap
from typing import Protocol

import numpy as np

from kvrouterd_client._protocol.wire import Bytes

# Past this, a pull packs one message only, and its reader asks again for the rest.
_BUDGET_BYTES = 256 << 20
# Longer than a link may stall, so that a buffer stays mapped for a reader whose link has just been closed.
_IDLE_S = 5.0


class Buffers(Protocol):
    """What a reply needs of them. With RDMA they are the transport's, which has registered them."""

    def can_pack(self, size_bytes: int, is_first_message: bool) -> bool: ...

    def take(self, size_bytes: int) -> Bytes: ...

    def give_back(self, buffer: Bytes) -> None: ...


class PackingBuffers:
    """Recycles buffers, and unmaps those that have been idle for a while."""

    def __init__(self) -> None:
        self._lent_bytes = 0
        # By size: each buffer, and the timer that will forget it.
        self._idle: dict[int, dict[asyncio.TimerHandle, Bytes]] = {}

    @property
    def spare_bytes(self) -> int:
        return max(0, _BUDGET_BYTES - self._lent_bytes)

    def can_pack(self, size_bytes: int, is_first_message: bool) -> bool:
        return is_first_message or size_bytes <= self.spare_bytes

    def take(self, size_bytes: int) -> Bytes:
        size_bytes = 1 << (size_bytes - 1).bit_length()
        self._lent_bytes += size_bytes
        if idle := self._idle.get(size_bytes):
            timer, buffer = idle.popitem()
            timer.cancel()
            return buffer
        # A mapping of its own goes back to the system when it is dropped, which the heap's memory may not.
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)

    def give_back(self, buffer: Bytes) -> None:
        self._lent_bytes -= len(buffer)
        idle = self._idle.setdefault(len(buffer), {})
        timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(_IDLE_S, lambda: idle.pop(timer))
        idle[timer] = buffer
