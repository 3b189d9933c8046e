"""The client's end of the socket beside the pool. `Welcome.signal_path` in engine.proto describes it."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvrouterd_client._pool import close_in_forks
from kvrouterd_client._proto import engine_pb2

KEY_BYTES, LENGTH_BYTES = 16, 4


def frame(message: engine_pb2.SessionRequest | engine_pb2.SessionResponse) -> bytes:
    body = message.SerializeToString()
    return len(body).to_bytes(LENGTH_BYTES, "little") + body


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A name that fits a socket address, however deep the folder is."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Signals:
    """The session's thread connects, reads and closes. Any thread may send or interrupt."""

    def __init__(self) -> None:
        self.is_open = False
        self._socket = socket.socket(socket.AF_UNIX)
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

    def send(self, command: engine_pb2.Command) -> bool:
        """Never blocks. A message this small goes whole or not at all."""
        data = frame(engine_pb2.SessionRequest(commands=[command]))
        with self._closing:
            try:
                return self.is_open and self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) > 0
            except OSError:
                return False

    def responses(self) -> Iterator[engine_pb2.SessionResponse]:
        unread = bytearray()
        with contextlib.suppress(ConnectionError):
            while data := self._socket.recv(1 << 16):
                unread += data
                while len(unread) >= (end := LENGTH_BYTES + int.from_bytes(unread[:LENGTH_BYTES], "little")):
                    yield engine_pb2.SessionResponse.FromString(bytes(unread[LENGTH_BYTES:end]))
                    del unread[:end]

    def interrupt(self) -> None:
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self.is_open = False
            self._socket.close()
