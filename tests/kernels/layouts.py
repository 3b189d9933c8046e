"""Random layouts, and what any kernel must do with them, by xxhash and numpy alone."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from kvrouterd_client._copy.job import Direction, Job, Pages
from kvrouterd_client._protocol.kernel import MIN_KERNEL_BAND_BYTES

SLOTS = 5


@dataclass
class View:
    """A tensor's place in a flat array of its own, counted in items."""

    item_bytes: int
    shape: tuple
    strides: tuple
    start: int
    flat_items: int

    @property
    def page_bytes(self):
        return int(np.prod(self.shape[1:])) * self.item_bytes

    def of(self, flat):
        strides = [stride * self.item_bytes for stride in self.strides]
        return np.ndarray(self.shape, f"V{self.item_bytes}", flat, self.start * self.item_bytes, strides)


@st.composite
def views(draw, reversible):
    sizes = st.one_of(st.integers(1, 9), st.sampled_from([16, 32, 63, 64, 65, 128, 257]))
    shape = (SLOTS, *draw(st.lists(st.integers(1, 4), max_size=2)), *draw(st.lists(sizes, max_size=1)))
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    strides, start, extent = [0] * len(shape), draw(st.integers(0, 17)), draw(st.sampled_from([1, 1, 1, 2]))
    first = start
    for axis in reversed(order):
        strides[axis] = extent
        if reversible and draw(st.sampled_from([False, False, False, True])):
            strides[axis], start = -extent, start + (shape[axis] - 1) * extent
        extent = extent * shape[axis] + draw(st.sampled_from([0, 0, 0, 1, 8]))
    return View(draw(st.sampled_from([1, 2, 4, 8, 16])), shape, tuple(strides), start, first + extent)


def contiguous(size_bytes, start=0):
    return View(1, (SLOTS, size_bytes), (size_bytes, 1), start, start + SLOTS * size_bytes)


def bytes_of(part):
    return part if isinstance(part, int) else part.page_bytes


@st.composite
def layouts(draw, reversible=True):
    """For each band, its views and gaps."""
    parts = views(reversible) | st.integers(1, 300) if draw(st.booleans()) else views(reversible)
    bands = draw(st.lists(st.lists(parts, min_size=1, max_size=4), min_size=1, max_size=4))
    for band in bands:
        missing_bytes = MIN_KERNEL_BAND_BYTES - sum(map(bytes_of, band))
        band.append(contiguous(max(1, missing_bytes) + draw(st.integers(0, 1100))))
    return bands


def aligned_bytes(random, size_bytes):
    """Random, and starting on a cache line. Views then choose their own alignment."""
    memory = np.frombuffer(bytearray(random.bytes(size_bytes + 63)), np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size_bytes]


class Scene:
    """A pool and tensors of random bytes. Every byte of both is compared, so a stray write shows."""

    def __init__(self, bands, pool_padding=0, pages=3):
        self.random, self.bands = np.random.default_rng(0), bands
        self.band_starts = (0, *accumulate(sum(map(bytes_of, band)) for band in bands))
        self.views = [part for band in bands for part in band if isinstance(part, View)]
        self.flats = [aligned_bytes(self.random, view.flat_items * view.item_bytes) for view in self.views]
        spacing = self.band_starts[-1] + pool_padding
        self.pool = aligned_bytes(self.random, pool_padding + pages * spacing)
        self.page_starts = pool_padding + spacing * self.random.permutation(pages)
        self.slots = self.random.permutation(SLOTS)[:pages]
        self.has_gaps = len(self.views) < sum(map(len, bands))

    def parts(self, flats, view_of=View.of):
        flats = iter(flats)
        return [
            tuple(part if isinstance(part, int) else view_of(part, next(flats)) for part in band)
            for band in self.bands
        ]

    def jobs(self, bands, threads=1):
        for direction in [Direction.LOAD] if self.has_gaps else Direction:
            for in_place in (True, False):
                yield Job(direction, bands, in_place, threads=threads)

    def pages(self, job, memory=None, is_pinned=False):
        offsets = self.page_starts + self.band_starts[job.bands.start]
        return Pages(self.pool if memory is None else memory, offsets, self.slots, is_pinned)

    def shuffle_pool(self):
        self.pool[:] = aligned_bytes(self.random, len(self.pool))

    def expect(self, job):
        """The pool, the tensors' memory and the digests that the job must leave."""
        pool, flats, digests = self.pool.copy(), [flat.copy() for flat in self.flats], []
        parts = self.parts(flats)
        for page_start, slot in zip(self.page_starts, self.slots, strict=True):
            digests.append([])
            for band in job.bands:
                row = pool[page_start:][self.band_starts[band] : self.band_starts[band + 1]]
                edges = pairwise((0, *accumulate(map(bytes_of, self.bands[band]))))
                for part, (start, end) in zip(parts[band], edges, strict=True):
                    if isinstance(part, int) or job.in_place:
                        continue
                    in_row = row[start:end].view(part.dtype).reshape(part.shape[1:])
                    if job.direction is Direction.LOAD:
                        part[slot, ...] = in_row
                    else:
                        in_row[...] = part[slot, ...]
                digests[-1].append(xxh3_64_intdigest(row))
        return pool, flats, digests

    def check(self, job, run):
        self.shuffle_pool()
        pool, flats, digests = self.expect(job)
        assert run().tolist() == digests
        assert np.array_equal(self.pool, pool)
        assert all(map(np.array_equal, self.flats, flats))
