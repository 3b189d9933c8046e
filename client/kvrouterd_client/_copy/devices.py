"""The streams and events that order the client's copies on an accelerator.

They use torch's device API, so that every vendor takes one path. A process has one stream for each device
and direction, and an operation has an event of its own.
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from kvrouterd_client._copy.job import Direction
from kvrouterd_client._protocol import cuda
from kvrouterd_client._protocol.wire import Bytes

_FIRST_POLL_S = 50e-6
_LAST_POLL_S = 1e-3

# Destroying an event makes a context on GPU 0 if the thread has chosen no device, and garbage is
# collected on any thread. So events are used again, and never destroyed.
_all_events: list[Any] = []
_spare_events: defaultdict[Any, list[Any]] = defaultdict(list)
_of_thread = threading.local()


class EngineEvents(dict[Any, Any]):
    """For each device, an event after the work that the calling thread has queued. It does not block."""

    def __init__(self, devices: Collection[Any]) -> None:
        self._spares = _spare_events
        for device in devices:
            try:
                spare = self._spares[device].pop()
            except IndexError:
                spare = None
            self[device] = sys.modules["torch"].accelerator.current_stream(device).record_event(spare)
            if spare is None:
                _all_events.append(self[device])

    def __del__(self) -> None:
        for device, event in self.items():
            self._spares[device].append(event)


def check_torch() -> None:
    torch = sys.modules["torch"]
    if not hasattr(getattr(torch, "accelerator", None), "set_device_index"):
        raise ValueError(f"tensors on an accelerator need torch 2.7 or newer, not {torch.__version__}")


def wait_for_engine(events: Mapping[Any, Any], stop: Bytes) -> bool:
    """Returns False if `stop` was set first. It polls, since a queued copy cannot be cancelled."""
    poll_s = _FIRST_POLL_S
    for device, event in events.items():
        bind_thread(device)
        while not event.query():
            if stop[0]:
                return False
            time.sleep(poll_s)
            poll_s = min(2 * poll_s, _LAST_POLL_S)
    return True


def bind_thread(device: Any) -> None:
    """Puts one of the client's threads on a device, and leaves it there.

    A thread starts on device 0. Going back to that one would make a context on it, in every rank.
    """
    sys.modules["torch"].accelerator.set_device_index(device.index)
    if cuda.is_nvidia(device) and getattr(_of_thread, "device", None) != device:
        cuda.bind_thread(device)
        _of_thread.device = device


@contextmanager
def copying(devices: Collection[Any], direction: Direction) -> Iterator[None]:
    """Runs torch's calls on the direction's streams. They are complete when it ends."""
    torch = sys.modules["torch"]
    streams = []
    for device in devices:
        bind_thread(device)
        streams.append(stream := _stream(device, direction))
        torch.accelerator.set_stream(stream)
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
