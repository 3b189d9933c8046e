"""A node's pools as one space of offsets, and the one way to copy within it."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kvrouterd.errors import StartupError
from kvrouterd.pools import numa
from kvrouterd.pools.device import DevicePool, pinned
from kvrouterd.pools.disk import DiskPool
from kvrouterd.pools.folders import exclusive
from kvrouterd.pools.host import FILE_NAME, HostPool, open_host_pool
from kvrouterd.pools.ledger import Ledger, delete_ledger
from kvrouterd.pools.notes import Notes, delete_notes
from kvrouterd.pools.shrink import shrink_host_pool
from kvrouterd.store.store import MAX_PAGES
from kvrouterd_client._protocol import cuda
from kvrouterd_client._protocol.rows import rows_in
from kvrouterd_client._protocol.wire import POOL_SHIFT, Integers

log = logging.getLogger(__name__)

_COPY_THREADS = 2
_FAILURE_MEMORY_S = 60


class Pools:
    """They are numbered host, then devices, then disk."""

    def __init__(self, host: HostPool, devices: list[DevicePool], disk: DiskPool | None) -> None:
        self.host, self.devices, self.disk = host, devices, disk
        self.notes = Notes(host.path.parent, self._write_ledger)
        self.ledgers = {0: Ledger(host.path.with_suffix(""), host.id, self._write_ledger, MAX_PAGES)}
        if disk:
            self.ledgers[1 + len(devices)] = disk.ledger
        self._memories = [host.pages, *(device.memory for device in devices)]
        self.threads = ThreadPoolExecutor(_COPY_THREADS, "kvrouterd-copy")
        self._ledger_error, self._ledger_failed_at_s = "", 0.0

    @property
    def ledger_failure(self) -> str:
        """Why a write in the state folder has failed in the last minute, if one has."""
        return self._ledger_error if time.monotonic() - self._ledger_failed_at_s < _FAILURE_MEMORY_S else ""

    def view(self, offset: int, size_bytes: int) -> Any:
        """Bytes in memory: a numpy array in the host pool, and a torch tensor in another."""
        number, start = divmod(offset, 1 << POOL_SHIFT)
        return self._memories[number][start : start + size_bytes]

    def message(self, offset: int, size_bytes: int) -> Any:
        """The same bytes for UCX, which takes an array or a CUDA tensor."""
        view = self.view(offset, size_bytes)
        return view if isinstance(view, np.ndarray) or view.is_cuda else view.numpy()

    def rows(self, offset: int, count: int, row_bytes: int, spacing_bytes: int) -> Any:
        number, start = divmod(offset, 1 << POOL_SHIFT)
        return rows_in(self._memories[number], start, count, row_bytes, spacing_bytes)

    def copy(self, targets: Integers, sources: Integers, size_bytes: int) -> None:
        """Blocks until it is complete. Raises OSError if a disk fails, and RuntimeError if a GPU does."""
        apart = (np.diff(targets) != size_bytes) | (np.diff(sources) != size_bytes)
        starts = [0, *(np.flatnonzero(apart) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(targets)], strict=True):
            if start < stop:
                self._copy_run(int(targets[start]), int(sources[start]), (stop - start) * size_bytes)
        for device in self.devices:
            device.finish()

    async def copy_on_thread(self, targets: Integers, sources: Integers, size_bytes: int) -> bool:
        """Returns whether it worked. Cancel it only when the node stops: the thread would go on writing."""
        on_disk = self._is_on_disk(int(max(targets.max(), sources.max())))
        threads = self.disk.threads if self.disk and on_disk else self.threads
        try:
            await asyncio.get_running_loop().run_in_executor(threads, self.copy, targets, sources, size_bytes)
        except OSError:
            return False  # The disk pool has reported it.
        except RuntimeError as error:
            log.warning("a copy between pools failed: %s", error)
            return False
        return True

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        self.ledgers[0].close()

    def _is_on_disk(self, offset: int) -> bool:
        return offset >> POOL_SHIFT >= len(self._memories)

    def _copy_run(self, target: int, source: int, size_bytes: int) -> None:
        if self.disk and self._is_on_disk(target):
            self.disk.write(target % (1 << POOL_SHIFT), self.view(source, size_bytes))
            return
        into, number = self.view(target, size_bytes), target >> POOL_SHIFT
        if self.disk and self._is_on_disk(source):
            data = np.empty(size_bytes, np.uint8) if number else into
            self.disk.read(source % (1 << POOL_SHIFT), data)
        else:
            data, number = self.view(source, size_bytes), number or source >> POOL_SHIFT
        if number:
            self.devices[number - 1].copy(into, data)
        elif data is not into:
            into[:] = data

    def _write_ledger(self, write: Callable[[], object]) -> None:
        try:
            write()
        except OSError as error:
            if not self.ledger_failure:
                log.warning("some pages will not survive a restart: --state-dir: %s", error.strerror)
            self._ledger_error, self._ledger_failed_at_s = str(error.strerror), time.monotonic()


@contextmanager
def open_pools(
    state_dir: Path,
    host_bytes: int,
    device_bytes: Mapping[str, int],
    disk_bytes: Mapping[Path, int],
    incarnation: int,
    start_empty: bool,
    release_on_stop: bool,
    numa_node: int | None = None,
) -> Iterator[Pools]:
    """With `numa_node`, it binds the process's threads too, so that all else they allocate is near."""
    if numa_node is not None:
        numa.bind_threads(numa.usable_cpus(numa_node, host_bytes))
    with ExitStack() as stack:
        stack.enter_context(exclusive(state_dir, "--state-dir", "host"))
        devices = [
            stack.enter_context(closing(DevicePool(name, size_bytes, number, state_dir)))
            for number, (name, size_bytes) in enumerate(device_bytes.items(), 1)
        ]
        disk = None
        for folder, size_bytes in disk_bytes.items():
            if folder.resolve() != state_dir.resolve():
                stack.enter_context(exclusive(folder, "--disk-pool", "disk"))
            disk = stack.enter_context(closing(DiskPool(folder, size_bytes, start_empty)))
        is_first_run = not (state_dir / FILE_NAME).exists()
        try:
            if start_empty:
                delete_notes(state_dir)
            else:
                shrink_host_pool(state_dir / FILE_NAME, host_bytes, Notes(state_dir).pins)
        except OSError as error:
            raise StartupError(
                f"cannot take over the host pool in {state_dir}: {error.strerror}. Give --start-empty"
            ) from None
        host = stack.enter_context(open_host_pool(state_dir, host_bytes, incarnation, start_empty, numa_node))

        @stack.push
        def release(_: object, error: BaseException | None, __: object) -> None:
            # A first start that fails has nothing to keep, and must not hold the pool's memory.
            if (isinstance(error, StartupError) and is_first_run) or (release_on_stop and error is None):
                delete_ledger(state_dir / "host")
                delete_notes(state_dir)
                host.path.unlink(missing_ok=True)

        if any(cuda.can_pin_for(pool.device) for pool in devices):
            stack.enter_context(pinned(host.pages))
        try:
            if start_empty:
                delete_ledger(state_dir / "host")
            pools = stack.enter_context(closing(Pools(host, devices, disk)))
        except OSError as error:
            raise StartupError(f"cannot create the host pool in {state_dir}: {error.strerror}") from None
        yield pools
