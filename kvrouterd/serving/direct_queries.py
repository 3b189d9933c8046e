"""A TCP connection beside a node's Locate stream, for one query at a time.

A round trip on it costs a third of gRPC's. Queries that find it busy go on the stream, which batches them.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

from google.protobuf.message import DecodeError

from kvrouterd.serving.streams import StreamError
from kvrouterd.transport.interface import Endpoint, frame, unframe
from kvrouterd_client._protocol.generated import router_pb2

_MAX_MESSAGE_BYTES = 64 << 10
_NO_TAG = 0


class DirectQueries:
    """The node's end. `on_response` gets None when the connection has ended."""

    def __init__(
        self, endpoint: Endpoint, on_response: Callable[[router_pb2.LocateResponse | None], None]
    ) -> None:
        self._endpoint = endpoint
        self._on_response = on_response
        self._buffer = memoryview(bytearray(_MAX_MESSAGE_BYTES))
        self._is_busy = False
        endpoint.receive([self._buffer], _NO_TAG, self._on_received)

    def try_ask(self, query: router_pb2.Query) -> bool:
        """Returns whether it took the query. The response has no answer if that was too long."""
        if (
            self._is_busy
            or len(framed := frame(router_pb2.LocateRequest(queries=[query]))) > _MAX_MESSAGE_BYTES
        ):
            return False
        self._is_busy = True
        # A failure ends the receive too.
        self._endpoint.send([framed], _NO_TAG, lambda _: None)
        return True

    def _on_received(self, error: str | None) -> None:
        response = None
        if self._is_busy and not error:
            with suppress(DecodeError):
                response = router_pb2.LocateResponse.FromString(unframe(self._buffer))
        self._is_busy = False
        if response is None:
            self._endpoint.close()
        else:
            self._endpoint.receive([self._buffer], _NO_TAG, self._on_received)
        self._on_response(response)


async def answer_directly(endpoint: Endpoint, respond: Callable[[Any], Awaitable[Any]]) -> None:
    """The router's end. It returns when the connection ends."""
    loop = asyncio.get_running_loop()
    buffer = memoryview(bytearray(_MAX_MESSAGE_BYTES))

    async def finish(post: Callable[..., None], message: memoryview) -> None:
        done: asyncio.Future[str | None] = loop.create_future()
        post([message], _NO_TAG, lambda error: None if done.cancelled() else done.set_result(error))
        if error := await done:
            raise StreamError(error)

    with closing(endpoint), suppress(StreamError):
        while True:
            await finish(endpoint.receive, buffer)
            response = await respond(router_pb2.LocateRequest.FromString(unframe(buffer)))
            if len(framed := frame(response)) > _MAX_MESSAGE_BYTES:
                framed = frame(router_pb2.LocateResponse(warming_up=response.warming_up))
            await finish(endpoint.send, framed)
