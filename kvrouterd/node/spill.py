"""Moves the coldest pages of a pool to the tier below, just ahead of their eviction."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING

from kvrouterd.serving.daemon import spawn
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import Shelf
from kvrouterd.store.table import State
from kvrouterd_client._wire import Integers

if TYPE_CHECKING:
    from kvrouterd.node.context import NodeContext

_MAX_HEADROOM_BYTES = 256 << 20
_STEP_BYTES = 16 << 20
_STEP_PAGES = 4096
# Nobody waits on a lower tier whose current write has taken this long.
_STALL_S = 0.5


class Spiller:
    def __init__(self, node: "NodeContext", region: Region, lower: Region) -> None:
        self._node, self._region, self._lower = node, region, lower
        region.headroom_bytes = min(_MAX_HEADROOM_BYTES, region.capacity_bytes // 4)
        self._wanted_bytes = 0
        self._task: asyncio.Task[None] | None = None
        self._stepped = asyncio.Event()
        self._step_began_s = 0.0

    def wake(self) -> None:
        if not self._task and self._short_bytes > 0 and self._lower_is_usable:
            self._step_began_s, self._task = time.monotonic(), spawn(self._run())

    async def make_room(self, size_bytes: int, patience_s: float) -> bool:
        self._wanted_bytes += size_bytes
        self.wake()
        deadline_s = time.monotonic() + patience_s
        try:
            while self._task and self._region.free_bytes < size_bytes:
                if (wait_s := min(deadline_s, self._step_began_s + _STALL_S) - time.monotonic()) <= 0:
                    return False
                self._stepped.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait_s):
                        await self._stepped.wait()
            return True
        finally:
            self._wanted_bytes -= size_bytes

    @property
    def _short_bytes(self) -> int:
        return max(self._region.headroom_bytes, self._wanted_bytes) - self._region.free_bytes

    @property
    def _lower_is_usable(self) -> bool:
        disk = self._node.pools.disk
        return not (self._lower.is_disk and disk) or disk.is_writable

    async def _run(self) -> None:
        try:
            while self._short_bytes > 0 and self._lower_is_usable:
                self._step_began_s = time.monotonic()
                if not await self._step():
                    return
                self._stepped.set()
                await asyncio.sleep(0)
        finally:
            self._task = None
            self._stepped.set()

    async def _step(self) -> bool:
        store, region = self._node.store, self._region
        victims = region.order.victims(
            min(self._short_bytes, _STEP_BYTES, region.headroom_bytes // 2), 1, _STEP_PAGES
        )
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
        node, store, table = self._node, self._node.store, self._node.store.table
        ranks = table.rank[rows]
        await node.make_room(self._lower, len(rows) * shelf.page_bytes, _STALL_S)
        copies = node.reserve(shelf, len(rows), self._lower, is_copy=True)
        copied = len(copies) > 0 and await node.pools.copy_on_thread(
            table.offset[copies], table.offset[rows[: len(copies)]], shelf.page_bytes
        )
        # A page that has been used meanwhile stays.
        cold = (table.claims[rows] == 1) & (table.rank[rows] == ranks)
        if copied:
            moving = cold[: len(copies)]
            store.relocate(rows[: len(copies)][moving], copies[moving])
            self._region.spilled_pages += int(moving.sum())
        store.evict(rows[cold])
        node.release(copies)
        node.release(rows)
