"""The host pool's file format, and a client's mapping of it.

The file is a header, then the page area. The header holds little-endian 64-bit words: the magic, the
format version, the node's incarnation, and from GENERATIONS_WORD on, one generation for each session.
"""

import ctypes
import fcntl
import mmap
import os
import struct
import weakref
from pathlib import Path

import numpy as np

from kvrouterd_client._proto import engine_pb2
from kvrouterd_client._wire import Bytes, Digests

MAGIC = int.from_bytes(b"KVRPOOL\0", "little")
FORMAT_VERSION = 1
HEADER_BYTES = 1 << 16
GENERATIONS_WORD = 64
MAX_SESSIONS = 4096

_FLOCK = struct.Struct("hhqqi4x")
_MADV_POPULATE_READ = 22
_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(descriptor: int) -> tuple[Digests, Bytes]:
    """Returns the header and the page area. The mapping ends with the last view of either."""
    mapping = mmap.mmap(descriptor, 0)
    mapping.madvise(mmap.MADV_DONTDUMP)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[:HEADER_BYTES].view("<u8"), memory[HEADER_BYTES:]


def populate(memory: Bytes) -> None:
    """Fills this process's page tables, so that no transfer pays for faults. A no-op before Linux 5.14."""
    # Through ctypes, because mmap.madvise would hold the GIL.
    _libc.madvise(memory.ctypes.data, len(memory), _MADV_POPULATE_READ)


def is_locked(descriptor: int, offset: int) -> bool:
    """Whether a client still holds the lock that it took for a session."""
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _lock(fcntl.F_WRLCK, offset))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _lock(kind: int, offset: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0)


class MappedPool:
    """One session's access to the pool. Until `unlock`, the node assumes that it may write."""

    def __init__(self, welcome: engine_pb2.Welcome, socket_path: Path) -> None:
        path = Path(welcome.pool_path)
        # Another container may have mounted the node's folder elsewhere.
        path = path if path.exists() else socket_path.with_name(path.name)
        with path.open("r+b") as file:
            self._header, self.pages = map_file(file.fileno())
        if self._header[:3].tolist() != [MAGIC, FORMAT_VERSION, welcome.incarnation]:
            raise OSError(f"{path} is not this node's pool in format {FORMAT_VERSION}")
        self.verify_checksums = welcome.verify_checksums
        self._generation_word = GENERATIONS_WORD + welcome.generation_index
        # Opened apart from the mapping, which would keep the lock alive.
        self._lock_file = path.open("rb", buffering=0)
        _locked_pools.add(self)
        fcntl.fcntl(self._lock_file, fcntl.F_OFD_SETLK, _lock(fcntl.F_RDLCK, welcome.lock_offset))

    @property
    def generation(self) -> int:
        """The node changes this before it takes back any of the session's claims."""
        return int(self._header[self._generation_word])

    def unlock(self) -> None:
        self._lock_file.close()


def _unlock_in_child() -> None:
    # A forked child would otherwise hold its parent's reservations after the parent died.
    for pool in list(_locked_pools):
        pool.unlock()


_locked_pools: weakref.WeakSet[MappedPool] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_in_child)
