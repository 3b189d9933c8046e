"""One group's slots in a node's pool, and the lock that keeps them the engine's."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from kvrouterd_client._protocol import pool_file
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._session.mapping import LapsedError, MappedPools


class AllocatedSlots:
    """The slots that a node has allocated for one group."""

    def __init__(self, pools: MappedPools, spec: ShelfSpec, slots: int, place: engine_pb2.Allocated) -> None:
        self.spec = spec
        self.slots = slots
        self.place = place
        self.published = np.zeros(slots, np.bool_)
        # Tells the current session that the slots are free.
        self.give_back: Callable[[], None] | None = None
        self._header = pools.header
        self._locks = pool_file.PoolLocks(pools.path)
        start = pool_file.ALLOCATION_LOCKS + place.offset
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
        self._header[pool_file.GENERATIONS_WORD :] += np.uint64(1)
        return True

    def _close(self) -> None:
        self._locks.close()
        if self.give_back:
            self.give_back()
