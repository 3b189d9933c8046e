"""The GPU kernel's host side: describes tensors and pages to the Triton programs, and launches them."""

import logging
import math
import os
import sys
import threading
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from kvrouterd_client._copy import devices
from kvrouterd_client._copy.job import Action, BandParts, Direction, Job, Pages
from kvrouterd_client._protocol import cuda
from kvrouterd_client._protocol.identity import band_digests
from kvrouterd_client._protocol.rows import pack_rows, unpack_rows
from kvrouterd_client._protocol.wire import MAX_BANDS, Digests, Integers

log = logging.getLogger("kvrouterd_client")

# One launch's pages. Their scratch takes a sixteenth as much of the GPU's memory.
_STEP_BYTES = 256 << 20
# The same, where they pass through pinned staging.
_STAGED_STEP_BYTES = 32 << 20
# The programs mostly wait for PCIe, so a few fill it and leave the rest of the GPU to the engine.
_HOST_PROGRAMS = 32
_DEVICE_PROGRAMS = 1024
# The first is for pages and tensors that are aligned to 16 bytes, and the second for any others.
ALIGNED_OPTIONS = {"UNIT_BYTES": 16, "BLOCKS": 16, "num_warps": 8}
UNALIGNED_OPTIONS = {"UNIT_BYTES": 1, "BLOCKS": 2, "num_warps": 8}
FINISH_OPTIONS = {"PAGES": 4, "UNROLL": 16, "num_warps": 1}

# Triton's caches and its interpreter are not safe for two threads.
_launching = threading.Lock()


class _Segments(NamedTuple):
    """A page cut into equal segments, each of which is contiguous in one tensor."""

    # On the device: each segment's address in slot 0, and its slot stride.
    table: Any
    shift: int
    is_aligned: bool


class TritonKernel:
    """Copies to and from tensors on one GPU. A step is two launches and two small copies."""

    name = "triton"

    def __init__(self, bands: Sequence[BandParts], band_starts: Sequence[int], device: Any) -> None:
        self._parts = [part for parts in bands for part in parts]
        self._band_starts = band_starts
        self._device = device
        self._slot_count = min(len(part) for part in self._parts if not isinstance(part, int))
        self._has_gaps = any(isinstance(part, int) for part in self._parts)

    def run(self, job: Job, pages: Pages) -> Digests:
        row_bytes = self._band_starts[job.bands.stop] - self._band_starts[job.bands.start]
        self._check_bounds(job, pages, row_bytes)
        is_staged = isinstance(pages.memory, np.ndarray) and not pages.is_pinned
        step_pages = max(1, (_STAGED_STEP_BYTES if is_staged else _STEP_BYTES) // row_bytes)
        digests = [np.empty((0, len(job.bands)), np.uint64)]
        with devices.copying([self._device], job.direction):
            for start in range(0, len(pages.offsets), step_pages):
                if job.stop[0]:
                    break
                step = pages.cut(start, start + step_pages)
                digests.append(
                    self._launch_staged(job, step, row_bytes) if is_staged else self._launch(job, step)
                )
        return np.concatenate(digests)

    def _check_bounds(self, job: Job, pages: Pages, row_bytes: int) -> None:
        """The programs follow raw addresses, and a fault on the GPU would end the engine."""
        if pages.offsets.min() < 0 or pages.offsets.max() > len(pages.memory) - row_bytes:
            raise ValueError("a page lies outside the pool")
        if pages.slots.min() < 0 or pages.slots.max() >= self._slot_count:
            raise ValueError("a slot is out of range")
        if job.action is Action.GATHER and self._has_gaps:
            raise ValueError("a layout with gaps cannot be gathered")

    @cached_property
    def _segments(self) -> _Segments:
        runs = list(map(_runs_of, self._parts))
        segment_bytes = math.gcd(1 << 20, *(run_bytes for _, run_bytes, _ in runs))
        rows = []
        for starts, run_bytes, slot_stride in runs:
            within_run = np.arange(0, run_bytes, segment_bytes)
            addresses = np.where(starts[:, None] != 0, starts[:, None] + within_run, 0).ravel()
            rows.append(np.stack([addresses, np.full_like(addresses, slot_stride)], axis=1))
        table = np.concatenate(rows)
        is_aligned = segment_bytes % 16 == 0 and not (table % 16).any()
        return _Segments(self._upload(table), segment_bytes.bit_length() - 1, is_aligned)

    def _launch_staged(self, job: Job, pages: Pages, row_bytes: int) -> Digests:
        count = len(pages.offsets)
        staging = devices.pinned_like(_keys(self._device), (count * row_bytes // 8 + 1,))
        memory = staging.numpy().view(np.uint8)[: count * row_bytes]
        if job.action is not Action.GATHER:
            pack_rows(pages.memory, pages.offsets, memory.reshape(count, row_bytes))
        digests = self._launch(job, Pages(memory, row_bytes * np.arange(count), pages.slots, is_pinned=True))
        if job.action is Action.GATHER:
            unpack_rows(pages.memory, pages.offsets, memory.reshape(count, row_bytes))
        return digests

    def _launch(self, job: Job, pages: Pages) -> Digests:
        """Returns when the programs have ended."""
        from kvrouterd_client._copy import gpu_programs as programs

        count = len(pages.offsets)
        bands = len(job.bands)
        is_on_host = isinstance(pages.memory, np.ndarray)
        addresses = pages.offsets + (pages.memory.ctypes.data if is_on_host else pages.memory.data_ptr())
        band_table = np.zeros((MAX_BANDS, programs.BAND_FIELDS.value), np.int64)
        page_words = 0
        for row, band in enumerate(job.bands):
            size_bytes = self._band_starts[band + 1] - self._band_starts[band]
            band_table[row] = self._band_starts[band], size_bytes, page_words
            page_words += programs.TAIL_WORDS.value + 8 * math.ceil(size_bytes / 1024)
        table = self._upload(np.append(band_table, np.stack([addresses, pages.slots], axis=1)))
        keys = _keys(self._device)
        segments = self._segments
        scratch = keys.new_empty(count * page_words)
        digests = keys.new_empty((count, bands))
        is_aligned = segments.is_aligned and not (addresses % 16).any()
        options = ALIGNED_OPTIONS if is_aligned else UNALIGNED_OPTIONS
        tiles = count * math.ceil(band_table[:, 1].max() / (1024 * options["BLOCKS"]))
        with _launching:
            programs.copy_and_sum[(min(tiles, _HOST_PROGRAMS if is_on_host else _DEVICE_PROGRAMS),)](
                *(table, segments.table, keys, scratch),
                *(count, bands, page_words, segments.shift, int(job.action)),
                **options,
            )
            programs.finish_digests[math.ceil(count / FINISH_OPTIONS["PAGES"]), bands](
                table, keys, scratch, digests, count, page_words, **FINISH_OPTIONS
            )
        on_host = devices.pinned_like(digests, digests.shape).copy_(digests, non_blocking=True)
        devices.wait_for_copies(self._device)
        return np.array(on_host.numpy())

    def _upload(self, values: Integers) -> Any:
        """It blocks, so that the other direction's stream may read the result."""
        return sys.modules["torch"].tensor(values, device=self._device)


def supports(device: Any) -> bool:
    """Triton's interpreter would follow the GPU's addresses on the host."""
    return cuda.is_nvidia(device) and os.environ.get("TRITON_INTERPRET", "0") in ("", "0")


@cache
def works_on(device: Any) -> bool:
    """Compiles the programs and compares them with xxhash, so that no load waits for that or trusts them."""
    if not supports(device):
        return False
    failures: list[Exception] = []

    def test() -> None:
        try:
            _self_test(device)
        except Exception as error:  # Triton may be absent, or unable to compile on this machine.
            failures.append(error)

    # The engine's thread keeps its own device and stream.
    thread = threading.Thread(target=test, name="kvrouterd-triton", daemon=True)
    thread.start()
    thread.join()
    for error in failures:
        log.warning("copies on %s will use torch, which is much slower than Triton: %r", device, error)
    return not failures


def _self_test(device: Any) -> None:
    load = Job(Direction.LOAD, range(1))
    store = Job(Direction.STORE, range(1))
    torch = sys.modules["torch"]
    for row_bytes in (18_000, 1027):  # One for each of the options.
        sent = np.random.default_rng(0).integers(0, 256, (2, row_bytes), np.uint8)
        returned = np.zeros_like(sent)
        offsets = np.array([0, row_bytes])
        slots = np.array([1, 0])
        with devices.copying([device], Direction.LOAD):
            tensor = torch.zeros(sent.shape, dtype=torch.uint8, device=device)
        kernel = TritonKernel([(tensor,)], (0, row_bytes), device)
        for job, memory in ((load, sent), (store, returned)):
            digests = kernel.run(job, Pages(memory.ravel(), offsets, slots))
            if digests.ravel().tolist() != band_digests(sent) or not np.array_equal(memory, sent):
                raise RuntimeError(f"its self-test gave a wrong result for a {job.direction.value}")


@cache
def _keys(device: Any) -> Any:
    from kvrouterd_client._copy.gpu_programs import KEYS

    return sys.modules["torch"].tensor(np.frombuffer(KEYS, np.uint64), device=device)


def _runs_of(part: Any) -> tuple[Integers, int, int]:
    """The addresses of a part's contiguous runs in slot 0, their size, and the slot stride."""
    if isinstance(part, int):
        return np.zeros(1, np.int64), part, 0
    slot_stride, *strides = (stride * part.itemsize for stride in part.stride())
    axes = [(size, stride) for size, stride in zip(part.shape[1:], strides, strict=True) if size > 1]
    run_bytes = part.itemsize
    while axes and axes[-1][1] == run_bytes:
        run_bytes *= axes.pop()[0]
    starts = np.array([part.data_ptr()], np.int64)
    for size, stride in axes:
        starts = (starts[:, None] + stride * np.arange(size)).ravel()
    return starts, run_bytes, slot_stride
