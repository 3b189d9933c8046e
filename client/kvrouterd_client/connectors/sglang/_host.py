"""HiCache's host pools, in the client's terms. Nothing here imports SGLang."""

import ctypes
from typing import Any

import numpy as np


def page_span(pool: Any) -> int:
    """How many of a host pool's indices one key covers."""
    return int(getattr(pool, "storage_page_span", None) or pool.page_size)


def host_pages(pool: Any) -> list[Any]:
    """A host pool's memory in place, as `[slot, byte]` arrays. The caller keeps the pool alive.

    Every kind of pool can say where a page's segments are, so its own answer stands for all their layouts.
    A pool that only counts slots has none.
    """
    import torch

    span = page_span(pool)
    slots = pool.size // span

    def segments(slot: int) -> Any:
        return pool.get_page_buffer_meta(torch.arange(slot * span, (slot + 1) * span))

    if (first := segments(0)) is None:
        return []
    starts, sizes = np.array(first, np.int64)
    strides = np.array(segments(1)[0]) - starts if slots > 1 else sizes
    for slot in (slots // 2, slots - 1):
        if (strides < sizes).any() or not np.array_equal(segments(slot), [starts + slot * strides, sizes]):
            raise ValueError(f"kvrouterd cannot use a {type(pool).__name__}: its pages are not evenly spaced")
    return [
        np.ndarray(
            (slots, size),
            np.uint8,
            (ctypes.c_uint8 * ((slots - 1) * stride + size)).from_address(start),
            strides=(stride, 1),
        )
        for start, stride, size in zip(starts.tolist(), strides.tolist(), sizes.tolist(), strict=True)
        if size
    ]
