"""Moves the coldest pages of a pool to the tier below, just ahead of their eviction."""

import asyncio

from kvrouterd.node.memory.space_queue import SpaceQueue
from kvrouterd.pools.pools import Pools
from kvrouterd.serving.daemon import spawn
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import Shelf
from kvrouterd.store.store import Store
from kvrouterd.store.table import State
from kvrouterd_client._protocol.wire import Integers

_MAX_HEADROOM_BYTES = 256 << 20
_STEP_BYTES = 16 << 20
_STEP_PAGES = 4096
# Nobody waits on a lower tier whose current write has taken this long.
_STALL_S = 0.5


class Spiller:
    """Keeps a region's headroom free, and whatever more the space queue's waiters want."""

    def __init__(
        self,
        store: Store,
        pools: Pools,
        queue: SpaceQueue,
        region: Region,
        lower: Region,
        lower_spiller: "Spiller | None" = None,
    ) -> None:
        self._store = store
        self._pools = pools
        self._queue = queue
        self._region = region
        self._lower = lower
        self._lower_spiller = lower_spiller
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._stalls_at_s = 0.0
        region.headroom_bytes = min(_MAX_HEADROOM_BYTES, region.capacity_bytes // 4)
        queue.on_demand[region] = self.wake

    def wake(self) -> None:
        if not self._task and self._short_bytes > 0 and self._lower_is_usable:
            self._stalls_at_s = self._loop.time() + _STALL_S
            self._task = spawn(self._run())

    def is_worth_waiting_for(self, size_bytes: int) -> bool:
        return self._is_freeing(size_bytes) and self._loop.time() < self._stalls_at_s

    async def make_room(self, size_bytes: int, patience_s: float) -> bool:
        """Returns False if the lower tier did not keep up."""
        deadline_s = self._loop.time() + patience_s
        return await self._queue.wait(
            self._region,
            size_bytes,
            lambda: not self._is_freeing(size_bytes),
            lambda: min(deadline_s, self._stalls_at_s),
        )

    def _is_freeing(self, size_bytes: int) -> bool:
        return self._task is not None and self._region.free_bytes < size_bytes

    @property
    def _short_bytes(self) -> int:
        region = self._region
        return max(region.headroom_bytes, self._queue.wanted_bytes(region)) - region.free_bytes

    @property
    def _lower_is_usable(self) -> bool:
        disk = self._pools.disk
        return not (self._lower.is_disk and disk) or disk.is_writable

    async def _run(self) -> None:
        try:
            while self._short_bytes > 0 and self._lower_is_usable:
                self._stalls_at_s = self._loop.time() + _STALL_S
                if not await self._step():
                    return
                self._queue.wake_for_spill()
                await asyncio.sleep(0)
        finally:
            self._task = None
            self._queue.wake_for_spill()

    async def _step(self) -> bool:
        """Returns whether it found anything to move."""
        store = self._store
        step_bytes = min(self._short_bytes, _STEP_BYTES, self._region.headroom_bytes // 2)
        victims = self._region.order.victims(step_bytes, 1, _STEP_PAGES)
        kept = store.table.state[victims] == State.KEPT
        store.evict(victims[~kept])
        by_shelf = list(store.by_shelf(victims[kept]))
        for _, rows in by_shelf:
            store.claim(rows)
        for shelf, rows in by_shelf:
            # In the order of their space, so that a prefix is one long write, and later one long read.
            await self._move(shelf, rows[store.table.offset[rows].argsort()])
        return len(victims) > 0

    async def _move(self, shelf: Shelf, rows: Integers) -> None:
        store = self._store
        table = store.table
        ranks = table.rank[rows]
        if self._lower_spiller:
            await self._lower_spiller.make_room(len(rows) * shelf.page_bytes, _STALL_S)
        copies = store.reserve(shelf, len(rows), self._lower, is_copy=True)
        if self._lower_spiller:
            self._lower_spiller.wake()
        copied = len(copies) > 0 and await self._pools.copy_on_thread(
            table.offset[copies], table.offset[rows[: len(copies)]], shelf.page_bytes
        )
        # A page that has been used meanwhile stays.
        cold = (table.claims[rows] == 1) & (table.rank[rows] == ranks)
        if copied:
            moving = cold[: len(copies)]
            store.relocate(rows[: len(copies)][moving], copies[moving])
            self._region.spilled_pages += int(moving.sum())
        store.evict(rows[cold])
        store.release(copies)
        store.release(rows)
        self._queue.wake()
