"""Long-lived gRPC streams: a message costs about half of a unary call, and a batch costs little more."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import grpc

from kvrouterd.serving import security
from kvrouterd.serving.address import Address
from kvrouterd_client._protocol.credentials import call_metadata, new_channel
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, KEEPALIVE_OPTIONS, PROTOCOL_VERSION

Item = TypeVar("Item")

# The longest that a node waits before it tries a router again. A new router waits longer to be ready.
ROUTER_RETRY_S = 0.5
_TURN_S, _MAX_REST_S = 0.01, 0.25
_COLLECTION_DELAY_S = 2.0
_collection_due_s: WeakKeyDictionary[asyncio.AbstractEventLoop, float] = WeakKeyDictionary()


class StreamError(Exception):
    """A stream cannot go on. The message names the cause."""


# Everything that the other end, or the network, can make a stream raise.
STREAM_ERRORS = (StreamError, grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, ValueError)


class Outbox(Generic[Item]):
    """Lets any callback send. Whatever piles up during one write goes out in the next."""

    def __init__(self, max_items: int) -> None:
        self._max_items = max_items
        self._items: list[Item] = []
        self._filled = asyncio.Event()
        self._has_room = asyncio.Event()
        self._writing = False

    @property
    def is_drained(self) -> bool:
        return not (self._items or self._writing)

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._filled.set()

    async def room(self) -> None:
        """Whoever reads requests waits here, so that a peer which reads no answers gets no more."""
        while len(self._items) >= self._max_items:
            self._has_room.clear()
            await self._has_room.wait()

    async def pump(self, write: Callable[[list[Item]], Awaitable[None]], batch_items: int = 32) -> None:
        while True:
            await self._filled.wait()
            items, self._items = self._items[:batch_items], self._items[batch_items:]
            if not self._items:
                self._filled.clear()
            self._has_room.set()
            self._writing = True
            await write(items)
            self._writing = False


async def until_first_ends(*jobs: Awaitable[object]) -> None:
    """Runs the parts of one stream. When one returns or raises, the others are cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    for task in tasks:
        if task in done:
            # gRPC reports a call that ended as a cancellation, which must not pass for the caller's own.
            if task.cancelled():
                raise StreamError("the stream was closed")
            task.result()


async def read(stream: Any) -> Any:
    if (message := await stream.read()) is grpc.aio.EOF:
        raise StreamError("the other end closed the stream")
    return message


async def messages(stream: Any) -> AsyncIterator[Any]:
    while (message := await stream.read()) is not grpc.aio.EOF:
        yield message


async def paced(items: Iterable[Item]) -> AsyncIterator[Item]:
    """For the work in one message. After a long turn, other streams get the event loop for as long."""
    began_s = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - began_s > _TURN_S:
            await asyncio.sleep(0)  # The tasks that it started are part of its turn.
            await asyncio.sleep(min(time.monotonic() - began_s, _MAX_REST_S))
            began_s = time.monotonic()


@asynccontextmanager
async def open_channel(
    address: Address, *, configured: bool = False, keepalive: bool = False
) -> AsyncIterator[Any]:
    """A channel whose calls carry this process's credentials and protocol version.

    `configured` is for an address that the operator gave, as a router's always is. Any other may come from
    a hint, and is told nothing until it has proved that it is a node of this fleet.
    `keepalive` is for a stream that only writes, and would not notice a frozen or cut-off reader.
    """
    options = [*GRPC_OPTIONS, *(KEEPALIVE_OPTIONS if keepalive else ())]
    async with new_channel(grpc.aio, str(address), security.policy.credentials, options) as channel:
        try:
            if not configured:
                await security.demand_proof(channel, address)
            yield _Signing(channel)
        finally:
            if channel.get_state() is grpc.ChannelConnectivity.READY:
                _collect_garbage_soon()


def _collect_garbage_soon() -> None:
    """A closed channel keeps its socket while any of its calls exists, and tracebacks keep those."""
    loop = asyncio.get_running_loop()
    if loop.time() > _collection_due_s.get(loop, 0):
        _collection_due_s[loop] = loop.time() + _COLLECTION_DELAY_S
        loop.call_later(_COLLECTION_DELAY_S, gc.collect)


class _Signing:
    """Takes a channel's place in a stub. An interceptor would cost each message a turn of the event loop."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel

    def __getattr__(self, arity: str) -> Callable[..., Any]:
        def method(*arguments: Any, **options: Any) -> Callable[..., Any]:
            call = getattr(self._channel, arity)(*arguments, **options)
            return partial(call, metadata=call_metadata(security.policy.credentials))

        return method


def describe(error: BaseException) -> str:
    # That is all that gRPC says of a write to a stream that has already ended.
    if "Internal error from Core" in str(error):
        return "the stream had been closed, as happens after either end was frozen, cut off or restarted"
    if isinstance(error, grpc.aio.AioRpcError):
        cause = error.details() or error.code().name
        # That is all that gRPC shows of a certificate that the other end refused.
        is_hang_up = "Socket closed" in cause or "reset by peer" in cause
        return (
            f"{cause} (if it is running, check --tls-* at both ends)"
            if is_hang_up and security.uses_tls()
            else cause
        )
    return str(error) or type(error).__name__


def check_version(theirs: int) -> None:
    if theirs != PROTOCOL_VERSION:
        raise ValueError(security.version_refusal(theirs))
