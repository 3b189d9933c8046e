"""Pages in a pool, viewed as the rows of an array."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.identity import band_digests
from kvrouterd_client._protocol.wire import POOL_SHIFT, Bytes, Digests, Flags, Integers, runs

# Bytes that are hashed and copied together, so that the second pass finds them in cache.
STEP_BYTES = 1 << 20

# Views (offset, rows, bytes in each, bytes from one to the next).
RowsAt = Callable[[int, int, int, int], Any]


def rows_in(memory: Any, start: int, count: int, row_bytes: int, spacing_bytes: int) -> Any:
    """Evenly spaced rows of a numpy array or a torch tensor of bytes."""
    if isinstance(memory, np.ndarray):
        rows: Bytes = np.ndarray((count, row_bytes), np.uint8, memory, start, (spacing_bytes, 1))
        return rows
    return memory.as_strided((count, row_bytes), (spacing_bytes, 1), memory.storage_offset() + start)


def stretches(rows_at: RowsAt, offsets: Integers, row_bytes: int) -> Iterator[tuple[int, Any]]:
    """Cuts pages into runs that are evenly spaced in one pool. Yields each run's first page, and its rows."""
    if len(offsets) == 1:
        yield 0, rows_at(offsets.item(), 1, row_bytes, row_bytes)
        return
    # Single bands of whole pages lie further apart than their size.
    spacing = max(row_bytes, int(np.abs(offsets[1:] - offsets[:-1]).min(initial=1 << POOL_SHIFT)))
    spacing = spacing if spacing < 1 << POOL_SHIFT - 1 else row_bytes
    for start, stop in runs(offsets, spacing):
        yield start, rows_at(offsets.item(start), stop - start, row_bytes, spacing)


def steps(rows_at: RowsAt, offsets: Integers, row_bytes: int, step_bytes: int) -> Iterator[tuple[slice, Any]]:
    """`stretches`, cut to about `step_bytes`. Yields which pages each step has, and their rows."""
    step_pages = max(1, step_bytes // row_bytes)
    for start, rows in stretches(rows_at, offsets, row_bytes):
        for first in range(0, len(rows), step_pages):
            last = min(first + step_pages, len(rows))
            yield slice(start + first, start + last), rows[first:last]


def intact(rows: Any, digests: Digests) -> Flags:
    """Which rows have the digests that they should."""
    matches: Flags = np.array(band_digests(rows), np.uint64) == digests
    return matches


def pack_rows(pool: Bytes, offsets: Integers, rows: Bytes) -> None:
    """Copies pages of a host pool into `rows`."""
    if kernel.INSTRUCTION_SETS and rows.shape[1] >= kernel.MIN_KERNEL_BAND_BYTES:
        kernel.copy_rows(pool, offsets, rows)
        return
    for start, in_pool in stretches(partial(rows_in, pool), offsets, rows.shape[1]):
        rows[start : start + len(in_pool)] = in_pool


def unpack_rows(pool: Bytes, offsets: Integers, rows: Bytes) -> None:
    """Copies `rows` into pages of a host pool."""
    for start, in_pool in stretches(partial(rows_in, pool), offsets, rows.shape[1]):
        in_pool[:] = rows[start : start + len(in_pool)]
