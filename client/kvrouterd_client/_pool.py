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
# Half a memory page more than is needed. Tensors start just after a page boundary, and on AMD Zen 3 a
# copy runs five times slower when its target is 1 to 31 bytes further into a page than its source.
HEADER_BYTES = (1 << 16) + 2048
HUGE_PAGE_BYTES = 2 << 20
GENERATIONS_WORD = 64
MAX_SESSIONS = 4096

_FLOCK = struct.Struct("hhqqi4x")
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25
# Called through ctypes, because Python's mmap cannot choose an address, and its madvise holds the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_void_p


def map_file(descriptor: int) -> Bytes:
    """Maps the whole file where huge pages can back it. The mapping ends with the last view of it."""
    size_bytes = os.fstat(descriptor).st_size
    reserved = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    space = np.frombuffer(reserved, np.uint8)
    memory = space[-space.ctypes.data % HUGE_PAGE_BYTES :][:size_bytes]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(memory.ctypes.data, size_bytes, access, flags, descriptor, 0) != memory.ctypes.data:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _advise(memory, mmap.MADV_DONTDUMP)
    return memory


def split(memory: Bytes) -> tuple[Digests, Bytes]:
    """The header's words, and the page area."""
    return memory[:HEADER_BYTES].view("<u8"), memory[HEADER_BYTES:]


def populate(memory: Bytes) -> None:
    """Fills this process's page tables, so that no transfer pays for faults. A no-op before Linux 5.14."""
    _advise(memory, _MADV_POPULATE_READ)


def use_huge_pages(memory: Bytes) -> bool:
    """Works on tmpfs from Linux 6.1, whatever its mount options. Each huge page needs one byte written."""
    return _advise(memory, _MADV_COLLAPSE)


def _advise(memory: Bytes, advice: int) -> bool:
    lead_bytes = memory.ctypes.data % mmap.PAGESIZE
    return not _libc.madvise(memory.ctypes.data - lead_bytes, lead_bytes + len(memory), advice)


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
            self._header, self.pages = split(map_file(file.fileno()))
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
