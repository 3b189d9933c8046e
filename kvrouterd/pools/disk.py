"""The disk pool: one file of pages, laid out like the host pool's page area, and only used on threads."""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvrouterd.errors import StartupError
from kvrouterd.pools.folders import open_pool_file
from kvrouterd.pools.ledger import RECORD_BYTES, Ledger, delete_ledger
from kvrouterd_client._protocol.wire import Bytes

log = logging.getLogger(__name__)

# The part of the size that is left for the ledger.
_LEDGER_SHARE = 32
_THREADS = 4
_SECTOR_BYTES = 512
_RETRY_S = 10.0


class DiskPool:
    def __init__(self, folder: Path, size_bytes: int, start_empty: bool) -> None:
        """The caller must have locked the folder."""
        self.capacity_bytes = size_bytes - size_bytes // _LEDGER_SHARE
        self.errors = 0
        # The last error, until a write succeeds.
        self.failure = ""
        self.threads = ThreadPoolExecutor(_THREADS, "kvrouterd-disk")
        self._ledger_thread = ThreadPoolExecutor(1, "kvrouterd-ledger")
        self._folder, self._failed_at_s = folder, -_RETRY_S
        try:
            if start_empty:
                delete_ledger(folder / "disk")
            self.ledger = Ledger(folder / "disk", 0, self._later, size_bytes // _LEDGER_SHARE // RECORD_BYTES)
            self._descriptor = open_pool_file(folder / "disk.pool")
            old_bytes = os.fstat(self._descriptor).st_size
            if old_bytes > self.capacity_bytes and not start_empty:
                log.warning("the disk pool has shrunk, so the pages past its new end are dropped")
            self.written_bytes = 0 if start_empty else min(old_bytes, self.capacity_bytes)
            os.ftruncate(self._descriptor, self.written_bytes)
        except OSError as error:
            raise StartupError(f"cannot create the disk pool in {folder}: {error.strerror}") from None

        # The page cache would cost a copy, and reads from several threads defeat its read-ahead.
        self._direct: int | None = None
        with contextlib.suppress(OSError):
            self._direct = os.open(folder / "disk.pool", os.O_RDONLY | os.O_DIRECT)

    @property
    def is_writable(self) -> bool:
        """False for a while after an error. Then the next write finds out."""
        return time.monotonic() - self._failed_at_s >= _RETRY_S

    def read(self, position: int, into: Bytes) -> None:
        if self._direct is not None and not (position | into.ctypes.data | len(into)) % _SECTOR_BYTES:
            # Whatever is wrong, such as larger sectors, the plain read either copes or reports it.
            with contextlib.suppress(OSError):
                done_bytes = os.preadv(self._direct, [into.data], position)
                into, position = into[done_bytes:], position + done_bytes
        self._transfer(os.preadv, position, into)

    def write(self, position: int, data: Bytes) -> None:
        self._transfer(os.pwritev, position, data)
        if self.is_writable:
            self.failure = ""

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        self._ledger_thread.shutdown()
        self.ledger.close()
        os.close(self._descriptor)
        if self._direct is not None:
            os.close(self._direct)

    def _transfer(
        self, call: Callable[[int, list[memoryview], int], int], position: int, buffer: Bytes
    ) -> None:
        try:
            while len(buffer):
                if not (done_bytes := call(self._descriptor, [buffer.data], position)):
                    raise OSError(errno.EIO, "the file has been cut short")
                buffer, position = buffer[done_bytes:], position + done_bytes
        except OSError as error:
            self._fail(error)
            raise

    def _later(self, write: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                write()
            except OSError as error:
                self._fail(error)

        self._ledger_thread.submit(attempt)

    def _fail(self, error: OSError) -> None:
        if self.is_writable:
            log.warning(
                "the disk pool in %s takes no pages for %g s: %s", self._folder, _RETRY_S, error.strerror
            )
        self.errors += 1
        self.failure = f"{self._folder}: {error.strerror}"
        self._failed_at_s = time.monotonic()
