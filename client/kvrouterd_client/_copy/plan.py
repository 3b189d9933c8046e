"""Chooses the kernels that copy between one shelf and one group's tensors."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from kvrouterd_client._copy import gpu, native
from kvrouterd_client._copy.devices import wait_for_engine
from kvrouterd_client._copy.job import Job, Kernel, Pages
from kvrouterd_client._copy.reference import ReferenceKernel
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS, MIN_KERNEL_BAND_BYTES
from kvrouterd_client._protocol.wire import Digests

_DISABLING_VARIABLE = "KVROUTERD_DISABLE_KERNELS"


class Heads(NamedTuple):
    """Which heads of a stored page go where in this rank's tensors."""

    stored: int
    first_in_page: int
    first_in_tensor: int
    copied: int


def cpu_kernel_name() -> str:
    """The instruction set that host tensors are copied with, or "numpy"."""
    return INSTRUCTION_SETS[0] if _is_enabled("native") and INSTRUCTION_SETS else "numpy"


class CopyPlan:
    """Copies between one shelf and one group, whatever the strides, devices and share of the heads."""

    def __init__(self, bands: list[list[Any]], heads: Heads | None, band_bytes: tuple[int, ...]) -> None:
        """`bands` has each band's tensors in page order: numpy arrays on the host, and torch's elsewhere."""
        places = {None if isinstance(each, np.ndarray) else each.device for band in bands for each in band}
        self._devices = places - {None}
        self._band_bytes = band_bytes
        self._band_starts = (0, *accumulate(band_bytes))
        self._parts = [tuple(_in_page_order(band, heads)) for band in bands]
        self._kernel = self._choose_kernel(places.pop() if len(places) == 1 else None)
        self.kernel_name = self._kernel.name

    def run(self, job: Job, pages_by_pool: Iterable[Pages]) -> Digests:
        """As `Kernel.run`, once the engine's work is done, for pages that may lie in several pools."""
        if job.engine_events and not wait_for_engine(job.engine_events, job.stop):
            return np.empty((0, len(job.bands)), np.uint64)
        digests = []
        for pages in pages_by_pool:
            digests.append(self._run_in_pool(job, pages))
            if len(digests[-1]) < len(pages.offsets):
                break
        return digests[0] if len(digests) == 1 else np.concatenate(digests)

    @cached_property
    def _reference(self) -> Kernel:
        return ReferenceKernel(self._parts, self._band_starts, self._devices)

    def _choose_kernel(self, only_device: Any) -> Kernel:
        if not self._devices and (name := cpu_kernel_name()) != "numpy":
            return native.NativeKernel(self._parts, name)
        if only_device is not None and _is_enabled("triton") and gpu.works_on(only_device):
            return gpu.TritonKernel(self._parts, self._band_starts, only_device)
        return self._reference

    def _kernel_for(self, band: int) -> Kernel:
        return self._kernel if self._band_bytes[band] >= MIN_KERNEL_BAND_BYTES else self._reference

    def _run_in_pool(self, job: Job, pages: Pages) -> Digests:
        if min(self._band_bytes) >= MIN_KERNEL_BAND_BYTES:
            return self._kernel.run(job, pages)
        columns = []
        for kernel, alike in groupby(job.bands, self._kernel_for):
            bands = list(alike)
            offsets = pages.offsets + (self._band_starts[bands[0]] - self._band_starts[job.bands.start])
            own_job = replace(job, bands=range(bands[0], bands[-1] + 1))
            columns.append(kernel.run(own_job, pages._replace(offsets=offsets)))
        done_pages = min(map(len, columns))
        return np.hstack([column[:done_pages] for column in columns])


def _is_enabled(kernel: str) -> bool:
    disabled = os.environ.get(_DISABLING_VARIABLE, "").lower().replace(",", " ").split()
    if unknown := set(disabled) - {"native", "triton"}:
        raise ValueError(f"{_DISABLING_VARIABLE} takes native and triton, not {min(unknown)!r}")
    return kernel not in disabled


def _in_page_order(tensors: list[Any], heads: Heads | None) -> Iterator[Any]:
    """Yields the items of a `BandParts`."""
    if heads is None:
        yield from tensors
        return
    heads_after = heads.stored - heads.first_in_page - heads.copied
    for tensor in tensors:
        head_bytes = int(tensor[:1, :1].nbytes)
        if heads.first_in_page:
            yield heads.first_in_page * head_bytes
        yield tensor[:, heads.first_in_tensor : heads.first_in_tensor + heads.copied]
        if heads_after:
            yield heads_after * head_bytes
