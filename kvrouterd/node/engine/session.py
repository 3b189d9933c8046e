"""A client's stream and signal line: reads its commands, and writes what becomes of them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from kvrouterd.node.engine import streaming
from kvrouterd.node.engine.commands import Commands
from kvrouterd.node.engine.signals import SignalLine, SignalServer
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.pools.pools import Pools
from kvrouterd.serving.servers import serve_stream
from kvrouterd.serving.streams import Outbox, check_version, messages, paced, until_first_ends
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.pool_file import MAX_SESSIONS

_MAX_QUEUED_EVENTS = 1024
# More signals than this at once wait their turn, as commands on the stream do.
_PROMPT_SIGNALS = 4


@dataclass(frozen=True)
class EngineService:
    """The gRPC service for engines."""

    # Given a session's generation index, what sends its events, and what ends it.
    open_commands: Callable[[int, Callable[[list[engine_pb2.Event]], None], Callable[[], None]], Commands]
    incarnation: int
    pools: Pools
    metrics: NodeMetrics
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
            with self.metrics.clients.track_inprogress():
                await serve_stream(context, session.serve(context))
        finally:
            session.close()
            self.free_generations.append(session.generation_index)


class _Session:
    """One client's connection, from its Hello to its end."""

    def __init__(self, service: EngineService, generation_index: int) -> None:
        self.generation_index = generation_index
        self._service = service
        self._greeted = self._closed = False
        self._outbox: Outbox[engine_pb2.Event] = Outbox(_MAX_QUEUED_EVENTS)
        self._written = asyncio.Event()
        self._ended = asyncio.Event()
        self._signalled = asyncio.Event()
        self._line = SignalLine(self._on_signals, self.close)
        self._commands = service.open_commands(generation_index, self._send, self.close)
        self._commands.is_streamed = service.streams_only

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
            self._commands.close()

    async def _read_commands(self, context: Any) -> None:
        async for request in messages(context):
            while self._line.receive():
                await self._catch_up()
            await self._catch_up()
            async for command in paced(request.commands):
                await self._outbox.room()
                if self._closed:
                    return
                self._handle(command)
        # A tool such as grpcurl says all that it has to say, and then listens.
        while self._commands.is_streamed and (self._commands.owes_answers or not self._outbox.is_drained):
            self._written.clear()
            await self._written.wait()

    def _handle(self, command: engine_pb2.Command) -> None:
        """Every command comes here, from the stream and from the socket."""
        if self._greeted:
            self._commands.handle(command)
        else:
            self._greet(command)

    def _on_signals(self) -> None:
        if len(backlog := self._line.backlog) <= _PROMPT_SIGNALS and self._outbox.is_drained:
            while backlog:
                self._handle(backlog.popleft())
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
                self._handle(backlog.popleft())

    def _send(self, events: list[engine_pb2.Event]) -> None:
        if not events:
            self._written.set()
        elif self._commands.is_streamed or not (self._outbox.is_drained and self._line.try_write(events)):
            for event in events:
                self._outbox.put(event)

    async def _write(self, context: Any, events: list[engine_pb2.Event]) -> None:
        commands = self._commands
        if not commands.is_streamed:
            await (self._line if self._line.is_open else context).write(
                engine_pb2.SessionResponse(events=events)
            )
            return
        for event in events:
            if event.HasField("chunk"):
                await self._stream_chunk(context, event)
                continue
            await context.write(engine_pb2.SessionResponse(events=[event]))
            if (load := commands.loads.get(event.id)) and not load.is_claim:
                commands.close_load(event.id, event.end.status)
        self._written.set()

    async def _stream_chunk(self, context: Any, event: engine_pb2.Event) -> None:
        """The bytes are read as late as this, so that a slow client costs no memory."""
        if not (load := self._commands.loads.get(event.id)):
            return
        corrupt_page = streaming.fill(self._service.pools, load, event.chunk, self._service.verify_checksums)
        if corrupt_page is not None:
            load.report_corrupt(corrupt_page)
            self._commands.close_load(event.id, common_pb2.STATUS_CORRUPT)
        else:
            load.sent()
            if not load.is_claim:
                load.release_oldest()
        # The load's End, if that was its last chunk, is queued behind this write.
        await context.write(engine_pb2.SessionResponse(events=[event]))

    def _greet(self, command: engine_pb2.Command) -> None:
        if not command.HasField("hello"):
            raise ValueError("a session must start with Hello")
        check_version(command.hello.protocol_version)
        self._greeted = True
        welcome = engine_pb2.Welcome(
            incarnation=self._service.incarnation, verify_checksums=self._service.verify_checksums
        )
        if not self._commands.is_streamed:
            welcome.pool_path = str(self._service.pools.host.path)
            welcome.generation_index = self.generation_index
            welcome.signal_path = str(self._service.signals.path)
            welcome.signal_key = self._line.key
            welcome.socket_takes_all_commands = True
            self._service.signals.lines[self._line.key] = self._line
            welcome.device_pools.extend(device.export for device in self._service.pools.devices)
        self._outbox.put(engine_pb2.Event(id=command.id, welcome=welcome))
