"""Copies to and from accelerators, through torch's device API alone, so that every vendor takes one path.

They run on a stream of the client's own. Host pages pass through pinned staging, unless their pool is pinned.
"""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvrouterd_client._tensors import Tensor
from kvrouterd_client._wire import Integers


class DeviceStreams:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        torch: Any = sys.modules.get("torch")
        self._torch, self._entering = torch, threading.Lock()
        devices = {tensor.raw.device for tensor in tensors if not tensor.on_host}
        self._streams = {device: self._torch.Stream(device) for device in devices}

    def follow_engine(self) -> None:
        """Orders later copies after the work that the calling thread has queued. It does not block."""
        for device, stream in self._streams.items():
            stream.wait_stream(self._torch.accelerator.current_stream(device))

    def finish(self) -> None:
        """Waits for every copy so far."""
        for stream in self._streams.values():
            stream.synchronize()

    @contextmanager
    def on(self, device: Any) -> Iterator[None]:
        """Work goes on the client's stream. Some releases of torch let only one thread enter it at a time."""
        with self._entering, self._streams[device]:
            yield

    def index(self, slots: Integers, device: Any) -> Any:
        return self._torch.tensor(slots, device=device)

    def upload(self, rows: Any, device: Any) -> Any:
        """Rows of pinned bytes, on the device. Any that are there already stay as they are."""
        if not isinstance(rows, np.ndarray):
            return rows
        uploaded = self._torch.empty(rows.shape, dtype=self._torch.uint8, device=device)
        for on_device, on_host in self._stretches(uploaded, rows):
            on_device.copy_(on_host, non_blocking=True)
        return uploaded

    def pack(self, parts: list[Any], rows: Any) -> None:
        """Writes each page's parts end to end, into rows on their device or in pinned memory."""
        packed = self._torch.cat(
            [part.reshape(len(rows), -1).contiguous().view(self._torch.uint8) for part in parts], dim=1
        )
        if not isinstance(rows, np.ndarray):
            rows.copy_(packed)
            return
        for on_device, on_host in self._stretches(packed, rows):
            on_host.copy_(on_device, non_blocking=True)

    def readable(self, rows: Any) -> Any:
        """Rows as the host can read them: a device's are copied."""
        if isinstance(rows, np.ndarray):
            return rows
        staging = self._staging(rows, rows.shape)
        with self.on(rows.device):
            staging.copy_(rows, non_blocking=True)
        self._streams[rows.device].synchronize()
        return staging.numpy()

    def scatter(self, tensor: Any, slots: Integers, pages: Any) -> None:
        """`pages` has been read on return. The tensor has been written only after `finish`."""
        device, staging = tensor.device, self._staging(tensor, pages.shape)
        staging.numpy()[...] = pages
        with self.on(device):
            tensor.index_copy_(0, self.index(slots, device), staging.to(device, non_blocking=True))

    def gather(self, tensor: Any, slots: Integers, pages: Any) -> None:
        device, staging = tensor.device, self._staging(tensor, pages.shape)
        with self.on(device):
            staging.copy_(tensor.index_select(0, self.index(slots, device)), non_blocking=True)
        self._streams[device].synchronize()
        pages[...] = staging.numpy()

    def _stretches(self, on_device: Any, on_host: Any) -> Iterable[tuple[Any, Any]]:
        """Contiguous pieces, since torch would pack any other through memory that is not pinned."""
        tensor = self._torch.from_numpy(on_host)
        return [(on_device, tensor)] if on_host.flags.c_contiguous else zip(on_device, tensor, strict=True)

    def _staging(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        # torch caches pinned blocks, and reuses one only after the copies that were queued on it.
        pinned = tensor.device.type != "cpu"
        return self._torch.empty(shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
