"""Makes room for a store before it reserves, so that the reservation loses no page and takes no time."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack

from kvrouterd.node.memory.memory import Memory
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf

# Placing a page may move several times its size, so the event loop gets a turn after this much.
_STEP_BYTES = 16 << 20
# The most that is spilled for each byte that is stored.
_SPILLED_FACTOR = 4


def needs_room(memory: Memory, shelf: Shelf, pages: int, region: Region) -> bool:
    size_bytes = pages * shelf.page_bytes
    if memory.would_lose_pages(region, size_bytes):
        return True
    may_move = (
        region is memory.host
        and region.is_mixed_with(shelf.page_bytes)
        and region.allocator.largest_bytes < size_bytes
    )
    return may_move and (size_bytes > _STEP_BYTES or memory.has_tier_below(region))


async def make_room(
    memory: Memory, shelf: Shelf, hashes: Sequence[bytes], region: Region, patience_s: float, held: ExitStack
) -> bool:
    """Returns False if a lower tier did not keep up. The room lasts until the caller next awaits.

    Meanwhile `held` claims it, so a caller that cancels this can close `held` and use the room at once.
    """
    store, loop = memory.store, asyncio.get_running_loop()
    deadline_s, rows = loop.time() + patience_s, shelf.find(hashes)
    present = rows[rows != ABSENT]
    missing = len(rows) - len(present)
    if not (region is memory.host and region.is_mixed_with(shelf.page_bytes)):
        return await memory.make_room(region, missing * shelf.page_bytes, patience_s)
    # The prefix's head must not make room for its tail.
    store.claim(present)
    held.callback(memory.release, present)
    spills = memory.has_tier_below(region)
    with held:
        if spills and store.placeable_pages(shelf, missing, region) < missing:
            # The pages that are on their way down are claimed, and may lie all over the pool.
            await memory.make_room(region, region.headroom_bytes, patience_s)
        missing = store.placeable_pages(shelf, missing, region)
        spill_limit_bytes = _SPILLED_FACTOR * missing * shelf.page_bytes
        step_pages = max(1, _STEP_BYTES // shelf.page_bytes)
        # Loads come first.
        while not memory.space_queue.has_blocked:
            if not (pages := min(missing, step_pages, memory.spare_pages(shelf))):
                break
            rows = memory.reserve(shelf, pages, region, may_evict=not spills)
            held.callback(memory.release, rows)
            missing -= len(rows)
            short_bytes = (pages - len(rows)) * shelf.page_bytes
            spill_limit_bytes -= short_bytes
            if not short_bytes:
                await asyncio.sleep(0)
            elif not spills or spill_limit_bytes < 0:
                break
            elif not await memory.make_room(
                region, region.free_bytes + short_bytes, deadline_s - loop.time()
            ):
                return False
        return True
