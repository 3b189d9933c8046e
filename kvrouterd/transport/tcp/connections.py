"""Opens TCP connections that a gRPC call has authorized, by a key that it handed out for one use."""

import asyncio
import contextlib
import logging
import secrets
import socket
import ssl
import struct
from collections.abc import Callable, Iterator
from typing import TypeVar

from kvrouterd.transport.interface import TransportError
from kvrouterd.transport.tcp.endpoint import describe

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_KEY_BYTES = 32
_ADMITTED = b"\1"
_ADMISSION_S = 5.0
_KEEPALIVE_S = 30
# Connections that have yet to show a key. The oldest makes way, so strangers cannot keep a peer out.
_MAX_UNADMITTED = 256
_DISCARD_UNSENT = struct.pack("ii", 1, 0)


class NotAdmittedError(TransportError):
    """The port can be reached, but the handshake failed."""


class Listener:
    """Accepts connections, and gives each to whoever expects the key that it sends."""

    def __init__(self, host: str, port: int, tls_context: Callable[[], ssl.SSLContext] | None) -> None:
        """Raises OSError if it cannot listen."""
        # As with gRPC, either wildcard takes both kinds of address.
        takes_both = host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6()
        host = "::" if takes_both else host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server(
            (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=takes_both
        )
        _prepare(self._socket)
        self.port: int = self._socket.getsockname()[1]
        self._tls_context = tls_context
        self._expected: dict[bytes, asyncio.Future[socket.socket]] = {}
        self._admitting: dict[asyncio.Task[None], None] = {}
        self._accepting = asyncio.create_task(self._accept())

    @contextlib.contextmanager
    def expecting(self) -> Iterator[tuple[bytes, asyncio.Future[socket.socket]]]:
        """A new key, and the connection that will show it. That is closed at the exit."""
        key = secrets.token_bytes(_KEY_BYTES)
        arrival = self._expected[key] = asyncio.get_running_loop().create_future()
        try:
            yield key, arrival
        finally:
            self._expected.pop(key, None)
            if arrival.done() and not arrival.cancelled():
                arrival.result().close()

    def close(self) -> None:
        for task in (self._accepting, *self._admitting):
            task.cancel()
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await _retry(self._socket, self._socket.accept)
            except OSError:  # Out of descriptors.
                await asyncio.sleep(0.1)
                continue
            if len(self._admitting) >= _MAX_UNADMITTED:
                oldest = next(iter(self._admitting))
                del self._admitting[oldest]
                oldest.cancel()
            task = asyncio.create_task(self._admit(connection))
            self._admitting[task] = None
            task.add_done_callback(lambda ended: self._admitting.pop(ended, None))
            await asyncio.sleep(0)

    async def _admit(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as refusal:
            refusal.enter_context(connection)
            try:
                async with asyncio.timeout(_ADMISSION_S):
                    _prepare(connection)
                    if self._tls_context:
                        connection = self._tls_context().wrap_socket(
                            connection, server_side=True, do_handshake_on_connect=False
                        )
                        refusal.enter_context(connection)
                        await _retry(connection, connection.do_handshake)
                    arrival = self._expected.pop(await _read(connection, _KEY_BYTES), None)
                if arrival and not arrival.done():
                    connection.send(_ADMITTED)
                    arrival.set_result(connection)
                    refusal.pop_all()
            except OSError as error:
                log.debug("refused a connection to port %d: %s", self.port, error)


async def dial(host: str, port: int, key: bytes, tls: tuple[ssl.SSLContext, str] | None) -> socket.socket:
    """`tls` has the name that the listener's certificate must have. Raises TransportError."""
    try:
        connection = await _connect(host, port)
    except OSError as error:
        raise TransportError(f"cannot connect to its port {port}: {describe(error)}") from None
    try:
        with contextlib.ExitStack() as failure:
            failure.enter_context(connection)
            if tls:
                connection = tls[0].wrap_socket(
                    connection, server_hostname=tls[1], do_handshake_on_connect=False
                )
                failure.enter_context(connection)
                await _retry(connection, connection.do_handshake)
            connection.send(key)
            await _read(connection, len(_ADMITTED))
            failure.pop_all()
            return connection
    except OSError as error:
        advice = "check --tls-* at both ends" if tls else "is that port another program's?"
        raise NotAdmittedError(
            f"its port {port} did not admit this end: {describe(error)} ({advice})"
        ) from None


async def _connect(host: str, port: int) -> socket.socket:
    loop = asyncio.get_running_loop()
    refusal = OSError(f"{host} has no address")
    for family, _, _, _, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as failure:
            connection = failure.enter_context(socket.socket(family))
            _prepare(connection)
            try:
                await loop.sock_connect(connection, address[:2])
            except OSError as error:
                refusal = error
                continue
            failure.pop_all()
            return connection
    raise refusal


def _prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # So that a firewall does not forget an idle connection.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_S)
    # BBR paces with a timer, and stalls now and then to probe. Bursts within a cluster lose a fifth to that.
    if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        with contextlib.suppress(OSError):  # The system does not allow it.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
    # Otherwise the kernel would go on sending the pool's pages after their node has let go of them, or died.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_UNSENT)


async def _read(connection: socket.socket, size_bytes: int) -> bytes:
    data = b""
    while missing_bytes := size_bytes - len(data):
        if not (more := await _retry(connection, lambda: connection.recv(missing_bytes))):
            raise ConnectionError("the other end hung up")
        data += more
    return data


async def _retry(connection: socket.socket, call: Callable[[], Value]) -> Value:
    """Repeats a call until it does not block. The event loop's own socket calls take no TLS socket."""
    loop = asyncio.get_running_loop()
    descriptor = connection.fileno()
    while True:
        try:
            return call()
        except (BlockingIOError, ssl.SSLWantReadError):
            watch, unwatch = loop.add_reader, loop.remove_reader
        except ssl.SSLWantWriteError:
            watch, unwatch = loop.add_writer, loop.remove_writer
        is_ready = asyncio.Event()
        watch(descriptor, is_ready.set)
        try:
            await is_ready.wait()
        finally:
            if connection.fileno() == descriptor:
                unwatch(descriptor)
