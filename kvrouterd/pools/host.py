"""The host pool: one file in the state folder, which the node and its clients map."""

import errno
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from kvrouterd.errors import StartupError
from kvrouterd.pools import numa
from kvrouterd.pools.cgroup import memory_limit_bytes
from kvrouterd.pools.folders import has_format, open_pool_file
from kvrouterd_client._protocol import pool_file
from kvrouterd_client._protocol.wire import Bytes

log = logging.getLogger(__name__)

FILE_NAME = "host.pool"


class HostPool:
    def __init__(self, path: Path, memory: Bytes, incarnation: int) -> None:
        self.path = path
        self.locks = pool_file.PoolLocks(path)
        self.locks.lock(0, 1)
        header, self.pages = pool_file.split(memory)
        self._generations = header[pool_file.GENERATIONS_WORD :]
        # Every claim of an earlier run ends here.
        self._generations += np.uint64(1)
        self.is_of_earlier_run = bool(header[3])
        self.id = int(header[3]) or 1 + secrets.randbits(63)
        header[:4] = [pool_file.MAGIC, pool_file.FORMAT_VERSION, incarnation, self.id]
        pool_file.populate(self.pages)
        self.numa_nodes = numa.numa_nodes_of(self.pages)

    def generation(self, index: int) -> int:
        return int(self._generations[index])

    def advance_generation(self, index: int) -> None:
        """Tells a session's client, even a frozen one, that its claims are about to lapse."""
        self._generations[index] += 1

    def locked(self, kind: int, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The parts of a range of offsets on which clients hold one kind of lock."""
        return ((first - kind, last - kind) for first, last in self.locks.of_others(kind + start, kind + end))


@contextmanager
def open_host_pool(
    state_dir: Path, size_bytes: int, incarnation: int, start_empty: bool, numa_node: int | None = None
) -> Iterator[HostPool]:
    """Takes over the file of an earlier run where it can. The caller must have locked the folder."""
    path, needed_bytes = state_dir.absolute() / FILE_NAME, pool_file.HEADER_BYTES + size_bytes
    try:
        # Replaced, never cut short or wiped, since a client of the earlier run may have it mapped.
        if is_new := start_empty or not _can_reuse(path, needed_bytes):
            path.unlink(missing_ok=True)
        with open(open_pool_file(path), "r+b", buffering=0) as file:
            try:
                memory = _allocate(file.fileno(), needed_bytes, state_dir, numa_node)
                pool = HostPool(path, memory, incarnation)
            except BaseException:
                if is_new:
                    path.unlink()
                raise
    except OSError as error:
        raise StartupError(f"cannot create the host pool in {state_dir}: {error.strerror}") from None
    if numa_node is not None and pool.numa_nodes != [numa_node]:
        log.warning(
            "the host pool could not all move to NUMA node %d: stop its engines, or give --start-empty",
            numa_node,
        )
    with closing(pool.locks):
        yield pool


def _can_reuse(path: Path, needed_bytes: int) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        if not has_format(path, file.read(16), pool_file.MAGIC, pool_file.FORMAT_VERSION):
            return False
    if (old_bytes := path.stat().st_size) < needed_bytes:
        log.info(
            "the host pool was %d bytes and is now %d, so it keeps its pages",
            *(old_bytes - pool_file.HEADER_BYTES, needed_bytes - pool_file.HEADER_BYTES),
        )
    return old_bytes <= needed_bytes


def _allocate(descriptor: int, needed_bytes: int, state_dir: Path, numa_node: int | None) -> Bytes:
    """Takes all the space now: running out later would be a SIGBUS in whoever touched it."""
    space, file = os.fstatvfs(descriptor), os.fstat(descriptor)
    free_bytes = space.f_bavail * space.f_frsize + 512 * file.st_blocks
    refusal = StartupError(
        f"the host pool needs {needed_bytes} bytes, but {state_dir} has {free_bytes} free: "
        "lower --host-pool or choose another --state-dir"
    )
    # A tmpfs without a size limit reports no blocks at all.
    if space.f_blocks and needed_bytes > free_bytes:
        raise refusal
    # It is no refusal, since swap or a --state-dir on disk may make up the difference.
    if (limit_bytes := memory_limit_bytes()) is not None and needed_bytes > limit_bytes:
        log.warning(
            "the host pool needs %d bytes, but the cgroup's memory limit is %d, so the kernel may kill "
            "the node: raise the limit to the pool's size plus 1GiB, or lower --host-pool",
            *(needed_bytes, limit_bytes),
        )
    try:
        os.ftruncate(descriptor, needed_bytes)
        memory = pool_file.map_file(descriptor)
        if numa_node is not None:
            numa.bind_memory(memory, numa_node, filled_bytes=file.st_size)
        for offset in range(file.st_size, needed_bytes, pool_file.HUGE_PAGE_BYTES):
            os.pwrite(descriptor, b"\0", offset)
        if not pool_file.use_huge_pages(memory):
            log.debug("the host pool is not all on huge pages, so clients map it more slowly")
        os.posix_fallocate(descriptor, 0, needed_bytes)
    except OSError as error:
        raise refusal if error.errno == errno.ENOSPC else error from None
    return memory
