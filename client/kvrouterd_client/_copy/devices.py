"""The streams and events that order the client's copies on an accelerator.

They use torch's device API, so that every vendor takes one path. A process has one stream for each device
and direction, and an operation has an event of its own.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from kvrouterd_client._copy import cuda
from kvrouterd_client._copy.job import Direction, Job


def check_torch() -> None:
    torch = sys.modules["torch"]
    if not hasattr(getattr(torch, "accelerator", None), "set_device_index"):
        raise ValueError(f"tensors on an accelerator need torch 2.7 or newer, not {torch.__version__}")


def record_engine_events(devices: Collection[Any]) -> dict[Any, Any]:
    """Marks the work that the calling thread has queued. It does not block."""
    return {
        device: sys.modules["torch"].accelerator.current_stream(device).record_event() for device in devices
    }


def wait_for_engine(events: Mapping[Any, Any]) -> None:
    """Blocks one of the client's threads."""
    for device, event in events.items():
        bind_thread(device)
        event.synchronize()


def bind_thread(device: Any) -> None:
    """Puts one of the client's threads on a device, and leaves it there.

    A thread starts on device 0. Going back to that one would make a context on it, in every rank.
    """
    sys.modules["torch"].accelerator.set_device_index(device.index)
    if cuda.is_nvidia(device):
        cuda.bind_thread(device)


@contextmanager
def copying(devices: Collection[Any], job: Job) -> Iterator[None]:
    """Runs torch's calls on the job's streams, after the engine's work. They are complete when it ends."""
    torch = sys.modules["torch"]
    streams = []
    for device in devices:
        bind_thread(device)
        streams.append(stream := _stream(device, job.direction))
        torch.accelerator.set_stream(stream)
        if device in job.engine_events:
            job.engine_events[device].wait(stream)
    try:
        # Tensors that the engine made in inference mode can be written only in it, and it is per thread.
        with torch.inference_mode():
            yield
    finally:
        for stream in streams:
            stream.synchronize()


def wait_for_copies(device: Any) -> None:
    """Within `copying`: waits for what it has queued so far."""
    sys.modules["torch"].accelerator.current_stream(device).synchronize()


def pinned_like(tensor: Any, shape: tuple[int, ...]) -> Any:
    """torch caches pinned blocks, and reuses one only after its own copies on it."""
    is_pinned = tensor.device.type != "cpu"
    return sys.modules["torch"].empty(shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned)


@cache
def _stream(device: Any, direction: Direction) -> Any:
    return cuda.new_stream(device) if cuda.is_nvidia(device) else sys.modules["torch"].Stream(device)
