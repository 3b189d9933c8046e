"""One group's slots in a node's pool, and the lock that keeps them the engine's."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from kvrouterd_client import _pool
from kvrouterd_client._identity import ShelfSpec
from kvrouterd_client._mapping import LapsedError, MappedPools
from kvrouterd_client._proto import engine_pb2


class Extent:
    def __init__(self, pools: MappedPools, spec: ShelfSpec, slots: int, place: engine_pb2.Allocated) -> None:
        self.spec, self.slots, self.place = spec, slots, place
        self.published = np.zeros(slots, np.bool_)
        # Tells the current session that the slots are free.
        self.give_back: Callable[[], None] | None = None
        self._header, self._locks = pools.header, _pool.PoolLocks(pools.path)
        start = _pool.ALLOCATION_LOCKS + place.offset
        self._locks.lock(start, start + slots * spec.page_bytes)
        if pools.generation != place.generation:
            self._locks.close()
            raise LapsedError

    def memory(self, pools: MappedPools) -> Any:
        """A row of bytes for each slot. The lock lasts as long as any view of it, whatever else is closed."""
        size_bytes = self.slots * self.spec.page_bytes
        shared = pools.rows(self.place.offset, 1, size_bytes, size_bytes)[0]
        if isinstance(shared, np.ndarray):
            owner: Any = (ctypes.c_uint8 * size_bytes).from_buffer(shared.data)
            memory: Any = np.frombuffer(owner, np.uint8)
        else:
            memory = sys.modules["torch"].from_dlpack(shared)  # For a storage of its own.
            owner = memory.untyped_storage()
        weakref.finalize(owner, self._close).atexit = False
        return memory.reshape(self.slots, self.spec.page_bytes)

    def outlived_its_node(self) -> bool:
        """If so, it ends the claims that the node gave, so that no other client trusts what it reads."""
        if any(self._locks.of_others(0, 1)):
            return False
        self._header[_pool.GENERATIONS_WORD :] += np.uint64(1)
        return True

    def _close(self) -> None:
        self._locks.close()
        if self.give_back:
            self.give_back()
