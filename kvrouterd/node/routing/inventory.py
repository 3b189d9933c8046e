"""Keeps each router's picture of this node true: a snapshot on each new stream, then changes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from kvrouterd.node.memory.listings import snapshot
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.routing.event_sources import EventSources
from kvrouterd.node.routing.journal import REPORT_PAGES, Journal, Journals
from kvrouterd.serving.address import Address
from kvrouterd.serving.streams import (
    ROUTER_RETRY_S,
    STREAM_ERRORS,
    StreamError,
    describe,
    open_channel,
    read,
    until_first_ends,
)
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.wire import PROTOCOL_VERSION

log = logging.getLogger(__name__)

# A router that has just gone is probably restarting, so for a while it is tried often.
_QUICK_RETRY_S = 0.1
_RESTART_S = 5.0
_ANSWER_TIMEOUT_S = 5.0
_MIN_HEARTBEAT_S = 0.05
# Spaces reports out, so that a burst of stores costs the router a few messages. It may ask for more.
_REPORT_INTERVAL_S = 0.005


@dataclass
class Feed:
    """How one router's picture stands."""

    behind_since_s: float | None
    failure: str = "it has not answered yet"

    def fall_behind(self) -> None:
        self.behind_since_s = self.behind_since_s or time.monotonic()


class Inventory:
    """Reports this node's pages to each router."""

    def __init__(
        self,
        memory: Memory,
        journals: Journals,
        metrics: NodeMetrics,
        identity: router_pb2.Node,
        engines: EventSources,
    ) -> None:
        self._memory = memory
        self._journals = journals
        self._metrics = metrics
        self._identity = identity
        self._engines = engines
        # Each lasts as long as its `report_to`.
        self.feeds: WeakValueDictionary[Address, Feed] = WeakValueDictionary()
        # Held by the stream that feeds an index. Routers may share one, and a router may have two names.
        self._feeding: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def report_to(self, router: Address) -> None:
        loop = asyncio.get_running_loop()
        lost_s = None
        feed = self.feeds[router] = Feed(time.monotonic())
        while True:
            started_s = loop.time()
            try:
                await until_first_ends(self._stream(router))
                continue
            except (*STREAM_ERRORS, TimeoutError) as error:
                was_fed = not feed.failure
                feed.failure = describe(error)
                feed.fall_behind()
                if lost_s is None or loop.time() - started_s > (1 if was_fed else 2 * _ANSWER_TIMEOUT_S):
                    log.warning("inventory is not reaching router %s: %s", router, describe(error))
                    lost_s = loop.time()
            await asyncio.sleep(_QUICK_RETRY_S if loop.time() - lost_s < _RESTART_S else ROUTER_RETRY_S)

    async def _stream(self, router: Address) -> None:
        """Returns, without an error, when it has stood by for another stream and that one has ended."""
        feed = self.feeds[router]
        async with open_channel(router, configured=True, keepalive=True) as channel:
            call = router_pb2_grpc.RouterServiceStub(channel).Inventory()
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                await call.write(
                    router_pb2.InventoryRequest(node=self._identity, protocol_version=PROTOCOL_VERSION)
                )
                accepted = await read(call)
            feeding = self._feeding.setdefault(accepted.index_id, asyncio.Lock())
            feed.failure = ""
            if feeding.locked():
                feed.behind_since_s = None
            else:
                async with feeding:
                    await self._feed(router, call, accepted)
        async with feeding:
            pass

    async def _feed(self, router: Address, call: Any, accepted: router_pb2.InventoryResponse) -> None:
        metrics = self._metrics
        log.debug("reporting to router %s", router)
        metrics.inventory_snapshots.inc()
        with metrics.routers_connected.track_inprogress(), self._journals.open() as journal:
            await until_first_ends(
                read(call), self._send_changes(call, journal, accepted, self.feeds[router])
            )
        raise StreamError("the router answered twice")

    async def _send_changes(
        self, call: Any, journal: Journal, accepted: router_pb2.InventoryResponse, feed: Feed
    ) -> None:
        heartbeat_s = max(accepted.heartbeat_ms / 1000, _MIN_HEARTBEAT_S)
        interval_s = max(accepted.report_interval_ms / 1000, _REPORT_INTERVAL_S)
        slices = self._snapshot(journal)
        more_snapshot = True
        for sequence in count(1):
            if more_snapshot:
                more_snapshot = next(slices, False) or journal.changed.is_set()
            elif not journal.changed.is_set():
                await asyncio.sleep(interval_s)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(heartbeat_s):
                        await journal.changed.wait()
            if journal.overflowed:
                raise StreamError("the router fell too far behind")
            report = journal.take()
            report.sequence = sequence
            report.load = self._journals.load
            report.engines_are_down = self._memory.is_drained or (
                bool(self._identity.engine_url) and self._journals.connectors.have_all_gone
            )
            report.more_snapshot = more_snapshot
            is_everything = not more_snapshot and not journal.changed.is_set()
            feed.fall_behind()
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                await call.write(report)
            if is_everything:
                feed.behind_since_s = None

    def _snapshot(self, journal: Journal) -> Iterator[bool]:
        """Records a slice at each step. The journal orders each among the changes made meanwhile."""
        for listing in snapshot(self._memory, REPORT_PAGES):
            for spec, tier, hashes in listing:
                journal.record(spec, tier, hashes, True)
            yield True
        for cache in self._engines.caches:
            yield from cache.snapshot(journal)
