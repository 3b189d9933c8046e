"""One session's access to its node's pools."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kvrouterd_client._copy.job import Pages
from kvrouterd_client._copy.pinning import PinnedPool
from kvrouterd_client._protocol import cuda, pool_file
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.rows import rows_in
from kvrouterd_client._protocol.wire import POOL_SHIFT, Integers, runs

log = logging.getLogger("kvrouterd_client")


class LapsedError(Exception):
    """The node has taken back the space that was to be written."""


class MappedPools:
    """The node's host pool and GPU pools, mapped into this process."""

    def __init__(self, welcome: engine_pb2.Welcome, socket_path: Path) -> None:
        self._socket_path = socket_path
        self.path = self._find(welcome.pool_path)
        with ExitStack() as failure:
            # Kept open for pinning, which maps it again, since the path may later name another file.
            self._file = failure.enter_context(self.path.open("r+b", buffering=0))
            self.header, self.host = pool_file.split(pool_file.map_file(self._file.fileno()))
            if self.header[:3].tolist() != [pool_file.MAGIC, pool_file.FORMAT_VERSION, welcome.incarnation]:
                raise OSError(f"{self.path} is not this node's pool in format {pool_file.FORMAT_VERSION}")
            self._locks = pool_file.PoolLocks(self.path)
            failure.pop_all()
        self._generation_word = pool_file.GENERATIONS_WORD + welcome.generation_index
        self._offered = {pool.device: pool for pool in welcome.device_pools}
        self._memories: dict[int, Any] = {0: self.host}
        self._number_by_device: dict[Any, int] = {None: 0}
        self._opening = threading.Lock()
        self._pinned: PinnedPool | None = None
        self._is_closed = False

    @property
    def generation(self) -> int:
        """The node changes this before it takes back any of the session's claims."""
        return int(self.header[self._generation_word])

    @property
    def is_pinning(self) -> bool:
        return self._pinned is not None and self._pinned.is_pinning

    def number_for(self, device: Any) -> int:
        """The node's pool on a torch device, if that has been opened. Otherwise 0, for its host pool."""
        return self._number_by_device.get(device, 0)

    def open(self, device: Any) -> None:
        """Maps that pool, and starts to pin the host's."""
        if device not in self._number_by_device:
            with self._opening:
                if device not in self._number_by_device and not self._is_closed:
                    self._number_by_device[device] = self._open(device)

    def rows(self, offset: int, count: int, row_bytes: int, spacing_bytes: int) -> Any:
        """Evenly spaced rows of bytes: a numpy array in the host pool, and a torch tensor in another."""
        number, start = divmod(offset, 1 << POOL_SHIFT)
        return rows_in(self._memories[number], start, count, row_bytes, spacing_bytes)

    def pages(self, offsets: Integers, slots: Integers) -> Iterator[Pages]:
        """Cuts pages into runs that lie in one pool each."""
        if len(self._memories) == 1:
            yield self._in_pool(0, offsets, slots)
            return
        numbers, starts = np.divmod(offsets, 1 << POOL_SHIFT)
        for first, last in runs(numbers, 0):
            yield self._in_pool(numbers.item(first), starts[first:last], slots[first:last])

    @contextmanager
    def writing(self, offsets: Integers, page_bytes: int, generation: int) -> Iterator[None]:
        """Not reentrant: a client's stores write one at a time."""
        start, end = (
            pool_file.WRITE_LOCKS + int(each) for each in (offsets.min(), offsets.max() + page_bytes)
        )
        self._locks.lock(start, end)
        try:
            if self.generation != generation:
                raise LapsedError
            yield
        finally:
            self._locks.unlock(start, end)

    def close(self) -> None:
        """No copy may be running. The memory goes with the last view of it."""
        self._locks.close()
        with self._opening:
            self._is_closed = True
            self._file.close()
        if self._pinned:
            self._pinned.close()

    def _in_pool(self, number: int, offsets: Integers, slots: Integers) -> Pages:
        if not number and self._pinned and (memory := self._pinned.memory) is not None:
            return Pages(memory, offsets, slots, is_pinned=True)
        return Pages(self._memories[number], offsets, slots)

    def _find(self, path_at_node: str) -> Path:
        # Another container may have mounted the node's folder elsewhere.
        path = Path(path_at_node)
        return path if path.exists() else self._socket_path.with_name(path.name)

    def _open(self, device: Any) -> int:
        if cuda.can_pin_for(device) and not self._pinned:
            self._pinned = PinnedPool(pool_file.split(pool_file.map_file(self._file.fileno()))[1], device)
        if not (pool := self._offered.get(cuda.device_name(device))):
            return 0
        try:
            if pool.path:
                with self._find(pool.path).open("r+b") as file:
                    memory = sys.modules["torch"].from_numpy(pool_file.map_file(file.fileno()))
            else:
                memory = cuda.open_pool(pool, device)
        except (OSError, RuntimeError) as error:
            log.warning(
                "cannot map the node's pool on %s, so pages go through host memory: %s", device, error
            )
            return 0
        self._memories[pool.number] = memory
        return pool.number
