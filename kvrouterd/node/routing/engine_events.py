"""Follows an engine's KV events, so that routing also sees what is in the engine's own cache."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgpack
import zmq
import zmq.asyncio

from kvrouterd.errors import StartupError
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.routing.journal import Journals
from kvrouterd.serving.streams import until_first_ends
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.identity import EVENT_HASH_FIELD, EVENT_HASH_PARTS, Shard, ShelfSpec

log = logging.getLogger(__name__)

_MAX_PAGES = 1 << 22
_MAX_MESSAGE_BYTES = 64 << 20
# Where `medium` is, in the events that are arrays.
_MEDIUM_POSITION = {"BlockStored": 6, "BlockRemoved": 2}


@dataclass(frozen=True)
class EngineEventSettings:
    """Where an engine's events come from, and whose they are."""

    endpoint: str
    bind: bool
    engine: str
    model: str


class EngineCache:
    """The pages in one engine's own cache.

    After any doubt it forgets them all: too few pages cost a worse route, and too many would mislead.
    """

    def __init__(self, journals: Journals, metrics: NodeMetrics, settings: EngineEventSettings) -> None:
        identity = {
            "model": settings.model,
            "tenant": "",
            "domain": "target",
            EVENT_HASH_FIELD: settings.engine,
        }
        self.spec = ShelfSpec(identity, Shard(), (1,))
        # An engine may hold one hash in several blocks, and reports each.
        self.copies: Counter[bytes] = Counter()
        self._journals = journals
        self._metrics = metrics
        self._part = EVENT_HASH_PARTS[settings.engine]
        self._next_sequence: int | None = None
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
        self._socket.subscribe(b"")
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        try:
            (self._socket.bind if settings.bind else self._socket.connect)(settings.endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise StartupError(f"cannot use --engine-events {settings.endpoint}: {error.strerror}") from None

    async def run(self) -> None:
        await until_first_ends(self._read_events(), self._watch_engine())

    def close(self) -> None:
        self._context.destroy(linger=0)

    async def _watch_engine(self) -> None:
        while True:
            await self._monitor.recv_multipart()
            while self._socket.getsockopt(zmq.EVENTS) == zmq.POLLIN:
                await self._socket.recv_multipart()  # The last words of an engine that is gone.
            self._clear()

    async def _read_events(self) -> None:
        while True:
            frames = await self._socket.recv_multipart()
            try:
                self._take_batch(frames)
            except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
                log.debug("a batch of engine events is malformed: %r", error)
                self._metrics.engine_event_errors.inc()
                self._clear()
            await asyncio.sleep(0)  # A ready socket never yields.

    def _take_batch(self, frames: list[bytes]) -> None:
        _, sequence_bytes, payload = frames
        sequence = int.from_bytes(sequence_bytes, "big")
        expected = self._next_sequence
        self._next_sequence = sequence + 1
        if expected not in (None, sequence):
            self._metrics.engine_event_errors.inc(sequence > 0)
            self._clear()
        for event in msgpack.unpackb(payload)[1]:
            kind, hashes, medium = _fields(event)
            if kind == "AllBlocksCleared":
                self._clear()
            elif kind in _MEDIUM_POSITION and medium in (None, "GPU"):
                self._change([self._shortened(block_hash) for block_hash in hashes], kind == "BlockStored")

    def _change(self, hashes: list[bytes], stored: bool) -> None:
        changed = []
        for page_hash in hashes:
            before = self.copies.pop(page_hash, 0)
            after = max(0, before + (1 if stored else -1))
            if after:
                self.copies[page_hash] = after
            if bool(before) != bool(after):
                changed.append(page_hash)
        self._journals.record(self.spec, common_pb2.TIER_ENGINE, changed, stored)
        if len(self.copies) > _MAX_PAGES:
            raise ValueError(f"more than {_MAX_PAGES} blocks")

    def _clear(self) -> None:
        self._journals.record(self.spec, common_pb2.TIER_ENGINE, list(self.copies), False)
        self.copies.clear()

    def _shortened(self, block_hash: Any) -> bytes:
        if isinstance(block_hash, int):
            return (block_hash % (1 << 64)).to_bytes(8, "big")
        if not isinstance(block_hash, bytes):
            raise TypeError(f"a block hash is {type(block_hash).__name__}")
        return block_hash[self._part]


def _fields(event: Any) -> tuple[Any, Any, Any]:
    """An event's type, hashes and medium. vLLM sends maps; SGLang and older vLLM send arrays."""
    if isinstance(event, dict):
        return event["type"], event.get("block_hashes", ()), event.get("medium")
    padded: list[Any] = [*event, *[None] * 7]
    return padded[0], padded[1], padded[_MEDIUM_POSITION.get(padded[0], -1)]
