"""The socket beside the pool, which carries a mapped client's commands and events.

A message costs about a tenth of what it does through gRPC, and wakes no other thread.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError

from kvrouterd.errors import StartupError
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.signals import KEY_BYTES, LENGTH_BYTES, MAX_SIGNAL_BYTES, frame, short_path

log = logging.getLogger(__name__)

FILE_NAME = "signal.sock"
_KEY_TIMEOUT_S = 5.0
# Shared, since only the event loop reads.
_received = memoryview(bytearray(1 << 18))


class SignalLine:
    """One session's connection. `on_signals` runs when `backlog` has grown, and `on_end` if it breaks."""

    def __init__(self, on_signals: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.key = secrets.token_bytes(KEY_BYTES)
        self.backlog: deque[engine_pb2.Command] = deque()
        self._on_signals = on_signals
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._socket: socket.socket | None = None
        self._unread = b""
        # The rest of a message that the socket took only part of.
        self._finishing: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def attach(self, connection: socket.socket) -> None:
        connection.send(b"\1")
        self._socket = connection
        self.resume()

    def pause(self) -> None:
        if self._socket:
            self._loop.remove_reader(self._socket.fileno())

    def resume(self) -> None:
        if self._socket:
            self._loop.add_reader(self._socket.fileno(), self._on_readable)

    def try_write(self, events: list[engine_pb2.Event]) -> bool:
        """Returns whether it took them. No `write` may be under way."""
        if not self._socket or self._finishing:
            return False
        data = frame(engine_pb2.SessionResponse(events=events))
        try:
            if (sent_bytes := self._socket.send(data)) < len(data):
                self._finishing = spawn(self._write(data[sent_bytes:]))
        except OSError:
            return False
        return True

    async def write(self, response: engine_pb2.SessionResponse) -> None:
        if self._finishing:
            await self._finishing
        await self._write(frame(response))

    def receive(self) -> bool:
        """Adds what has arrived to `backlog`, up to a limit. Returns whether more may be waiting."""
        try:
            if self._socket:
                if not (size_bytes := self._socket.recv_into(_received)):
                    raise ConnectionError
                self._parse(self._unread + _received[:size_bytes])
                return size_bytes == len(_received)
        except BlockingIOError:
            pass
        except OSError:
            self._on_end()
        except (ValueError, DecodeError) as error:
            log.warning("ended a session for a bad signal: %s", error)
            self._on_end()
        return False

    def close(self) -> None:
        self.pause()
        self.backlog.clear()
        if self._finishing:
            self._finishing.cancel()
        if connection := self._socket:
            self._socket = None
            connection.close()

    def _on_readable(self) -> None:
        self.receive()
        self._on_signals()

    async def _write(self, data: bytes) -> None:
        try:
            if self._socket:
                await self._loop.sock_sendall(self._socket, data)
        except OSError:
            self._on_end()
        self._finishing = None

    def _parse(self, data: bytes) -> None:
        start = 0
        while len(data) >= (body := start + LENGTH_BYTES):
            if (end := body + int.from_bytes(data[start:body], "little")) - start > MAX_SIGNAL_BYTES:
                raise ValueError(f"it exceeds the limit of {MAX_SIGNAL_BYTES} bytes")
            if len(data) < end:
                break
            self.backlog.extend(engine_pb2.SessionRequest.FromString(data[body:end]).commands)
            start = end
        self._unread = data[start:]


class SignalServer:
    """Accepts connections, and gives each to the session whose key it sends."""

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
