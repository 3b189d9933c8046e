"""One HTTP exchange as Envoy's external processing stream shows it, in FULL_DUPLEX_STREAMED mode."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from kvrouterd.gateway.request import RefusalError
from kvrouterd_client._protocol.generated.picker_pb2 import PickerAnswer, PickerChunk, PickerEvent

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
_DESTINATION = "x-gateway-destination-endpoint"
_FULL_DUPLEX_STREAMED = 4
_OVERWRITE_IF_EXISTS_OR_ADD = 2
# Some proxies take no message over 64 KiB.
_CHUNK_BYTES = 62_000


class ExchangeEndedError(Exception):
    """Envoy closed the stream, as it does when the caller or the engine has gone."""


class Exchange:
    """Reads each part in its turn. A part out of turn raises RefusalError."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._metadata: dict[str, dict[str, Any]] = {}
        # By direction: whether its body has ended, and whether trailers ended it.
        self.has_ended = {"request": False, "response": False}
        self._has_trailers = {"request": False, "response": False}

    @property
    def subset(self) -> list[str] | None:
        """The only endpoints that may be chosen, if the proxy says."""
        subset = self._metadata.get("envoy.lb.subset_hint", {}).get(f"{_DESTINATION}-subset")
        if subset is None:
            return None
        return [
            str(each).strip() for each in (subset if isinstance(subset, list) else str(subset).split(","))
        ]

    @property
    def served_by(self) -> str:
        """The endpoint that the response is from, if the proxy says."""
        return str(self._metadata.get("envoy.lb", {}).get(f"{_DESTINATION}-served", ""))

    async def read_headers(self, direction: str) -> dict[str, str]:
        """`direction` is "request" or "response"."""
        headers = getattr(await self._read(f"{direction}_headers"), f"{direction}_headers")
        self.has_ended[direction] = headers.end_of_stream
        return {
            each.key.lower(): each.value or each.raw_value.decode(errors="replace")
            for each in headers.list.headers
        }

    async def read_chunk(self, direction: str) -> bytes:
        event = await self._read(f"{direction}_body", f"{direction}_trailers")
        chunk: PickerChunk = getattr(event, f"{direction}_body")
        self._has_trailers[direction] = event.WhichOneof("part") == f"{direction}_trailers"
        self.has_ended[direction] = chunk.end_of_stream or self._has_trailers[direction]
        return chunk.body

    async def write_headers(
        self,
        direction: str,
        changed: Mapping[str, str],
        removed: Iterable[str] = (),
        endpoints: Iterable[str] = (),
    ) -> None:
        answer = PickerAnswer()
        if destination := ",".join(endpoints):
            changed = {**changed, _DESTINATION: destination}
            answer.dynamic_metadata.update({"envoy.lb": {_DESTINATION: destination}})
        changes = getattr(answer, f"{direction}_headers").response.header_mutation
        _set_headers(changes, changed)
        changes.remove_headers.extend(name for name in removed if name not in changed)
        await self._write(answer)

    async def write_body(self, direction: str, body: bytes) -> None:
        """It is the body's last piece if the last has been read."""
        has_trailers = self._has_trailers[direction]
        for start in range(0, len(body) or not has_trailers, _CHUNK_BYTES):
            answer = PickerAnswer()
            chunk = getattr(answer, f"{direction}_body").response.body_mutation.streamed_response
            chunk.body = body[start : start + _CHUNK_BYTES]
            is_last = self.has_ended[direction] and start + _CHUNK_BYTES >= len(body)
            chunk.end_of_stream = is_last and not has_trailers
            await self._write(answer)
        if has_trailers:
            answer = PickerAnswer()
            getattr(answer, f"{direction}_trailers").SetInParent()
            await self._write(answer)

    async def refuse(self, refusal: RefusalError) -> None:
        answer = PickerAnswer()
        answer.immediate_response.status.code = refusal.status
        answer.immediate_response.body = refusal.to_json()
        _set_headers(answer.immediate_response.headers, refusal.headers)
        await self._write(answer)

    async def _read(self, *parts: str) -> PickerEvent:
        event = await self._context.read()
        if not isinstance(event, PickerEvent):
            raise ExchangeEndedError
        modes = {event.protocol_config.request_body_mode, event.protocol_config.response_body_mode}
        if event.WhichOneof("part") not in parts or (
            event.HasField("protocol_config") and modes != {_FULL_DUPLEX_STREAMED}
        ):
            raise RefusalError(
                500,
                "wrong_processing_mode",
                "the proxy must send all headers and trailers, and both bodies as FULL_DUPLEX_STREAMED",
            )
        for namespace, values in event.metadata_context.filter_metadata.items():
            self._metadata.setdefault(namespace, {}).update(MessageToDict(values))
        return event

    async def _write(self, answer: PickerAnswer) -> None:
        try:
            await self._context.write(answer)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise ExchangeEndedError from None


def add_processor(processor: Any, server: grpc.aio.Server) -> None:
    """In place of a generated `add_..._to_server`."""
    method = grpc.stream_stream_rpc_method_handler(
        processor.process, PickerEvent.FromString, PickerAnswer.SerializeToString
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"Process": method})])


def _set_headers(changes: PickerAnswer.HeaderChanges, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        setting = changes.set_headers.add(append_action=_OVERWRITE_IF_EXISTS_OR_ADD)
        setting.header.key = name
        setting.header.raw_value = value.encode()
