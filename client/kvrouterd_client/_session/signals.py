"""The client's end of the socket beside the pool."""

import contextlib
import ctypes
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError

from kvrouterd_client._protocol import syscalls
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.pool_file import close_in_forks
from kvrouterd_client._protocol.signals import LENGTH_BYTES, MAX_SIGNAL_BYTES, frame, short_path
from kvrouterd_client._session.workers import Workers


class Signals:
    """A connection that carries commands and events more cheaply than gRPC.

    The session's thread connects and closes, and the workers read. Any thread may send or interrupt.
    """

    def __init__(self, workers: Workers, dispatch: Callable[[engine_pb2.SessionResponse], None]) -> None:
        self.is_open = False
        self._workers = workers
        self._dispatch = dispatch
        self._received = ctypes.create_string_buffer(1 << 16)
        self._unread = bytearray()
        self._reading = threading.Lock()
        self._ended = threading.Event()
        self._socket = socket.socket(socket.AF_UNIX)
        self._max_bytes = min(
            MAX_SIGNAL_BYTES, self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 4
        )
        self._closing = threading.RLock()
        close_in_forks(self._socket)

    def connect(self, path: Path, key: bytes, is_given_up: Callable[[], bool]) -> None:
        """If it cannot, everything goes through gRPC."""
        with contextlib.suppress(OSError), short_path(path) as address:
            self._socket.setblocking(False)
            self._socket.connect(address)
            self._socket.setblocking(True)
            self._socket.send(key, socket.MSG_NOSIGNAL)
            # An interrupt that came before the connection had no effect.
            self.is_open = not is_given_up() and self._socket.recv(1) == b"\1"

    def send(self, request: engine_pb2.SessionRequest) -> bool:
        """Never blocks. Returns whether it went."""
        data = frame(request)
        with self._closing:
            if not self.is_open or len(data) > self._max_bytes:
                return False
            try:
                if syscalls.send(self._socket, data) < len(data):
                    self.interrupt()
            except OSError:
                return False
        return True

    def serve(self) -> None:
        """Has the workers dispatch responses, and returns when the socket has ended."""
        if self.is_open and not self._ended.is_set():
            self._workers.watch(descriptor := self._socket.fileno(), self._read)
            self._ended.wait()
            self._workers.unwatch(descriptor)

    def interrupt(self) -> None:
        self._ended.set()
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._reading, self._closing:
            self.is_open = False
            self._socket.close()

    def _read(self) -> bool:
        """Returns whether more can come."""
        with self._reading:
            try:
                if not (data := syscalls.receive(self._socket, self._received)):
                    raise ConnectionError
                unread = self._unread
                unread += data
                while len(unread) >= (end := LENGTH_BYTES + int.from_bytes(unread[:LENGTH_BYTES], "little")):
                    self._dispatch(engine_pb2.SessionResponse.FromString(bytes(unread[LENGTH_BYTES:end])))
                    del unread[:end]
            except BlockingIOError:
                pass
            except (OSError, DecodeError):
                self.interrupt()
                return False
        return True
