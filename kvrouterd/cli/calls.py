"""One call of a node, at its socket or its address, with failures as the command's errors."""

import asyncio
from typing import Any

import click
import grpc

from kvrouterd.serving.address import Address
from kvrouterd.serving.streams import STREAM_ERRORS, describe, open_channel
from kvrouterd_client._protocol.endpoint import Endpoint
from kvrouterd_client._protocol.generated.control_pb2_grpc import ControlServiceStub
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, unix_target

_ADVICE = {
    grpc.StatusCode.UNAVAILABLE: "\nIs `kvrouterd node` running there?",
    grpc.StatusCode.UNIMPLEMENTED: "\nIs that the address of a router, or a node of an earlier release?",
}


class UnknownCallError(click.ClickException):
    """The other end does not have this call."""


def call_node(node: str, method: str, request: Any, timeout_s: float) -> Any:
    return asyncio.run(ask_service(node, ControlServiceStub, method, request, timeout_s))


async def ask_service(node: str, stub: Any, method: str, request: Any, timeout_s: float) -> Any:
    try:
        path = Endpoint(node, None).socket_path
        opened: Any = (
            grpc.aio.insecure_channel(unix_target(path), options=GRPC_OPTIONS)
            if path
            else open_channel(Address.parse(node), configured=True)
        )
        async with opened as channel:
            return await getattr(stub(channel), method)(request, timeout=timeout_s)
    except STREAM_ERRORS as error:
        code = error.code() if isinstance(error, grpc.aio.AioRpcError) else grpc.StatusCode.UNKNOWN
        kind = UnknownCallError if code is grpc.StatusCode.UNIMPLEMENTED else click.ClickException
        raise kind(f"node {node}: {describe(error)}{_ADVICE.get(code, '')}") from None
