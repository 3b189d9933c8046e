"""The socket beside the pool, on which a client learns of its chunks and gives them back.

A message costs about a tenth of what it does through gRPC, so chunks can be small enough to stay in cache.
"""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError

from kvrouterd.errors import StartupError
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._proto import engine_pb2
from kvrouterd_client._signals import KEY_BYTES, LENGTH_BYTES, frame, short_path

FILE_NAME = "signal.sock"
_KEY_TIMEOUT_S = 5.0
_MAX_REQUEST_BYTES = 1024
_READ_BYTES = 1 << 14


class SignalLine:
    """One session's connection. `on_end` runs if the client closes or misuses it."""

    def __init__(self, on_command: Callable[[engine_pb2.Command], None], on_end: Callable[[], None]) -> None:
        self.key = secrets.token_bytes(KEY_BYTES)
        self._on_command, self._on_end = on_command, on_end
        self._socket: socket.socket | None = None
        self._unread = b""

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def attach(self, connection: socket.socket) -> None:
        connection.send(b"\1")
        self._socket = connection
        asyncio.get_running_loop().add_reader(connection.fileno(), self.read)

    async def write(self, response: engine_pb2.SessionResponse) -> None:
        if self._socket:
            try:
                await asyncio.get_running_loop().sock_sendall(self._socket, frame(response))
            except OSError:
                self._on_end()

    def read(self) -> None:
        """Handles what has arrived."""
        try:
            if self._socket:
                if not (data := self._socket.recv(_READ_BYTES)):
                    raise ConnectionError
                self._handle(self._unread + data)
        except BlockingIOError:
            pass
        except (OSError, ValueError, DecodeError):
            self._on_end()

    def close(self) -> None:
        if connection := self._socket:
            self._socket = None
            asyncio.get_running_loop().remove_reader(connection.fileno())
            connection.close()

    def _handle(self, data: bytes) -> None:
        while len(data) >= LENGTH_BYTES:
            if (end := LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")) > _MAX_REQUEST_BYTES:
                raise ValueError("too long")
            if len(data) < end:
                break
            for command in engine_pb2.SessionRequest.FromString(data[LENGTH_BYTES:end]).commands:
                if command.WhichOneof("kind") not in ("release", "finish"):
                    raise ValueError("not a signal")
                self._on_command(command)
            data = data[end:]
        self._unread = data


class SignalServer:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Of the sessions that have yet to connect.
        self.lines: dict[bytes, SignalLine] = {}

    async def accept(self, listener: socket.socket) -> None:
        while True:
            try:
                spawn(self._admit((await asyncio.get_running_loop().sock_accept(listener))[0]))
            except OSError:  # Out of descriptors.
                await asyncio.sleep(0.1)

    async def _admit(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as refusal, contextlib.suppress(OSError, KeyError):
            refusal.enter_context(connection)
            async with asyncio.timeout(_KEY_TIMEOUT_S):
                key = await asyncio.get_running_loop().sock_recv(connection, KEY_BYTES)
            self.lines.pop(key).attach(connection)
            refusal.pop_all()


@contextmanager
def signal_server(state_dir: Path) -> Iterator[SignalServer]:
    """The caller must have locked the folder."""
    server = SignalServer(state_dir.absolute() / FILE_NAME)
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            server.path.unlink(missing_ok=True)
            with short_path(server.path) as address:
                listener.bind(address)
        except OSError as error:
            raise StartupError(f"cannot listen on {server.path}: {error.strerror}") from None
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        accepting = spawn(server.accept(listener))
        try:
            yield server
        finally:
            accepting.cancel()
            server.path.unlink(missing_ok=True)
