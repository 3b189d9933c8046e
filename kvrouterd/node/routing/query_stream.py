"""A stream of questions about who holds pages, to a router or to one node."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc

from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.streams import (
    STREAM_ERRORS,
    Outbox,
    StreamError,
    describe,
    open_channel,
    read,
    until_first_ends,
)
from kvrouterd_client._protocol.generated import router_pb2

_MAX_QUERIES = 4096


class QueryStream:
    """One stream, whose answers come in the order of its questions."""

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
        self._waiting: deque[asyncio.Future[router_pb2.Holdings]] = deque()
        self._task = spawn(self._run(address, start, request_type, configured))

    async def ask(self, query: Any, timeout_s: float) -> router_pb2.Holdings:
        """Raises TimeoutError or StreamError."""
        if len(self._waiting) >= _MAX_QUERIES:
            self.fail(f"{_MAX_QUERIES} queries are unanswered")
        if self.failure:
            raise StreamError(self.failure)
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[router_pb2.Holdings] = loop.create_future()
        self._waiting.append(answer)
        self._outbox.put(query)
        timer = loop.call_later(timeout_s, _settle_with, answer, TimeoutError)
        try:
            return await answer
        finally:
            timer.cancel()

    def fail(self, cause: str) -> None:
        self.failure = cause
        self._task.cancel()
        while self._waiting:
            _settle_with(self._waiting.popleft(), StreamError(cause))

    async def _run(
        self, address: Address, start: Callable[[grpc.aio.Channel], Any], request_type: Any, configured: bool
    ) -> None:
        try:
            async with open_channel(address, configured=configured) as channel:
                call = start(channel)
                await until_first_ends(
                    self._read_answers(call),
                    self._outbox.pump(lambda queries: call.write(request_type(queries=queries))),
                )
        except STREAM_ERRORS as error:
            self.fail(describe(error))

    async def _read_answers(self, call: Any) -> None:
        while True:
            response = await read(call)
            self.warming_up = getattr(response, "warming_up", False)
            for answer in response.answers:
                if not self._waiting:
                    raise StreamError("an answer came without a query")
                if not (future := self._waiting.popleft()).done():
                    future.set_result(answer)


def _settle_with(answer: asyncio.Future[Any], error: Exception | type[Exception]) -> None:
    if not answer.done():
        answer.set_exception(error)
