"""Copies between pool pages and an engine's slots, one band of a run of pages at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kvrouterd_client._devices import DeviceStreams
from kvrouterd_client._group import GroupLayout
from kvrouterd_client._identity import band_digests
from kvrouterd_client._wire import POOL_SHIFT, Bytes, Digests, Flags, Integers, runs

# Bytes that are checksummed and copied together, so that the second pass finds them in cache.
_STEP_BYTES = 1 << 20
# On a device, each step costs kernel launches.
_DEVICE_STEP_BYTES = 16 << 20
# From this size on, one plain copy a page beats numpy's gather, which goes through a temporary.
_PLAIN_COPY_BYTES = 16 << 10

# Views (offset, rows, bytes in each, bytes from one to the next).
RowsAt = Callable[[int, int, int, int], Any]


class Heads(NamedTuple):
    """Which heads of a stored page go where in this rank's tensors."""

    stored: int
    first_in_page: int
    first_in_tensor: int
    copied: int


@dataclass(frozen=True, eq=False)
class _Span:
    """Parts that one call can copy. `tensor` is [slot, part, ...]."""

    tensor: Any
    start_byte: int
    end_byte: int
    word: np.dtype[Any]
    stored_shape: tuple[int, ...]
    heads: slice | None

    def in_pages(self, rows: Bytes) -> Any:
        words = (
            rows[:, self.start_byte : self.end_byte].view(self.word).reshape(len(rows), *self.stored_shape)
        )
        return words if self.heads is None else words[:, :, self.heads]

    def in_device_pages(self, rows: Any) -> Any:
        # Copied first, since torch views bytes as words only where they are aligned.
        packed = rows.new_empty((len(rows), self.end_byte - self.start_byte)).copy_(
            rows[:, self.start_byte : self.end_byte]
        )
        words = packed.view(self.tensor.dtype).reshape(len(rows), *self.stored_shape)
        return words if self.heads is None else words[:, :, self.heads]


class CopyPlan:
    """Between one shelf and one group's tensors, whatever their strides, devices and share of the heads."""

    def __init__(self, group: GroupLayout, streams: DeviceStreams, heads: Heads | None) -> None:
        self.streams = streams
        self._group = group  # Keeps the memory that the spans point into.
        self._spans = [
            list(_spans([part.raw for layer in band for part in group.layers[layer].values()], heads))
            for band in group.bands
        ]

    def scatterer(self, band: int, rows: Any, slots: Integers, is_pinned: bool) -> Callable[[int, int], None]:
        """Returns what copies a range of the rows to their slots.

        A copy is complete after `streams.finish`. Until then, pinned or device rows must not change.
        """
        if self._device_can_reach(rows, is_pinned):
            return lambda start, stop: self._scatter_on_device(band, rows[start:stop], slots[start:stop])
        sources = [(span.tensor, span.in_pages(rows)) for span in self._spans[band]]

        def scatter(start: int, stop: int) -> None:
            for tensor, pages in sources:
                if not isinstance(tensor, np.ndarray):
                    self.streams.scatter(tensor, slots[start:stop], pages[start:stop])
                elif stop - start == 1:
                    tensor[slots[start]] = pages[start]
                else:
                    tensor[slots[start:stop]] = pages[start:stop]

        return scatter

    def gather(self, band: int, rows: Any, slots: Integers, is_pinned: bool = False) -> None:
        if self._device_can_reach(rows, is_pinned):
            with self.streams.on(device := self._group.device):
                places = self.streams.index(slots, device)
                self.streams.pack([span.tensor.index_select(0, places) for span in self._spans[band]], rows)
            self.streams.finish()
            return
        index = _as_slice(slots)
        for span in self._spans[band]:
            pages = span.in_pages(rows)
            if not isinstance(span.tensor, np.ndarray):
                self.streams.gather(span.tensor, slots, pages)
            elif index is None and span.end_byte - span.start_byte >= _PLAIN_COPY_BYTES:
                for page, slot in enumerate(slots.tolist()):
                    pages[page] = span.tensor[slot]
            else:
                pages[...] = span.tensor[slots if index is None else index]

    def _scatter_on_device(self, band: int, rows: Any, slots: Integers) -> None:
        with self.streams.on(device := self._group.device):
            rows, places = self.streams.upload(rows, device), self.streams.index(slots, device)
            for span in self._spans[band]:
                span.tensor.index_copy_(0, places, span.in_device_pages(rows))

    def _device_can_reach(self, rows: Any, is_pinned: bool) -> bool:
        return not isinstance(rows, np.ndarray) or (is_pinned and self._group.device is not None)


def stretches(
    rows_at: RowsAt, offsets: Integers, row_bytes: int, bands: int
) -> Iterator[tuple[int, Any, int]]:
    """Cuts pages into (start, rows, step): evenly spaced in one pool, and a step of them stays in cache."""
    if len(offsets) == 1:
        yield 0, rows_at(offsets.item(), 1, row_bytes, row_bytes), 1
        return
    # Single bands of whole pages lie further apart than their size.
    spacing = max(row_bytes, int(np.abs(offsets[1:] - offsets[:-1]).min(initial=1 << POOL_SHIFT)))
    spacing = spacing if spacing < 1 << POOL_SHIFT - 1 else row_bytes
    for start, stop in runs(offsets, spacing):
        step_bytes = _DEVICE_STEP_BYTES if (offset := offsets.item(start)) >> POOL_SHIFT else _STEP_BYTES
        yield (
            start,
            rows_at(offset, stop - start, row_bytes, spacing),
            max(1, step_bytes * bands // row_bytes),
        )


def steps(rows_at: RowsAt, offsets: Integers, row_bytes: int, bands: int) -> Iterator[tuple[int, int, Any]]:
    """Each step of `stretches`, as (start, stop, rows)."""
    for start, rows, step in stretches(rows_at, offsets, row_bytes, bands):
        for first in range(0, len(rows), step):
            yield start + first, start + min(first + step, len(rows)), rows[first : first + step]


def intact(rows: Any, digests: Digests) -> Flags:
    """Which rows have the digests that they should."""
    matches: Flags = np.array(band_digests(rows), np.uint64) == digests
    return matches


def _as_slice(slots: Integers) -> slice | None:
    first = int(slots[0])
    consecutive = int(slots[-1]) - first == len(slots) - 1 and len(runs(slots, 1)) == 1
    return slice(first, first + len(slots)) if consecutive else None


def _spans(parts: Sequence[Any], heads: Heads | None) -> Iterator[_Span]:
    start_byte = 0
    for tensor in _stacks(parts):
        shape, in_page = tuple(tensor.shape[1:]), None
        if heads:
            shape, in_page = (
                (shape[0], heads.stored, *shape[2:]),
                slice(heads.first_in_page, heads.first_in_page + heads.copied),
            )
            tensor = tensor[:, :, heads.first_in_tensor : heads.first_in_tensor + heads.copied]
        word = (
            tensor.dtype
            if isinstance(tensor, np.ndarray)
            else np.dtype(str(tensor.dtype).removeprefix("torch."))
        )
        end_byte = start_byte + math.prod(shape) * word.itemsize
        yield _Span(tensor, start_byte, end_byte, word, shape, in_page)
        start_byte = end_byte


def _stacks(parts: Sequence[Any]) -> Iterator[Any]:
    """Engines often cut their layers from one allocation. Evenly spaced parts are copied as one tensor."""
    spacings = [*map(_spacing, parts, parts[1:]), None]
    first = 0
    while first < len(parts):
        head, spacing, count = parts[first], spacings[first], 1
        while spacing and spacings[first + count - 1] == spacing:
            count += 1
        if spacing:
            yield as_strided(
                head, (len(head), count, *head.shape[1:]), (head.strides[0], spacing, *head.strides[1:])
            )
        else:
            yield head[:, None]
        first += count


def _spacing(part: Any, following: Any) -> int | None:
    if not (isinstance(part, np.ndarray) and isinstance(following, np.ndarray)):
        return None
    if (part.shape, part.strides, part.dtype) != (following.shape, following.strides, following.dtype):
        return None
    spacing = int(following.ctypes.data - part.ctypes.data)
    extent_bytes = sum(abs(stride) * size for stride, size in zip(part.strides, part.shape, strict=True))
    # If the pool lay between two distant parts, numpy would see an overlap and copy twice.
    return spacing if abs(spacing) <= extent_bytes + (4 << 20) else None
