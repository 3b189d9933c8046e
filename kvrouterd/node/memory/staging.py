"""Copies pages that are on this node to where their reader can get at them."""

from collections.abc import Coroutine
from typing import Any

from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.store.shelf import Shelf
from kvrouterd_client._protocol.wire import Integers


def can_stage(memory: Memory) -> bool:
    """A disk that hangs must not come to hold the whole pool."""
    return memory.staging_bytes < 2 * memory.window_bytes or not memory.staging_bytes


def stage(
    memory: Memory, metrics: NodeMetrics, shelf: Shelf, origin: Integers, rows: Integers
) -> Coroutine[Any, Any, bool]:
    """Returns the copy, which says whether it worked. Pages that cannot be read are dropped.

    `shelf` says what to copy: whole pages, or one band. The caller holds claims on both sets of rows
    until the copy ends. Its bytes count against `can_stage` at once, before it has started.
    """
    size_bytes = len(rows) * shelf.page_bytes
    memory.staging_bytes += size_bytes

    async def copy() -> bool:
        memory.set_checksums(shelf, rows, memory.checksums(shelf, origin))
        targets = memory.offsets(shelf, rows)
        copied = await memory.pools.copy_on_thread(targets, memory.offsets(shelf, origin), shelf.page_bytes)
        memory.staging_bytes -= size_bytes
        memory.space_queue.wake()
        if not copied:
            memory.drop(origin)
        elif memory.on_disk(origin[:1]).any():
            metrics.disk_read_bytes.inc(size_bytes)
        return copied

    return copy()
