"""The host pool's file format, and how it is mapped and locked.

The file is a header, then the page area. The header holds little-endian 64-bit words: the magic, the
format version, the node's incarnation, a random id of this file, and from GENERATIONS_WORD on, one
generation for each session.

Open-file-description locks far past its end say who is alive. The node locks byte 0. A client locks
WRITE_LOCKS plus the offsets that it is writing, and ALLOCATION_LOCKS plus those of its allocations. It takes
the lock and then reads its generation. The node changes the generation and then looks for locks. So either
the client sees that it must not write, or the node sees that it may, also after a restart.
"""

import ctypes
import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kvrouterd_client._protocol import syscalls
from kvrouterd_client._protocol.wire import Bytes, Digests

MAGIC = int.from_bytes(b"KVRPOOL\0", "little")
FORMAT_VERSION = 1
# Half a memory page more than is needed. Tensors start just after a page boundary, and on AMD Zen 3 a
# copy runs five times slower when its target is 1 to 31 bytes further into a page than its source.
HEADER_BYTES = (1 << 16) + 2048
HUGE_PAGE_BYTES = 2 << 20
GENERATIONS_WORD = 64
MAX_SESSIONS = 4096
WRITE_LOCKS = 1 << 60
ALLOCATION_LOCKS = 1 << 61

_FLOCK = struct.Struct("hhqqi4x")
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25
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
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED | _MAP_FIXED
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


class PoolLocks:
    """One holder's locks on a pool file. They end with it, or its process."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        close_in_forks(self)

    def lock(self, start: int, end: int) -> None:
        syscalls.fcntl(self._file.fileno(), fcntl.F_OFD_SETLK, _range(fcntl.F_RDLCK, start, end))

    def unlock(self, start: int, end: int) -> None:
        syscalls.fcntl(self._file.fileno(), fcntl.F_OFD_SETLK, _range(fcntl.F_UNLCK, start, end))

    def of_others(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The parts of a range that other holders have locked, in no order."""
        unsearched = [(start, end)]
        while unsearched:
            if (ends := unsearched.pop())[0] < ends[1]:
                answer = fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, _range(fcntl.F_WRLCK, *ends))
                kind, _, first, length, _ = _FLOCK.unpack(answer)
                if kind != fcntl.F_UNLCK:
                    found = max(ends[0], first), min(ends[1], first + length) if length else ends[1]
                    unsearched += [(ends[0], found[0]), (found[1], ends[1])]
                    yield found

    def close(self) -> None:
        self._file.close()


def _range(kind: int, start: int, end: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, start, end - start, 0)


def close_in_forks(holder: Any) -> None:
    """A forked child would otherwise hold its parent's reservations after the parent died."""
    _holders.add(holder)


def _close_in_child() -> None:
    for holder in list(_holders):
        holder.close()


_holders: weakref.WeakSet[Any] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
