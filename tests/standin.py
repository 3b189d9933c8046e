"""CPU tensors standing in for a GPU's. The real Triton programs run on them, in Triton's interpreter."""

import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvrouterd_client._copy import devices, gpu, gpu_programs
from kvrouterd_client._layout import tensors
from kvrouterd_client._protocol import cuda

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
REAL_GPU = [pytest.mark.gpu, NO_GPU]
_works_on = {}


class Call(NamedTuple):
    what: str
    stream: object
    thread: threading.Thread
    event: object = None


class Accelerator:
    """Records what the client asks of streams, events and pinning."""

    def __init__(self):
        self.calls, self.pinned, self.streams = [], [], []
        # While it is false, the engine's queued work is still running.
        self.is_engine_done = True
        self.engines_stream = Stream(self)
        self._of_thread = threading.local()

    def note(self, what, stream=None, event=None):
        self.calls.append(Call(what, stream, threading.current_thread(), event))

    def named(self, what):
        return [call for call in self.calls if call.what == what]

    def new_stream(self, _):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def current_stream(self, _=None):
        return getattr(self._of_thread, "stream", self.engines_stream)

    def set_stream(self, stream):
        self._of_thread.stream = stream
        self.note("set stream", stream)

    def pin(self, memory):
        self.note("pin")
        self.pinned.append((memory.ctypes.data, len(memory)))

    def unpin(self, memory):
        self.pinned.remove((memory.ctypes.data, len(memory)))


class Stream:
    def __init__(self, accelerator):
        self.accelerator = accelerator

    def record_event(self, event=None):
        event = event or Event(self.accelerator)
        event.recording = object()
        self.accelerator.note("record", self, event.recording)
        return event

    def synchronize(self):
        self.accelerator.note("synchronize", self)


class Event:
    def __init__(self, accelerator):
        self.accelerator = accelerator

    def query(self):
        self.accelerator.note("query", None, self.recording)
        return self.accelerator.is_engine_done

    def __del__(self):
        self.accelerator.note("destroy event")


@contextmanager
def standing_in(kernel, is_on_host=lambda tensor: False):
    """`kernel` is "triton" or "torch"."""
    accelerator, works_on = Accelerator(), gpu.works_on.__wrapped__

    def works_on_once(device):
        if kernel not in _works_on:
            _works_on[kernel] = works_on(device)
        return _works_on[kernel]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "is_host_memory", is_on_host)
        patch.setattr(torch, "Stream", accelerator.new_stream)
        patch.setattr(torch.accelerator, "current_stream", accelerator.current_stream)
        patch.setattr(torch.accelerator, "set_stream", accelerator.set_stream)
        patch.setattr(torch.accelerator, "set_device_index", lambda _: accelerator.note("set device"))
        patch.setattr(cuda, "can_pin_for", lambda _: True)
        patch.setattr(cuda, "pin", accelerator.pin)
        patch.setattr(cuda, "unpin", accelerator.unpin)
        patch.setattr(gpu, "supports", lambda _: kernel == "triton")
        works_on_once.__wrapped__ = works_on
        patch.setattr(gpu, "works_on", works_on_once)
        patch.setattr(devices, "_spare_events", defaultdict(list))
        devices._stream.cache_clear()
        try:
            yield accelerator
        finally:
            devices._stream.cache_clear()


@contextmanager
def on_device(name, kernel):
    """The device "cpu" is the stand-in."""
    if name == "cpu":
        with standing_in(kernel):
            yield
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KVROUTERD_DISABLE_KERNELS", "" if kernel == "triton" else "triton")
            yield


@contextmanager
def counting(accelerator, runs_programs=True):
    """Counts the launches, copies and synchronisations that a GPU would get. Read it after the block."""
    counts, copying, upload = Counter(), devices.copying, torch.tensor

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            name = operator.__name__.partition(".")[0]
            if not (
                operator.is_view
                or "empty" in name
                or name in ("set_", "_unsafe_view", "lift_fresh", "detach_")
            ):
                counts["copies" if name in ("copy_", "_to_copy") else "launches"] += 1
            return operator(*arguments, **(options or {}))

    class Program:
        def __init__(self, real):
            self.real = real

        def __getitem__(self, grid):
            def launch(*arguments, **options):
                counts["launches"] += 1
                if runs_programs:
                    # The interpreter's own use of torch is no work of a GPU's.
                    before = counts.copy()
                    self.real[grid](*arguments, **options)
                    counts.clear()
                    counts.update(before)

            return launch

    @contextmanager
    def counted_copying(*arguments):
        with copying(*arguments), Operators():
            yield

    def counted_upload(*arguments, **options):
        counts.update(("copies", "synchronisations"))
        return upload(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "copying", counted_copying)
        patch.setattr(torch, "tensor", counted_upload)
        for name in ("copy_and_sum", "finish_digests"):
            patch.setattr(gpu_programs, name, Program(getattr(gpu_programs, name)))
        earlier = len(accelerator.named("synchronize"))
        yield counts
        counts["synchronisations"] += len(accelerator.named("synchronize")) - earlier
