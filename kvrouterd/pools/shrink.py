"""Replaces the host pool with a smaller one that has its most valuable pages."""

import logging
import mmap
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from operator import call
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kvrouterd.pools.folders import has_format, open_pool_file
from kvrouterd.pools.ledger import Ledger, Recovered
from kvrouterd.pools.notes import NotedPin
from kvrouterd.store.store import MAX_PAGES
from kvrouterd_client._protocol import pool_file
from kvrouterd_client._protocol.pool_file import HEADER_BYTES
from kvrouterd_client._protocol.wire import Integers

log = logging.getLogger(__name__)

_STEP_BYTES = 16 << 20
_PINNED_RANK = 1 << 62


def shrink_host_pool(path: Path, size_bytes: int, pins: Sequence[NotedPin]) -> None:
    """Does nothing unless the file is a larger pool. The caller must have locked the folder.

    The old file is never cut short, since a client may have it mapped. Its memory is freed as the copy
    advances, so the two together take little more than the old one did.
    """
    # A node that was killed while it copied has left one.
    (draft := path.with_suffix(".new")).unlink(missing_ok=True)
    if not path.exists() or (old_bytes := path.stat().st_size - HEADER_BYTES) <= size_bytes:
        return
    with path.open("r+b", buffering=0) as old, mmap.mmap(old.fileno(), 0) as memory:
        if not has_format(path, memory[:16], pool_file.MAGIC, pool_file.FORMAT_VERSION):
            path.unlink()
            return
        header = np.frombuffer(memory[:HEADER_BYTES], "<u8").copy()
        # Ends every claim, so that a client which reads freed space has a miss.
        header[pool_file.GENERATIONS_WORD :] += np.uint64(1)
        memory[:HEADER_BYTES] = header.tobytes()
        with closing(pool_file.PoolLocks(path)) as locks:
            first_lock = pool_file.ALLOCATION_LOCKS
            in_use = [
                (start - first_lock, end - first_lock)
                for start, end in locks.of_others(first_lock, first_lock + old_bytes)
            ]
        with closing(Ledger(path.with_suffix(""), int(header[3]), call, MAX_PAGES)) as ledger:
            found = list(ledger.read(old_bytes))
            places, offsets, page_bytes = _choose(found, size_bytes, pins, in_use)
            header[3] = 1 + secrets.randbits(63)
            try:
                with open(open_pool_file(draft), "wb") as new:
                    new.write(header.tobytes())
                    # An engine that allocated slots there still computes in them.
                    _copy(memory, new, offsets, page_bytes, may_free=not in_use)
                ledger.replace(int(header[3]), places, np.cumsum(page_bytes) - page_bytes)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    pages = sum(len(each.hashes) for each in found)
    log.warning(
        "the host pool was %d bytes and is now %d, so it keeps %d of its %d pages",
        *(old_bytes, size_bytes, len(places), pages),
    )


def _choose(
    found: Sequence[Recovered], size_bytes: int, pins: Sequence[NotedPin], in_use: Sequence[tuple[int, int]]
) -> tuple[Integers, Integers, Integers]:
    """Pinned pages, then those that would be evicted last: their places, offsets and sizes, by offset."""
    pinned: defaultdict[bytes, set[bytes]] = defaultdict(set)
    for pin in pins:
        if pin.expires_unix_s > time.time():
            pinned[pin.shelf_id].update(pin.hashes)
    columns = [np.zeros((4, 0), np.int64)]
    for shelf in found:
        is_pinned = np.array([each in pinned[shelf.spec.id] for each in shelf.hashes])
        sizes = np.full(len(shelf.hashes), shelf.spec.page_bytes)
        columns.append(np.stack([shelf.places, shelf.offsets, sizes, shelf.ranks + is_pinned * _PINNED_RANK]))
    places, offsets, page_bytes, ranks = np.concatenate(columns, axis=1)
    chosen = np.argsort(-ranks, kind="stable")
    for start, end in in_use:
        chosen = chosen[(offsets[chosen] >= end) | (offsets[chosen] + page_bytes[chosen] <= start)]
    chosen = chosen[np.cumsum(page_bytes[chosen]) <= size_bytes]
    chosen = chosen[np.argsort(offsets[chosen])]
    return places[chosen], offsets[chosen], page_bytes[chosen]


def _copy(old: mmap.mmap, new: BinaryIO, offsets: Integers, page_bytes: Integers, may_free: bool) -> None:
    freed_to = -(-HEADER_BYTES // mmap.PAGESIZE) * mmap.PAGESIZE
    for start, size in zip((offsets + HEADER_BYTES).tolist(), page_bytes.tolist(), strict=True):
        if may_free and (unread_bytes := start - start % mmap.PAGESIZE - freed_to) >= _STEP_BYTES:
            # A file system that cannot free a part of a file needs room for both.
            with suppress(OSError):
                old.madvise(mmap.MADV_REMOVE, freed_to, unread_bytes)
            freed_to += unread_bytes
        new.write(old[start : start + size])
