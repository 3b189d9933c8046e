"""The framing of a TCP link. The comment on `Greeting.tcp_key` in peer.proto describes it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvrouterd.transport.interface import Buffer, Gathered
from kvrouterd_client._protocol.wire import Bytes

# The number of messages, and whether the sender wants an acknowledgement.
HEADER = struct.Struct("<II")
ACKNOWLEDGEMENT = HEADER.pack(0, 0)
SIZE_BYTES = 8
MAX_MESSAGES = 1 << 13
# Up to this size a frame is written as one buffer, which costs less than gathering it.
_MAX_JOINED_FRAME_BYTES = 16 << 10
# Up to this size a copy costs less than a further system call and an acknowledgement.
_MAX_COPIED_FRAME_BYTES = 256 << 10
_MAX_COPIED_RUN_BYTES = 32 << 10


class PoolFile(NamedTuple):
    """A pool's memory, and where it starts in the file that it maps."""

    memory: Bytes
    descriptor: int
    first_offset: int


@dataclass(slots=True)
class FileRun:
    """Bytes that the kernel sends from the pool's file, without copying them."""

    offset: int
    nbytes: int


Segment = memoryview | FileRun


def frame(messages: Sequence[Buffer | Gathered], pool: PoolFile | None) -> tuple[list[Segment], bool]:
    """Returns what to write, and whether the kernel will go on referring to the pool afterwards."""
    sizes = [message.nbytes for message in messages]
    buffers = [run for each in messages for run in (each.runs if isinstance(each, Gathered) else (each,))]
    if sum(sizes) <= _MAX_JOINED_FRAME_BYTES:
        return [memoryview(b"".join([_header(sizes, False), *buffers]))], False  # type: ignore[list-item]
    is_lent = False
    segments: list[Segment]
    if pool and sum(sizes) > _MAX_COPIED_FRAME_BYTES:
        segments = _with_file_runs(buffers, pool)
        is_lent = any(isinstance(segment, FileRun) for segment in segments)
    else:
        segments = [memoryview(buffer) for buffer in buffers if buffer.nbytes]  # type: ignore[arg-type]
    return [memoryview(_header(sizes, is_lent)), *segments], is_lent


def _header(sizes: list[int], is_lent: bool) -> bytes:
    return struct.pack(f"<II{len(sizes)}Q", len(sizes), is_lent, *sizes)


def _with_file_runs(buffers: Sequence[Buffer], pool: PoolFile) -> list[Segment]:
    pool_address = pool.memory.ctypes.data
    segments: list[Segment] = []
    for buffer in buffers:
        start = buffer.ctypes.data - pool_address if isinstance(buffer, np.ndarray) else -1
        last = segments[-1] if segments else None
        if 0 <= start < pool.memory.nbytes and buffer.nbytes > _MAX_COPIED_RUN_BYTES:
            offset = pool.first_offset + start
            if isinstance(last, FileRun) and last.offset + last.nbytes == offset:
                last.nbytes += buffer.nbytes
            else:
                segments.append(FileRun(offset, buffer.nbytes))
        elif buffer.nbytes:
            segments.append(memoryview(buffer))  # type: ignore[arg-type]
    return segments
