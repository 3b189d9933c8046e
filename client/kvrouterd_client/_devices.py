"""Copies to and from accelerators, through torch's device API alone, so that every vendor takes one path.

Pool memory is never handed to a driver. Bytes pass through pinned staging, on a stream of the client's own.
"""

import sys
from collections.abc import Iterable
from typing import Any

from kvrouterd_client._tensors import Tensor
from kvrouterd_client._wire import Integers


class DeviceStreams:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        torch: Any = sys.modules.get("torch")
        self._torch = torch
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

    def scatter(self, tensor: Any, slots: Integers, pages: Any) -> None:
        """`pages` has been read on return. The tensor has been written only after `finish`."""
        device, staging = tensor.device, self._staging(tensor, pages.shape)
        staging.numpy()[...] = pages
        with self._streams[device]:
            index = self._torch.tensor(slots, device=device)
            tensor.index_copy_(0, index, staging.to(device, non_blocking=True))

    def gather(self, tensor: Any, slots: Integers, pages: Any) -> None:
        device, staging = tensor.device, self._staging(tensor, pages.shape)
        with self._streams[device]:
            index = self._torch.tensor(slots, device=device)
            staging.copy_(tensor.index_select(0, index), non_blocking=True)
        self._streams[device].synchronize()
        pages[...] = staging.numpy()

    def _staging(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        # torch caches pinned blocks, and reuses one only after the copies that were queued on it.
        pinned = tensor.device.type != "cpu"
        return self._torch.empty(shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
