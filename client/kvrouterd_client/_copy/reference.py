"""The kernel of last resort: xxhash on the CPU, and then numpy's or torch's copies.

It serves installs without a compiler or Triton, groups that span devices, and the shortest bands.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kvrouterd_client._copy import devices, torch_copies
from kvrouterd_client._copy.job import Action, BandParts, Job, Pages
from kvrouterd_client._copy.threads import side_by_side
from kvrouterd_client._protocol.identity import band_digests
from kvrouterd_client._protocol.rows import STEP_BYTES, rows_in, stretches
from kvrouterd_client._protocol.wire import Digests, Integers, runs

# On a device, each step costs kernel launches.
_DEVICE_STEP_BYTES = 16 << 20
# From this size on, one plain copy a page beats numpy's gather, which goes through a temporary.
_PLAIN_COPY_BYTES = 16 << 10
# More would mostly wait for the GIL.
_MAX_THREADS = 4


@dataclass(frozen=True, eq=False)
class _Span:
    """Parts that one call can copy. `tensor` is [slot, part, ...]."""

    tensor: Any
    start_byte: int
    end_byte: int
    word: np.dtype[Any]

    def in_pages(self, rows: Any) -> Any:
        words = rows[:, self.start_byte : self.end_byte].view(self.word)
        return words.reshape(len(rows), *self.tensor.shape[1:])

    def in_device_pages(self, rows: Any) -> Any:
        # Copied first, since torch views bytes as words only where they are aligned.
        packed = rows.new_empty((len(rows), self.end_byte - self.start_byte))
        packed.copy_(rows[:, self.start_byte : self.end_byte])
        return packed.view(self.tensor.dtype).reshape(len(rows), *self.tensor.shape[1:])


class ReferenceKernel:
    """Hashes and copies in two passes, a cache-sized step at a time."""

    def __init__(self, bands: Sequence[BandParts], band_starts: Sequence[int], on: Collection[Any]) -> None:
        self.name = "torch" if on else "numpy"
        self._parts = bands  # Keeps the memory that the spans point into.
        self._band_starts = band_starts
        self._devices = on
        self._spans = [list(_spans(parts)) for parts in bands]
        has_host_tensors = any(isinstance(part, np.ndarray) for parts in bands for part in parts)
        self._only_device = next(iter(on)) if len(on) == 1 and not has_host_tensors else None

    def run(self, job: Job, pages: Pages) -> Digests:
        count = len(pages.offsets)
        digests = np.empty((count, len(job.bands)), np.uint64)
        threads = min(job.threads, _MAX_THREADS, count)
        if self._devices:
            with devices.copying(self._devices, job.direction):
                return digests[: self._run_steps(job, pages, digests)]
        if threads < 2:
            return digests[: self._run_steps(job, pages, digests)]
        shares = list(pairwise(count * thread // threads for thread in range(threads + 1)))
        counts = side_by_side(
            [
                partial(self._run_steps, job, pages.cut(start, end), digests[start:end])
                for start, end in shares
            ]
        )
        for (start, end), done_pages in zip(shares, counts, strict=True):
            if start + done_pages < end:
                return digests[: start + done_pages]
        return digests

    def _run_steps(self, job: Job, pages: Pages, digests: Digests) -> int:
        """Returns how many leading pages it did."""
        starts = [self._band_starts[band] for band in (*job.bands, job.bands.stop)]
        row_bytes = starts[-1] - starts[0]
        is_on_host = isinstance(pages.memory, np.ndarray)
        device_reaches = not is_on_host or (pages.is_pinned and self._only_device is not None)
        step_pages = max(1, (STEP_BYTES if is_on_host else _DEVICE_STEP_BYTES) * len(job.bands) // row_bytes)
        for first_page, stretch in stretches(partial(rows_in, pages.memory), pages.offsets, row_bytes):
            for step in range(0, len(stretch), step_pages):
                if job.stop[0]:
                    return first_page + step
                whole_rows = stretch[step : step + step_pages]
                taken = slice(first_page + step, first_page + step + len(whole_rows))
                for column, band in enumerate(job.bands):
                    rows = whole_rows[:, starts[column] - starts[0] : starts[column + 1] - starts[0]]
                    if job.action is Action.GATHER:
                        self._gather(band, rows, pages.slots[taken], device_reaches)
                    if job.wants_digests:
                        digests[taken, column] = band_digests(torch_copies.readable(rows))
                    if job.action is Action.SCATTER:
                        self._scatter(band, rows, pages.slots[taken], device_reaches)
        return len(pages.offsets)

    def _scatter(self, band: int, rows: Any, slots: Integers, device_reaches: bool) -> None:
        if device_reaches:
            rows = torch_copies.upload(rows, self._only_device)
            places = torch_copies.index(slots, self._only_device)
            for span in self._spans[band]:
                span.tensor.index_copy_(0, places, span.in_device_pages(rows))
            return
        for span in self._spans[band]:
            if not isinstance(span.tensor, np.ndarray):
                torch_copies.scatter(span.tensor, slots, span.in_pages(rows))
            elif len(slots) == 1:
                span.tensor[slots[0]] = span.in_pages(rows)[0]
            else:
                span.tensor[slots] = span.in_pages(rows)

    def _gather(self, band: int, rows: Any, slots: Integers, device_reaches: bool) -> None:
        if device_reaches:
            places = torch_copies.index(slots, self._only_device)
            torch_copies.pack([span.tensor.index_select(0, places) for span in self._spans[band]], rows)
            return
        index = _as_slice(slots)
        for span in self._spans[band]:
            pages = span.in_pages(rows)
            if not isinstance(span.tensor, np.ndarray):
                torch_copies.gather(span.tensor, slots, pages)
            elif index is None and span.end_byte - span.start_byte >= _PLAIN_COPY_BYTES:
                for page, slot in enumerate(slots.tolist()):
                    pages[page] = span.tensor[slot]
            else:
                pages[...] = span.tensor[slots if index is None else index]


def _as_slice(slots: Integers) -> slice | None:
    first = int(slots[0])
    consecutive = int(slots[-1]) - first == len(slots) - 1 and len(runs(slots, 1)) == 1
    return slice(first, first + len(slots)) if consecutive else None


def _spans(parts: BandParts) -> Iterator[_Span]:
    start_byte = 0
    for tensor in _stacks(parts):
        if isinstance(tensor, int):
            start_byte += tensor
            continue
        is_array = isinstance(tensor, np.ndarray)
        word = tensor.dtype if is_array else np.dtype(str(tensor.dtype).removeprefix("torch."))
        end_byte = start_byte + math.prod(tensor.shape[1:]) * word.itemsize
        yield _Span(tensor, start_byte, end_byte, word)
        start_byte = end_byte


def _stacks(parts: BandParts) -> Iterator[Any]:
    """Engines often cut their layers from one allocation. Evenly spaced parts are copied as one tensor."""
    spacings = [*map(_spacing, parts, parts[1:]), None]
    first = 0
    while first < len(parts):
        head = parts[first]
        spacing = spacings[first]
        count = 1
        while spacing and spacings[first + count - 1] == spacing:
            count += 1
        if spacing:
            yield as_strided(
                head, (len(head), count, *head.shape[1:]), (head.strides[0], spacing, *head.strides[1:])
            )
        else:
            yield head if isinstance(head, int) else head[:, None]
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
