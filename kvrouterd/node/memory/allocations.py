"""Pool space that serves as engines' slots. It is theirs for as long as they hold its lock.

Each slot is a hidden page with a standing claim. Publishing seals it and retracting drops it. So when its
engine has gone, releasing the claims leaves the published pages as any others, and frees the rest.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvrouterd.node.memory.memory import Memory
from kvrouterd.serving.daemon import spawn
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import Shelf
from kvrouterd.store.table import State
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.pool_file import ALLOCATION_LOCKS
from kvrouterd_client._protocol.wire import POOL_SHIFT, Integers, unpack_integers

MAX_SLOTS = 1 << 20
_ALIGNMENT_BYTES = 256
_FIRST_POLL_S = 0.01
_LAST_POLL_S = 0.5
_RETRACT_POLL_S = 0.002


@dataclass(eq=False)
class Allocation:
    """One group's slots, end to end in a pool."""

    start: int
    end: int
    rows: Integers
    # None for space that was found locked at start, until its engine says what it is.
    shelf: Shelf | None = None
    # Ends the session that has it. Without one, a task waits for the lock to go.
    close_session: Callable[[], None] | None = None
    watcher: asyncio.Task[None] | None = None


async def until_unlocked(memory: Memory, kind: int, start: int, end: int) -> None:
    poll_s = _FIRST_POLL_S
    while any(memory.pools.host.locked(kind, start, end)):
        await asyncio.sleep(poll_s)
        poll_s = min(2 * poll_s, _LAST_POLL_S)


def filler(size_bytes: int, tenant: str = "") -> Shelf:
    """A shelf whose one page stands for a stretch of space."""
    return Shelf(ShelfSpec({"tenant": tenant}, Shard(), (size_bytes,)))


class Allocations:
    """The node's allocations, which outlast sessions and restarts."""

    def __init__(self, memory: Memory, incarnation: int) -> None:
        self._memory = memory
        self._incarnation = incarnation
        self._by_start: dict[int, Allocation] = {}

    def size_bytes(self) -> int:
        return sum(each.end - each.start for each in self._by_start.values())

    def pool_id(self, offset: int) -> int:
        """A GPU pool dies with its node."""
        return self._incarnation if offset >> POOL_SHIFT else self._memory.pools.host.id

    def create(self, shelf: Shelf, slots: int, region: Region) -> Allocation | None:
        memory = self._memory
        size_bytes = slots * shelf.page_bytes
        if not 0 < slots <= MAX_SLOTS:
            raise ValueError(f"an allocation must have 1 to {MAX_SLOTS} slots, not {slots}")
        if (
            size_bytes > region.capacity_bytes
            or memory.store.table.used_rows + slots > memory.store.max_pages
        ):
            return None
        space = filler(size_bytes + _ALIGNMENT_BYTES, shelf.spec.identity.get("tenant", ""))
        # Other clients' loads must still be able to pass through the host pool.
        if (
            region is memory.host
            and region.claimed_bytes + size_bytes + memory.window_bytes > region.capacity_bytes
        ):
            return None
        if not len(rows := memory.store.reserve_run(space, region)):
            return None
        start = -(-int(memory.store.table.offset[rows[0]]) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        memory.store.abort(rows)
        return self._add(shelf, start, slots)

    def resume(self, shelf: Shelf, slots: int, earlier: engine_pb2.Allocated) -> Allocation | None:
        found = self._by_start.get(earlier.offset)
        start = earlier.offset
        if not found or earlier.pool_id != self.pool_id(start) or found.shelf not in (None, shelf):
            return None
        if found.end != start + slots * shelf.page_bytes or slots > MAX_SLOTS:
            return None
        if found.close_session:
            found.close_session()
        if found.watcher:
            found.watcher.cancel()
        if found.shelf:
            return found
        self._end(found)
        return self._add(shelf, start, slots)

    def recover(self, start: int, end: int) -> None:
        """For a free range that an engine of the last run has locked."""
        found = self._add(filler(end - start), start, 1)
        found.shelf = None
        self.abandon(found)

    def abandon(self, allocation: Allocation) -> None:
        async def watch() -> None:
            await until_unlocked(self._memory, ALLOCATION_LOCKS, allocation.start, allocation.end)
            self._end(allocation)

        allocation.close_session = None
        allocation.watcher = spawn(watch())

    def slot_rows(self, allocation: Allocation, slots: engine_pb2.Slots) -> Integers:
        indexes = unpack_integers(slots.indexes)
        if len(indexes) and not 0 <= indexes.min() <= indexes.max() < len(allocation.rows):
            raise ValueError(f"a slot is out of range: the allocation has {len(allocation.rows)}")
        if len(np.unique(indexes)) < len(indexes):
            raise ValueError("a slot is given twice")
        return allocation.rows[indexes]

    def check_unpublished(self, rows: Integers) -> None:
        if (self._memory.store.table.state[rows] != State.HIDDEN).any():
            raise ValueError("a slot is published: retract it first")

    async def retract(self, rows: Integers, is_allocated: Callable[[], bool]) -> None:
        memory = self._memory
        while is_allocated():
            # Again at each turn, since a store that is publishing the slots may seal them yet.
            memory.drop(rows)
            if not memory.store.in_transfer(rows):
                return
            await asyncio.sleep(_RETRACT_POLL_S)

    def _add(self, shelf: Shelf, start: int, slots: int) -> Allocation:
        rows = self._memory.store.reserve_at(shelf, start + shelf.page_bytes * np.arange(slots))
        self._memory.store.stand(rows)
        self._by_start[start] = Allocation(start, start + slots * shelf.page_bytes, rows, shelf)
        return self._by_start[start]

    def _end(self, allocation: Allocation) -> None:
        del self._by_start[allocation.start]
        self._memory.store.unstand(allocation.rows)
        self._memory.release(allocation.rows)
