"""The host pool: one file in the state folder, which the node and its clients map."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvrouterd.errors import StartupError
from kvrouterd_client import _pool
from kvrouterd_client._wire import Bytes

log = logging.getLogger(__name__)

FILE_NAME = "host.pool"


class HostPool:
    def __init__(self, path: Path, descriptor: int, memory: Bytes, incarnation: int) -> None:
        self.path = path
        self._descriptor = descriptor
        header, self.pages = _pool.split(memory)
        header[:3] = [_pool.MAGIC, _pool.FORMAT_VERSION, incarnation]
        self._generations = header[_pool.GENERATIONS_WORD :]
        _pool.populate(self.pages)

    def generation(self, index: int) -> int:
        return int(self._generations[index])

    def advance_generation(self, index: int) -> None:
        """Tells a session's client, even a frozen one, that its claims are about to lapse."""
        self._generations[index] += 1

    def is_locked(self, offset: int) -> bool:
        return _pool.is_locked(self._descriptor, offset)


@contextmanager
def create_host_pool(state_dir: Path, size_bytes: int, incarnation: int) -> Iterator[HostPool]:
    """Each run gets a new file, so a client of an earlier run can neither read nor write this one."""
    path = state_dir.absolute() / FILE_NAME
    with ExitStack() as cleanup:
        try:
            state_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
            folder = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink(missing_ok=True)
            descriptor = os.open(
                path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666
            )  # Less the umask: --file-mode.
            cleanup.callback(os.close, descriptor)
            cleanup.callback(path.unlink, missing_ok=True)
            memory = _allocate(descriptor, _pool.HEADER_BYTES + size_bytes, state_dir)
            pool = HostPool(path, descriptor, memory, incarnation)
        except BlockingIOError:
            raise StartupError(f"another node is using --state-dir {state_dir}") from None
        except OSError as error:
            raise StartupError(f"cannot create the host pool in {state_dir}: {error.strerror}") from None
        yield pool


def _allocate(descriptor: int, needed_bytes: int, state_dir: Path) -> Bytes:
    """Takes all the space now: running out later would be a SIGBUS in whoever touched it."""
    space = os.fstatvfs(descriptor)
    free_bytes = space.f_bavail * space.f_frsize
    refusal = StartupError(
        f"the host pool needs {needed_bytes} bytes, but {state_dir} has {free_bytes} free: "
        "lower --host-pool or choose another --state-dir"
    )
    # A tmpfs without a size limit reports no blocks at all.
    if space.f_blocks and needed_bytes > free_bytes:
        raise refusal
    try:
        os.ftruncate(descriptor, needed_bytes)
        memory = _pool.map_file(descriptor)
        for offset in range(0, needed_bytes, _pool.HUGE_PAGE_BYTES):
            os.pwrite(descriptor, b"\0", offset)
        if not _pool.use_huge_pages(memory):
            log.debug("the host pool is not all on huge pages, so clients map it more slowly")
        os.posix_fallocate(descriptor, 0, needed_bytes)
    except OSError as error:
        raise refusal if error.errno == errno.ENOSPC else error from None
    return memory
