"""One end of a TCP link, driven by the event loop."""

import asyncio
import logging
import os
import socket
import ssl
import struct
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from kvrouterd.transport.interface import Buffer, Completion, Gathered, TransportError
from kvrouterd.transport.tcp import frames
from kvrouterd.transport.tcp.bounce import through_host
from kvrouterd.transport.tcp.frames import FileRun, PoolFile, Segment

log = logging.getLogger(__name__)

# What one link may read, and all links together may write, before the node's own engines get the event loop.
_TURN_BYTES = 2 << 20
_TLS_TURN_BYTES = 512 << 10
_MIN_TURN_BYTES = 128 << 10
# Holds a small request, or a frame's sizes and answer, so that those take one system call.
_READ_AHEAD_BYTES = 4 << 10
# Acknowledgements follow pulls on the socket, so pulls are read even while nobody waits for one.
_MAX_EARLY_BYTES = 16 << 20
_EARLY_MESSAGE_OVERHEAD_BYTES = 256
_MAX_GATHERED = 256
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_MORE = int(socket.MSG_MORE)


@dataclass(eq=False, slots=True)
class _Outgoing:
    """A frame that is not yet all written."""

    segments: deque[Segment]
    on_done: Completion | None
    is_lent: bool
    is_progress: bool


class TcpEndpoint:
    """Sends batches as frames, which arrive in order and so need no tags.

    A batch that was sent from the pool's file completes only when the peer has acknowledged it.
    """

    sends_from_devices = False
    gathers = True
    # The endpoints that wait for their sockets to take more.
    _writers: ClassVar[set["TcpEndpoint"]] = set()

    def __init__(self, connection: socket.socket, pool: PoolFile | None) -> None:
        self._is_tls = isinstance(connection, ssl.SSLSocket)
        self.transports = "tcp+tls" if self._is_tls else "tcp"
        self.progressed_at_s = 0.0
        self._socket = connection
        self._descriptor = connection.fileno()
        self._pool = None if self._is_tls else pool
        self._turn_bytes = _TLS_TURN_BYTES if self._is_tls else _TURN_BYTES
        self._loop = asyncio.get_running_loop()
        self.opened_at_s = self._loop.time()
        self._failure: str | None = None
        self._unsent: deque[_Outgoing] = deque()
        self._unacknowledged: deque[Completion] = deque()
        self._receives: deque[tuple[Sequence[Buffer], Completion]] = deque()
        # Frames that came before their receive was posted.
        self._early: deque[list[memoryview]] = deque()
        self._early_bytes = 0
        self._read_ahead = memoryview(bytearray(_READ_AHEAD_BYTES))
        self._parser = self._parse_frames()
        # Where the next bytes go.
        self._target = next(self._parser)
        self._loop.add_reader(self._descriptor, self._on_readable)

    def send(
        self,
        buffers: Sequence[Buffer | Gathered],
        first_tag: int,
        on_done: Completion,
        is_progress: bool = True,
    ) -> None:
        if self._failure:
            self._complete_soon(on_done, self._failure)
            return
        segments, is_lent = frames.frame(buffers, self._pool)
        self._unsent.append(_Outgoing(deque(segments), on_done, is_lent, is_progress))
        if self not in self._writers:
            self._write()

    def receive(
        self, buffers: Sequence[Buffer], first_tag: int, on_done: Completion, is_standing: bool = False
    ) -> None:
        if self._failure:
            self._complete_soon(on_done, self._failure)
            return
        self._receives.append(through_host(buffers, on_done))
        if self._early:
            self._loop.call_soon(self._deliver_early)

    def close(self) -> None:
        self._fail("the endpoint is closed")

    def _fail(self, cause: str) -> None:
        """Closing resets the connection, so the kernel drops what it has not sent."""
        if self._failure:
            return
        self._failure = cause
        self._loop.remove_reader(self._descriptor)
        self._loop.remove_writer(self._descriptor)
        self._writers.discard(self)
        self._socket.close()
        waiting = [*self._unacknowledged, *(each.on_done for each in self._unsent)]
        waiting += [on_done for _, on_done in self._receives]
        for on_done in filter(None, waiting):
            self._complete_soon(on_done, cause)
        for queue in (self._unacknowledged, self._unsent, self._receives, self._early):
            queue.clear()

    def _complete_soon(self, on_done: Completion, error: str | None) -> None:
        self._loop.call_soon(self._complete, on_done, error)

    def _complete(self, on_done: Completion, error: str | None) -> None:
        try:
            on_done(error)
        except Exception:
            log.exception("a transfer's completion failed")
            self.close()

    def _write(self) -> None:
        left_bytes = max(_MIN_TURN_BYTES, self._turn_bytes // (len(self._writers) or 1))
        try:
            while self._unsent and left_bytes > 0:
                outgoing = self._unsent[0]
                left_bytes -= self._write_some(outgoing.segments, left_bytes)
                if outgoing.is_progress:
                    self.progressed_at_s = self._loop.time()
                if not outgoing.segments:
                    self._unsent.popleft()
                    if outgoing.on_done and outgoing.is_lent:
                        self._unacknowledged.append(outgoing.on_done)
                    elif outgoing.on_done:
                        self._complete_soon(outgoing.on_done, None)
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self._fail(describe(error))
            return
        if self._unsent and self not in self._writers:
            self._writers.add(self)
            self._loop.add_writer(self._descriptor, self._write)
        elif not self._unsent and self in self._writers:
            self._writers.remove(self)
            self._loop.remove_writer(self._descriptor)

    def _write_some(self, segments: deque[Segment], max_bytes: int) -> int:
        """Makes one system call, and removes what it has written."""
        first = segments[0]
        if isinstance(first, FileRun):
            assert self._pool
            size_bytes = min(first.nbytes, max_bytes)
            sent_bytes = os.sendfile(self._descriptor, self._pool.descriptor, first.offset, size_bytes)
            if not sent_bytes:
                raise OSError("the pool's file has been cut short")
            first.offset += sent_bytes
            first.nbytes -= sent_bytes
            if not first.nbytes:
                segments.popleft()
            return sent_bytes
        if self._is_tls:
            # A write that would block must be repeated with the same length.
            sent_bytes = self._socket.send(first[:_MIN_TURN_BYTES])
        elif len(segments) == 1:
            sent_bytes = self._socket.send(first[:max_bytes])
        else:
            views = []
            for segment in islice(segments, _MAX_GATHERED):
                if isinstance(segment, FileRun) or max_bytes <= 0:
                    break
                views.append(segment[:max_bytes])
                max_bytes -= segment.nbytes
            sent_bytes = self._socket.sendmsg(views, (), _MORE if len(views) < len(segments) else 0)
        left_bytes = sent_bytes
        while left_bytes:
            view = segments.popleft()
            if left_bytes < view.nbytes:
                assert isinstance(view, memoryview)
                segments.appendleft(view[left_bytes:])
                break
            left_bytes -= view.nbytes
        return sent_bytes

    def _on_readable(self) -> None:
        left_bytes = self._turn_bytes
        try:
            while not self._failure:
                size_bytes, is_drained = self._read_some(max(left_bytes, _READ_AHEAD_BYTES))
                left_bytes -= size_bytes
                # What OpenSSL has decrypted already would not make the socket readable.
                if isinstance(self._socket, ssl.SSLSocket):
                    if left_bytes <= 0 and not (self._failure or self._socket.pending()):
                        return
                elif is_drained or left_bytes <= 0:
                    return
        except _WOULD_BLOCK:
            pass
        except (OSError, TransportError) as error:
            self._fail(describe(error))

    def _read_some(self, max_bytes: int) -> tuple[int, bool]:
        """Makes one system call. Returns its bytes, and whether another would probably find none."""
        is_direct = len(self._target) >= _READ_AHEAD_BYTES
        into = self._target[:max_bytes] if is_direct else self._read_ahead
        size_bytes = self._socket.recv_into(into)
        if not size_bytes:
            raise TransportError("the peer closed the connection")
        self.progressed_at_s = self._loop.time()
        if is_direct:
            self._target = self._target[size_bytes:] or next(self._parser)
            return size_bytes, size_bytes < len(into) or not self._receives
        start = 0
        while (stop := start + len(self._target)) <= size_bytes and not self._failure:
            self._target[:] = into[start:stop]
            self._target = next(self._parser)
            start = stop
        if start < size_bytes and not self._failure:
            self._target[: size_bytes - start] = into[start:size_bytes]
            self._target = self._target[size_bytes - start :]
        return size_bytes, size_bytes < len(into)

    def _parse_frames(self) -> Generator[memoryview, None, None]:
        """Yields each buffer to fill, and is resumed when that is full."""
        header = memoryview(bytearray(frames.HEADER.size))
        while True:
            yield header
            count, is_lent = frames.HEADER.unpack(header)
            if not count:
                if not self._unacknowledged:
                    raise TransportError("the peer acknowledged a frame that was not sent")
                self._complete(self._unacknowledged.popleft(), None)
                continue
            if count > frames.MAX_MESSAGES:
                raise TransportError(f"the peer sent a frame of {count} messages")
            packed = memoryview(bytearray(count * frames.SIZE_BYTES))
            yield packed
            sizes = struct.unpack(f"<{count}Q", packed)
            is_early = bool(self._early) or not self._receives
            views = self._early_buffers(sizes) if is_early else _fitted(self._receives[0][0], sizes)
            yield from filter(len, views)
            if is_lent:
                # An owner that has reset the link may have reused the pages that the kernel still referred
                # to. This write then fails, and the receive fails with it.
                self._unsent.append(
                    _Outgoing(deque([memoryview(frames.ACKNOWLEDGEMENT)]), None, False, False)
                )
                self._write()
            if is_early:
                self._early.append(views)
                self._deliver_early()
            elif not self._failure:
                self._complete(self._receives.popleft()[1], None)

    def _early_buffers(self, sizes: Sequence[int]) -> list[memoryview]:
        self._early_bytes += sum(sizes) + _EARLY_MESSAGE_OVERHEAD_BYTES * len(sizes)
        if self._early_bytes > _MAX_EARLY_BYTES:
            raise TransportError(f"the peer sent over {_MAX_EARLY_BYTES} bytes that nobody asked for")
        return [memoryview(bytearray(size_bytes)) for size_bytes in sizes]

    def _deliver_early(self) -> None:
        if not (self._early and self._receives):
            return
        messages = self._early.popleft()
        sizes = list(map(len, messages))
        self._early_bytes -= sum(sizes) + _EARLY_MESSAGE_OVERHEAD_BYTES * len(sizes)
        try:
            for view, message in zip(_fitted(self._receives[0][0], sizes), messages, strict=True):
                view[:] = message
        except TransportError as error:
            self._fail(describe(error))
        else:
            self._complete(self._receives.popleft()[1], None)


def _fitted(buffers: Sequence[Buffer], sizes: Sequence[int]) -> list[memoryview]:
    """The part of each buffer that its message fills."""
    if len(sizes) != len(buffers):
        raise TransportError(f"the peer sent {len(sizes)} messages for {len(buffers)} buffers")
    views = []
    for buffer, size_bytes in zip(buffers, sizes, strict=True):
        if size_bytes > buffer.nbytes:
            raise TransportError(f"the peer sent {size_bytes} bytes for a buffer of {buffer.nbytes}")
        views.append(memoryview(buffer)[:size_bytes])  # type: ignore[arg-type]
    return views


def describe(error: Exception) -> str:
    return f"TCP: {getattr(error, 'strerror', None) or error}"
