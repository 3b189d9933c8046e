"""The reference kernel's copies to and from a device. They run within `devices.copying`.

Host pages pass through pinned staging, unless their pool is pinned.
"""

import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from kvrouterd_client._copy.devices import pinned_like, wait_for_copies
from kvrouterd_client._copy.pinning import slice_edges
from kvrouterd_client._protocol.wire import Bytes, Integers


def index(slots: Integers, device: Any) -> Any:
    return sys.modules["torch"].tensor(slots, device=device)


def upload(rows: Any, device: Any) -> Any:
    """Rows of pinned bytes, on the device. Any that are there already stay as they are."""
    if not isinstance(rows, np.ndarray):
        return rows
    torch = sys.modules["torch"]
    uploaded = torch.empty(rows.shape, dtype=torch.uint8, device=device)
    for on_device, on_host in _contiguous_pairs(uploaded, rows):
        on_device.copy_(on_host, non_blocking=True)
    return uploaded


def pack(parts: list[Any], rows: Any) -> None:
    """Writes each page's parts end to end, into rows on their device or in pinned memory, and waits."""
    torch = sys.modules["torch"]
    packed = torch.cat([part.reshape(len(rows), -1).contiguous().view(torch.uint8) for part in parts], dim=1)
    if not isinstance(rows, np.ndarray):
        rows.copy_(packed)
        return
    for on_device, on_host in _contiguous_pairs(packed, rows):
        on_host.copy_(on_device, non_blocking=True)
    wait_for_copies(packed.device)


def readable(rows: Any) -> Any:
    """Rows as the host can read them: a device's are copied."""
    if isinstance(rows, np.ndarray):
        return rows
    staging = pinned_like(rows, rows.shape)
    staging.copy_(rows, non_blocking=True)
    wait_for_copies(rows.device)
    return staging.numpy()


def scatter(tensor: Any, slots: Integers, pages: Any) -> None:
    staging = pinned_like(tensor, pages.shape)
    staging.numpy()[...] = pages
    tensor.index_copy_(0, index(slots, tensor.device), staging.to(tensor.device, non_blocking=True))


def gather(tensor: Any, slots: Integers, pages: Any) -> None:
    pages[...] = readable(tensor.index_select(0, index(slots, tensor.device)))


def _contiguous_pairs(on_device: Any, on_host: Bytes) -> Iterator[tuple[Any, Any]]:
    """torch would pack strided rows through pageable memory, and CUDA refuses a copy across two slices."""
    is_whole = on_host.flags.c_contiguous
    pairs = [(on_device.view(-1), on_host.reshape(-1))] if is_whole else zip(on_device, on_host, strict=True)
    for device_bytes, host_bytes in pairs:
        for start, end in pairwise(slice_edges(host_bytes)):
            yield device_bytes[start:end], sys.modules["torch"].from_numpy(host_bytes[start:end])
