"""Pins the host pool in the background, so that a GPU can read and write it."""

import logging
import threading
from itertools import pairwise
from typing import Any

from kvrouterd_client._copy.devices import bind_thread
from kvrouterd_client._protocol import cuda
from kvrouterd_client._protocol.wire import Bytes

log = logging.getLogger("kvrouterd_client")

# The driver holds up the process's other CUDA calls while it pins one slice.
SLICE_BYTES = 64 << 20
# Set when the process is ending, which unpins everything at once.
exiting = threading.Event()


def slice_edges(memory: Bytes) -> list[int]:
    """0, each position in `memory` at which a slice starts, and its length."""
    first_edge = -memory.ctypes.data % SLICE_BYTES or SLICE_BYTES
    return [0, *range(first_edge, len(memory), SLICE_BYTES), len(memory)]


class PinnedPool:
    """A host pool that a thread pins, and holds pinned until it is closed.

    `memory` must be a mapping that only the kernels use, since a CUDA copy may not span two slices.
    """

    def __init__(self, memory: Bytes, device: Any) -> None:
        # None until every slice is pinned. Copies go through staging meanwhile.
        self.memory: Bytes | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._hold, args=(memory, device), name="kvrouterd-pin", daemon=True
        )
        self._thread.start()

    @property
    def is_pinning(self) -> bool:
        return self.memory is None and self._thread.is_alive()

    def close(self) -> None:
        """No copy may be running."""
        self._closing.set()
        self._thread.join()

    def _hold(self, memory: Bytes, device: Any) -> None:
        pinned = []
        try:
            bind_thread(device)
            for start, end in pairwise(slice_edges(memory)):
                if self._closing.is_set():
                    return
                cuda.pin(memory[start:end])
                pinned.append(memory[start:end])
                cuda.check_address(pinned[-1], device)
            self.memory = memory
            self._closing.wait()
        except (OSError, RuntimeError) as error:
            log.warning("cannot pin the node's host pool, so copies go through staging: %s", error)
        finally:
            self.memory = None
            for each in pinned:
                if not exiting.is_set():
                    cuda.unpin(each)
