"""Every line that is for CUDA alone. The calls are those of `torch.multiprocessing`, without its pickling."""

import contextlib
import logging
import sys
from typing import Any

from kvrouterd_client._proto import engine_pb2
from kvrouterd_client._wire import Bytes

log = logging.getLogger("kvrouterd_client")

_HOST_REGISTER_PORTABLE = 1


def device_name(device: Any) -> str:
    """The same in every process, whatever CUDA_VISIBLE_DEVICES says."""
    if device.type != "cuda":
        return str(device.type)
    return str(sys.modules["torch"].cuda.get_device_properties(device).uuid)


def export_pool(memory: Any, pool: engine_pb2.DevicePool) -> None:
    """Once for all clients. The node holds the memory to its end, so a dead client leaves nothing to free."""
    _, handle, _, offset, counter, counter_offset, event, sync = memory.untyped_storage()._share_cuda_()
    pool.memory_handle, pool.memory_offset = handle, offset
    pool.counter_handle, pool.counter_offset = counter, counter_offset
    pool.event_handle, pool.event_sync_required = event or b"", bool(sync)


def open_pool(pool: engine_pb2.DevicePool, device: Any) -> Any:
    torch = sys.modules["torch"]
    storage = torch.UntypedStorage._new_shared_cuda(
        *(device.index, pool.memory_handle, pool.size_bytes, pool.memory_offset),
        *(pool.counter_handle, pool.counter_offset, pool.event_handle, pool.event_sync_required),
    )
    # With the device's own index, since the storage is valid only in the context that opened it.
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def pin(memory: Bytes) -> bool:
    """Lets the GPU read and write host memory by itself."""
    torch = sys.modules["torch"]
    status = int(
        torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), _HOST_REGISTER_PORTABLE)
    )
    if status:
        log.warning("cannot pin the node's host pool (CUDA error %d), so copies go through staging", status)
        # The runtime keeps the error for the thread's next launch to find, which must not be the engine's.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device="cuda").add_(1)
    return not status


def unpin(memory: Bytes) -> None:
    sys.modules["torch"].cuda.cudart().cudaHostUnregister(memory.ctypes.data)
