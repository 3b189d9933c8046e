"""A client's stream and signal line: reads its commands, and writes what becomes of them."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from kvrouterd.node import streaming
from kvrouterd.node.operations import Operations
from kvrouterd.node.services import Services
from kvrouterd.node.signals import SignalLine, SignalServer
from kvrouterd.serving.servers import serve_stream
from kvrouterd.serving.streams import Outbox, check_version, messages, paced, until_first_ends
from kvrouterd_client._pool import MAX_SESSIONS
from kvrouterd_client._proto import common_pb2, engine_pb2

_MAX_QUEUED_EVENTS = 1024
# More signals than this at once wait their turn, as commands on the stream do.
_PROMPT_SIGNALS = 4


@dataclass(frozen=True)
class EngineService:
    services: Services
    signals: SignalServer
    verify_checksums: bool
    # For a listener whose clients must never be trusted with the pools.
    streams_only: bool = False
    free_generations: list[int] = field(default_factory=lambda: list(range(MAX_SESSIONS)))

    async def Session(self, _: Any, context: Any) -> None:
        if not self.free_generations:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the node has {MAX_SESSIONS} clients")
        session = _Session(self, self.free_generations.pop())
        try:
            with self.services.node.metrics.clients.track_inprogress():
                await serve_stream(context, session.serve(context))
        finally:
            session.close()
            self.free_generations.append(session.generation_index)


class _Session:
    def __init__(self, service: EngineService, generation_index: int) -> None:
        self.generation_index = generation_index
        self._service, self._node = service, service.services.node
        self._greeted = self._closed = False
        self._outbox: Outbox[engine_pb2.Event] = Outbox(_MAX_QUEUED_EVENTS)
        self._written, self._ended, self._signalled = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._line = SignalLine(self._on_signals, self.close)
        self._operations = Operations(service.services, generation_index, self._send, self.close)
        self._operations.is_streamed = service.streams_only

    async def serve(self, context: Any) -> None:
        await until_first_ends(
            self._read_commands(context),
            self._read_signals(),
            self._outbox.pump(partial(self._write, context)),
            self._ended.wait(),
        )

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._ended.set()
            self._line.close()
            self._service.signals.lines.pop(self._line.key, None)
            self._operations.close()

    async def _read_commands(self, context: Any) -> None:
        async for request in messages(context):
            while self._line.receive():
                await self._catch_up()
            await self._catch_up()
            async for command in paced(request.commands):
                await self._outbox.room()
                if self._closed:
                    return
                if self._greeted:
                    self._operations.handle(command)
                else:
                    self._greet(command)
        # A tool such as grpcurl says all that it has to say, and then listens.
        while self._operations.is_streamed and (self._operations.owes_answers or not self._outbox.is_drained):
            self._written.clear()
            await self._written.wait()

    def _on_signals(self) -> None:
        if len(backlog := self._line.backlog) <= _PROMPT_SIGNALS and self._outbox.is_drained:
            while backlog:
                self._operations.handle(backlog.popleft())
        else:
            self._line.pause()
            self._signalled.set()

    async def _read_signals(self) -> None:
        while await self._signalled.wait():
            self._signalled.clear()
            await self._catch_up()
            self._line.resume()

    async def _catch_up(self) -> None:
        """Handles the signals that have been received. Others may be at it too."""
        async for _ in paced(range(len(backlog := self._line.backlog))):
            await self._outbox.room()
            if backlog:
                self._operations.handle(backlog.popleft())

    def _send(self, events: list[engine_pb2.Event]) -> None:
        if not events:
            self._written.set()
        elif self._operations.is_streamed or not (self._outbox.is_drained and self._line.try_write(events)):
            for event in events:
                self._outbox.put(event)

    async def _write(self, context: Any, events: list[engine_pb2.Event]) -> None:
        operations = self._operations
        if not operations.is_streamed:
            await (self._line if self._line.is_open else context).write(
                engine_pb2.SessionResponse(events=events)
            )
            return
        for event in events:
            if event.HasField("chunk"):
                await self._stream_chunk(context, event)
                continue
            await context.write(engine_pb2.SessionResponse(events=[event]))
            if (load := operations.loads.get(event.id)) and not load.is_claim:
                operations.close_load(event.id, event.end.status)
        self._written.set()

    async def _stream_chunk(self, context: Any, event: engine_pb2.Event) -> None:
        """The bytes are read as late as this, so that a slow client costs no memory."""
        if not (load := self._operations.loads.get(event.id)):
            return
        events, page = [event], streaming.fill(self._node, load, event.chunk, self._service.verify_checksums)
        if page is not None:
            load.report_corrupt(page)
            self._operations.close_load(event.id, common_pb2.STATUS_CORRUPT)
            detail = f"page {page} did not match its checksum"
            end = engine_pb2.End(status=common_pb2.STATUS_CORRUPT, pages=page, detail=detail)
            events.append(engine_pb2.Event(id=event.id, end=end))
        elif not load.is_claim:
            load.release_oldest()
        await context.write(engine_pb2.SessionResponse(events=events))

    def _greet(self, command: engine_pb2.Command) -> None:
        if not command.HasField("hello"):
            raise ValueError("a session must start with Hello")
        check_version(command.hello.protocol_version)
        self._greeted = True
        welcome = engine_pb2.Welcome(
            incarnation=self._node.incarnation, verify_checksums=self._service.verify_checksums
        )
        if not self._operations.is_streamed:
            welcome.pool_path, welcome.generation_index = (
                str(self._node.pools.host.path),
                self.generation_index,
            )
            welcome.signal_path, welcome.signal_key = str(self._service.signals.path), self._line.key
            welcome.takes_store_signals = True
            self._service.signals.lines[self._line.key] = self._line
            welcome.device_pools.extend(device.export for device in self._node.pools.devices)
        self._outbox.put(engine_pb2.Event(id=command.id, welcome=welcome))
