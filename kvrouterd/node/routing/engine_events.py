"""Reads one ZMQ stream of KV events in order, and asks the engine to replay what it missed."""

import asyncio
import logging
from contextlib import suppress

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.routing.engine_cache import MALFORMED, EngineCache
from kvrouterd.serving.streams import until_first_ends

log = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 64 << 20
_LONGEST_RECONNECT_MS = 1000
_REPLAY_SILENCE_S = 2.0
_LONGEST_REPLAY_S = 30.0
_END_OF_REPLAY = b"\xff" * 8


class EventStream:
    """The events of one engine or data-parallel rank. After a loss that no replay repairs, it starts anew."""

    def __init__(
        self,
        context: zmq.asyncio.Context,
        endpoint: str,
        bind: bool,
        cache: EngineCache,
        metrics: NodeMetrics,
    ) -> None:
        """Raises ZMQError."""
        self._context = context
        self._endpoint = endpoint
        self._bind = bind
        self._cache = cache
        self._metrics = metrics
        self._replay_endpoint = ""
        self._wants_replay = asyncio.Event()
        # Held while batches are applied, so that live ones wait for a replay.
        self._turn = asyncio.Lock()
        self._next_sequence = 0
        # Live batches before this one have come in a replay already.
        self._replayed_until = 0
        self._publishers = 0
        self._departures = 0
        self._is_malformed = False
        self._socket = self._open(zmq.SUB, endpoint)
        self._socket.subscribe(b"")
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        )
        try:
            (self._socket.bind if bind else self._socket.connect)(endpoint)
        except zmq.ZMQError:
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()
            raise

    @property
    def failure(self) -> str:
        if self._publishers > 1:
            return f"several engines publish to {self._endpoint}: give each its own --engine-events"
        if self._publishers:
            return "its latest batch of events was malformed" if self._is_malformed else ""
        if self._bind:
            return f"no engine has connected to {self._endpoint}"
        return f"no engine listens on {self._endpoint}: if it connects there too, add --engine-events-bind"

    def replay_from(self, endpoint: str) -> None:
        if endpoint != self._replay_endpoint:
            self._replay_endpoint = endpoint
            self._wants_replay.set()

    async def run(self) -> None:
        await until_first_ends(self._read_events(), self._watch_engine(), self._read_history())

    async def _watch_engine(self) -> None:
        while True:
            if parse_monitor_message(await self._monitor.recv_multipart())["event"] != zmq.EVENT_DISCONNECTED:
                self._publishers += 1
                self._wants_replay.set()
                continue
            self._publishers = max(0, self._publishers - 1)
            async with self._turn:
                with suppress(zmq.Again):
                    while True:
                        await self._socket.recv_multipart(zmq.NOBLOCK)  # The last words of an engine.
                await asyncio.sleep(0)  # The reader may have been handed one of them already.
                self._start_anew()

    async def _read_history(self) -> None:
        """An engine that was there first has stored pages already."""
        while True:
            await self._wants_replay.wait()
            async with self._turn:
                self._wants_replay.clear()
                if self._publishers:
                    await self._replay(0)

    async def _read_events(self) -> None:
        while True:
            frames = await self._socket.recv_multipart()
            departures = self._departures
            async with self._turn:
                if departures != self._departures:
                    continue
                sequence = int.from_bytes(frames[1], "big") if len(frames) == 3 else self._next_sequence
                if sequence > self._next_sequence:
                    self._metrics.engine_event_errors.inc(self._next_sequence > 0)
                    await self._replay(self._next_sequence)
                if sequence >= self._replayed_until:
                    self._replayed_until = 0
                    self._apply(sequence, frames[2] if len(frames) == 3 else b"")
            await asyncio.sleep(0)  # A ready socket never yields.

    async def _replay(self, first: int) -> None:
        if not (endpoint := self._replay_endpoint):
            return
        try:
            with self._open(zmq.DEALER, endpoint) as socket:
                socket.connect(endpoint)
                async with asyncio.timeout(_LONGEST_REPLAY_S):
                    await socket.send_multipart([b"", first.to_bytes(8, "big")])
                    while True:
                        async with asyncio.timeout(_REPLAY_SILENCE_S):
                            *_, sequence, payload = await socket.recv_multipart()
                        if sequence == _END_OF_REPLAY:
                            return
                        self._apply(int.from_bytes(sequence, "big"), payload)
                        self._replayed_until = self._next_sequence
                        await asyncio.sleep(0)
        except (TimeoutError, ValueError, zmq.ZMQError) as error:
            cause = str(error) or "it does not answer"
            log.warning("the engine does not replay its KV events on %s: %s", endpoint, cause)

    def _apply(self, sequence: int, payload: bytes) -> None:
        if sequence != self._next_sequence:
            # A batch that was lost might have removed anything.
            self._cache.clear()
        self._next_sequence = sequence + 1
        try:
            self._cache.apply(payload)
            self._is_malformed = False
        except MALFORMED as error:
            log.debug("a batch of engine events is malformed: %r", error)
            self._metrics.engine_event_errors.inc()
            self._is_malformed = True
            self._cache.clear()

    def _start_anew(self) -> None:
        self._cache.clear()
        self._departures += 1
        self._next_sequence = self._replayed_until = 0
        self._is_malformed = False

    def _open(self, kind: int, endpoint: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
        socket.setsockopt(zmq.RECONNECT_IVL_MAX, _LONGEST_RECONNECT_MS)
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        return socket
