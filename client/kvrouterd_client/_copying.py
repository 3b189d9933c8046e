"""Copies between pool pages and an engine's slots, one band of a run of pages at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kvrouterd_client._layout import Layout
from kvrouterd_client._wire import Bytes, Integers, runs

# Bytes that are checksummed and copied together, so that the second pass finds them in cache.
_STEP_BYTES = 1 << 20
# From this size on, one plain copy a page beats numpy's gather, which goes through a temporary.
_PLAIN_COPY_BYTES = 16 << 10


@dataclass(frozen=True, eq=False)
class _Span:
    """Parts that one numpy call can copy. `tensor` is [slot, part, ...]."""

    tensor: Any
    start_byte: int
    end_byte: int

    def in_pages(self, rows: Bytes) -> Any:
        words = rows[:, self.start_byte : self.end_byte].view(self.tensor.dtype)
        return words.reshape(len(rows), *self.tensor.shape[1:])


class CopyPlan:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout  # Keeps the memory that the spans point into.
        self._spans = [
            list(_spans([part.raw for layer in band for part in layout.layers[layer]]))
            for band in layout.bands
        ]

    def scatter(self, band: int, rows: Bytes, slots: Integers) -> None:
        index = _as_slice(slots)
        for span in self._spans[band]:
            span.tensor[slots if index is None else index] = span.in_pages(rows)

    def gather(self, band: int, rows: Bytes, slots: Integers) -> None:
        index = _as_slice(slots)
        for span in self._spans[band]:
            pages = span.in_pages(rows)
            if index is None and span.end_byte - span.start_byte >= _PLAIN_COPY_BYTES:
                for page, slot in enumerate(slots.tolist()):
                    pages[page] = span.tensor[slot]
            else:
                pages[...] = span.tensor[slots if index is None else index]


def steps(pool: Bytes, offsets: Integers, row_bytes: int, bands: int) -> Iterator[tuple[int, int, Bytes]]:
    """Cuts pages into (start, stop, rows): evenly spaced in the pool, and few enough to stay in cache."""
    most_pages = max(1, _STEP_BYTES * bands // row_bytes)
    # Single bands of whole pages lie further apart than their size.
    spacing = max(row_bytes, int(np.abs(np.diff(offsets)).min())) if len(offsets) > 1 else row_bytes
    for run_start, run_stop in runs(offsets, spacing):
        for start in range(run_start, run_stop, most_pages):
            pages = min(most_pages, run_stop - start)
            rows: Bytes = np.ndarray((pages, row_bytes), np.uint8, pool, int(offsets[start]), (spacing, 1))
            yield start, start + pages, rows


def _as_slice(slots: Integers) -> slice | None:
    first = int(slots[0])
    consecutive = int(slots[-1]) - first == len(slots) - 1 and len(runs(slots, 1)) == 1
    return slice(first, first + len(slots)) if consecutive else None


def _spans(parts: Sequence[Any]) -> Iterator[_Span]:
    """Engines often cut their layers from one allocation. Evenly spaced parts are copied as one tensor."""
    first = start_byte = 0
    while first < len(parts):
        head, count = parts[first], 1
        spacing = _spacing(head, parts[first + 1]) if first + 1 < len(parts) else None
        while (
            spacing
            and first + count < len(parts)
            and _spacing(*parts[first + count - 1 : first + count + 1]) == spacing
        ):
            count += 1
        shape = (head.shape[0], count, *head.shape[1:])
        tensor = as_strided(head, shape, (head.strides[0], spacing or 0, *head.strides[1:]))
        end_byte = start_byte + math.prod(shape[1:]) * head.itemsize
        yield _Span(tensor, start_byte, end_byte)
        first, start_byte = first + count, end_byte


def _spacing(part: Any, following: Any) -> int | None:
    if (part.shape, part.strides, part.dtype) != (following.shape, following.strides, following.dtype):
        return None
    spacing = int(following.ctypes.data - part.ctypes.data)
    extent_bytes = sum(abs(stride) * size for stride, size in zip(part.strides, part.shape, strict=True))
    # If the pool lay between two distant parts, numpy would see an overlap and copy twice.
    return spacing if abs(spacing) <= extent_bytes + (4 << 20) else None
