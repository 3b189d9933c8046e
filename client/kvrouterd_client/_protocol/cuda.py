"""Every call that is for CUDA alone. Pools are shared with the calls of `torch.multiprocessing`."""

import contextlib
import ctypes
import sys
from functools import cache
from typing import Any

from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.wire import Bytes

# Flags from cuda.h.
_PORTABLE_MAPPED = 0b11
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2


def device_name(device: Any) -> str:
    """The same in every process, whatever CUDA_VISIBLE_DEVICES says."""
    if device.type != "cuda":
        return str(device.type)
    return str(sys.modules["torch"].cuda.get_device_properties(device).uuid)


def export_pool(memory: Any, pool: engine_pb2.DevicePool) -> None:
    """Once for all clients. The node holds the memory to its end, so a dead client leaves nothing to free."""
    _, handle, _, offset, counter, counter_offset, event, sync = memory.untyped_storage()._share_cuda_()
    pool.memory_handle = handle
    pool.memory_offset = offset
    pool.counter_handle = counter
    pool.counter_offset = counter_offset
    pool.event_handle = event or b""
    pool.event_sync_required = bool(sync)


def open_pool(pool: engine_pb2.DevicePool, device: Any) -> Any:
    torch = sys.modules["torch"]
    storage = torch.UntypedStorage._new_shared_cuda(
        *(device.index, pool.memory_handle, pool.size_bytes, pool.memory_offset),
        *(pool.counter_handle, pool.counter_offset, pool.event_handle, pool.event_sync_required),
    )
    # With the device's own index, since the storage is valid only in the context that opened it.
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def is_nvidia(device: Any) -> bool:
    """torch gives AMD's GPUs the same device type."""
    return bool(device.type == "cuda" and sys.modules["torch"].version.cuda)


def bind_thread(device: Any) -> None:
    """Makes the device's context current, and lets this thread call CUDA while another captures a graph."""
    _call("cuCtxSetCurrent", _context(device.index))
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


def new_stream(device: Any) -> Any:
    """The thread must be bound. torch hands out 32 streams in turn, so one of those may be the engine's."""
    stream = ctypes.c_void_p()
    _call("cuStreamCreate", ctypes.byref(stream), _STREAM_NON_BLOCKING)
    return sys.modules["torch"].cuda.ExternalStream(stream.value, device)


def can_pin_for(device: Any) -> bool:
    return bool(device.type == "cuda")


def pin(memory: Bytes) -> None:
    """Lets every GPU read and write host memory by itself. Raises RuntimeError if it cannot."""
    torch = sys.modules["torch"]
    if status := int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), _PORTABLE_MAPPED)):
        # The runtime keeps the error for the thread's next launch to find.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device="cuda").add_(1)
        raise RuntimeError(f"CUDA error {status}")


def check_address(pinned: Bytes, device: Any) -> None:
    """Raises RuntimeError unless a kernel can use the host's own address. Under WSL it cannot."""
    if is_nvidia(device):
        address = ctypes.c_uint64()
        _call("cuMemHostGetDevicePointer_v2", ctypes.byref(address), ctypes.c_void_p(pinned.ctypes.data), 0)
        if address.value != pinned.ctypes.data:
            raise RuntimeError("the GPU sees pinned memory at another address")


def unpin(memory: Bytes) -> None:
    sys.modules["torch"].cuda.cudart().cudaHostUnregister(memory.ctypes.data)


@cache
def _context(index: int) -> ctypes.c_void_p:
    """The primary context, which is the one that torch uses."""
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")
