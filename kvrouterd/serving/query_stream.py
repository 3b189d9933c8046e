"""A stream of questions about who holds pages, to a router or to one node."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Any

import grpc

from kvrouterd.serving import security
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.direct_queries import DirectQueries
from kvrouterd.serving.streams import (
    STREAM_ERRORS,
    Outbox,
    StreamError,
    describe,
    open_channel,
    read,
    until_first_ends,
)
from kvrouterd.transport.interface import TransportError
from kvrouterd.transport.tcp.connections import dial
from kvrouterd.transport.tcp.endpoint import TcpEndpoint
from kvrouterd_client._protocol.generated import router_pb2

log = logging.getLogger(__name__)

_MAX_QUERIES = 4096
_DIAL_S = 5.0
_DIRECT_PATIENCE_S = 0.05
_RENEWAL_S = 120.0


class QueryStream:
    """One stream, whose answers come in the order of its questions. A router adds a TCP connection to it."""

    def __init__(
        self,
        address: Address,
        start: Callable[[grpc.aio.Channel], Any],
        request_type: Any,
        configured: bool = False,
    ) -> None:
        self.failure: str | None = None
        self.warming_up = False
        self._outbox: Outbox[Any] = Outbox(_MAX_QUERIES)
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._direct: DirectQueries | None = None
        # The query that is on that connection, if any.
        self._direct_query: tuple[Any, asyncio.Future[Any]] | None = None
        self._late_timer: asyncio.TimerHandle | None = None
        self._direct_ended = asyncio.Event()
        self._offer: asyncio.Future[router_pb2.LocateResponse] = asyncio.get_running_loop().create_future()
        self._task = spawn(self._run(address, start, request_type, configured))

    async def ask(self, query: Any, timeout_s: float) -> Any:
        """Raises TimeoutError or StreamError."""
        if len(self._waiting) >= _MAX_QUERIES:
            self.fail(f"{_MAX_QUERIES} queries are unanswered")
        if self.failure:
            raise StreamError(self.failure)
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Any] = loop.create_future()
        if self._direct and self._direct.try_ask(query):
            self._direct_query = query, answer
            self._late_timer = loop.call_later(_DIRECT_PATIENCE_S, self._pass_to_stream)
        else:
            self._ask_on_stream(query, answer)
        timer = loop.call_later(timeout_s, _settle_with, answer, TimeoutError)
        try:
            return await answer
        finally:
            timer.cancel()

    def fail(self, cause: str) -> None:
        self.failure = cause = self.failure or cause
        self._task.cancel()
        if self._direct_query:
            _settle_with(self._direct_query[1], StreamError(cause))
        while self._waiting:
            _settle_with(self._waiting.popleft(), StreamError(cause))

    def _ask_on_stream(self, query: Any, answer: asyncio.Future[Any]) -> None:
        self._waiting.append(answer)
        self._outbox.put(query)

    def _on_direct_response(self, response: router_pb2.LocateResponse | None) -> None:
        if response is None:
            self._direct = None
            self._direct_ended.set()
        else:
            self.warming_up = response.warming_up
            if self._direct_query and response.answers and not self._direct_query[1].done():
                self._direct_query[1].set_result(response.answers[0])
        self._pass_to_stream()

    def _pass_to_stream(self) -> None:
        """The stream takes over a query whose answer is too long or late, or whose connection has ended."""
        if self._late_timer:
            self._late_timer.cancel()
        if self._direct_query and not self._direct_query[1].done():
            self._ask_on_stream(*self._direct_query)
        self._direct_query = None

    async def _connect_directly(self, host: str) -> None:
        """Without the connection the stream goes on alone for a while. Its successor gets a new key."""
        offer = await self._offer
        try:
            async with asyncio.timeout(_DIAL_S):
                connection = await dial(host, offer.tcp_port, offer.tcp_key, security.tls_client())
            with closing(TcpEndpoint(connection, None)) as endpoint:
                self._direct = DirectQueries(endpoint, self._on_direct_response)
                await self._direct_ended.wait()
        except (TransportError, TimeoutError) as error:
            log.info(
                "lookups are slower without the --tcp-port of router %s, %d: %s",
                *(host, offer.tcp_port, describe(error)),
            )
        await asyncio.sleep(_RENEWAL_S)
        while self._waiting:
            await asyncio.sleep(_DIRECT_PATIENCE_S)
        self.fail("it is being renewed")

    async def _run(
        self, address: Address, start: Callable[[grpc.aio.Channel], Any], request_type: Any, configured: bool
    ) -> None:
        try:
            async with open_channel(address, configured=configured) as channel:
                call = start(channel)
                await until_first_ends(
                    self._read_answers(call),
                    self._connect_directly(address.host),
                    self._outbox.pump(lambda queries: call.write(request_type(queries=queries))),
                )
        except STREAM_ERRORS as error:
            self.fail(describe(error))

    async def _read_answers(self, call: Any) -> None:
        while True:
            response = await read(call)
            self.warming_up = getattr(response, "warming_up", False)
            if getattr(response, "tcp_port", 0) and not self._offer.done():
                self._offer.set_result(response)
            for answer in response.answers:
                if not self._waiting:
                    raise StreamError("an answer came without a query")
                if not (future := self._waiting.popleft()).done():
                    future.set_result(answer)


def _settle_with(answer: asyncio.Future[Any], error: Exception | type[Exception]) -> None:
    if not answer.done():
        answer.set_exception(error)
